version: 1
name: hang-at-first-tree-4-3
cluster: {nodes: 4, ranks_per_node: 1, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: none
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000'}
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 45
program:
- {op: init}
- {op: all_reduce, size: 524288}
- {op: work, takes: 1}
- {op: barrier}
- {op: destroy}
faults:
- {fault: hang, ranks: 3, at: barrier, nth: 1}
