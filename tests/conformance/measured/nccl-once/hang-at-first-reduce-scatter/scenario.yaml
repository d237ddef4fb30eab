version: 1
name: hang-at-first-reduce-scatter
cluster: {nodes: 3, ranks_per_node: 1, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: none
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000'}
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 40
program:
- {op: init}
- {op: all_reduce, size: 524288}
- {op: work, takes: 1}
- {op: reduce_scatter}
- {op: destroy}
faults:
- {fault: hang, ranks: 2, at: reduce_scatter, nth: 1}
