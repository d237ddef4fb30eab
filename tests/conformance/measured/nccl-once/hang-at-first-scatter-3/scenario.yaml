version: 1
name: hang-at-first-scatter-3
cluster: {nodes: 4, ranks_per_node: 1, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: none
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000'}
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 30
program:
- {op: init}
- {op: all_reduce, size: 524288}
- {op: work, takes: 1}
- {op: scatter}
- {op: destroy}
faults:
- {fault: hang, ranks: 3, at: scatter, nth: 1}
