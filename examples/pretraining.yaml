# Training on 1,024 GPUs, with a checkpoint every 3,000 steps.
cluster: {nodes: 128, ranks_per_node: 8}
timeouts: {process_group: 30m, job: 24h}
failures: {per_1000_node_days: 6.5, mix: {kill: 0.7, hang: 0.3}, restart: 10m}
program:
  - {op: init}
  - op: loop
    times: 200
    body:
      - {op: loop, times: 3000, body: [{op: work, takes: 4s}, {op: all_reduce, size: 1GiB}]}
      - {op: checkpoint, takes: 1m}
