version: 1
name: llama405b
description: A month of training like Llama 3 405B's, on 16,384 GPUs with TP 8, PP 16 and DP 128.
cluster: {nodes: 2048, ranks_per_node: 8, hardware: h100-infiniband}
stack: {torch: "2.11", rendezvous: c10d, max_restarts: 100}
timeouts: {process_group: 10m}
parallel: {tp: 8, pp: 16, dp: 128}
program:
  - {op: work, name: imports, takes: {median: 40s, p99: 2m}}
  - {op: init}
  - {op: new_group, group: tp}
  - {op: new_group, group: pp}
  - {op: new_group, group: dp}
  - {op: work, name: load_ckpt, takes: {median: 90s, p99: 3m}}
  - {op: barrier}
  - op: loop
    times: 1400
    body:
      - op: loop
        times: 300
        body:
          - {op: all_gather, group: dp, size: 50MB}
          - {op: recv, group: pp, peer: previous, size: 32MB}
          - {op: work, name: fwd, takes: 120ms}
          - {op: all_reduce, group: tp, size: 256MB}
          - {op: send, group: pp, peer: next, size: 32MB}
          - {op: recv, group: pp, peer: next, size: 32MB}
          - {op: work, name: bwd, takes: 240ms}
          - {op: send, group: pp, peer: previous, size: 32MB}
          - {op: reduce_scatter, group: dp, size: 12GB}
          - {op: all_reduce, name: grad_norm, size: 4}
      - {op: checkpoint, name: save, takes: {median: 30s, p99: 2m}}
      - {op: barrier}
  - {op: destroy}
