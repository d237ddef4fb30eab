version: 1
name: restart-old-dump-signal
cluster: {nodes: 1, ranks_per_node: 2, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: torchrun
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000', TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC: '15'}
  max_restarts: 1
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 100
program:
- {op: init}
- {op: work, takes: 6, ranks: [1]}
- op: loop
  times: 3
  body:
  - {op: work, takes: 0.5}
  - {op: all_reduce}
- {op: work, takes: 25}
- {op: destroy}
faults:
- {fault: hang, ranks: 1, at: all_reduce, nth: 3}
