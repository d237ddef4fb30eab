version: 1
name: exit-at-first-gather
cluster: {nodes: 3, ranks_per_node: 1, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: none
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000'}
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 85
program:
- {op: init}
- {op: all_reduce}
- {op: work, takes: 1}
- {op: gather}
- {op: destroy}
faults:
- {fault: exit, ranks: 2, at: gather, nth: 1}
