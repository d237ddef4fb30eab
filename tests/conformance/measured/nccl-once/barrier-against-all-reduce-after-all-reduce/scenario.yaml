version: 1
name: barrier-against-all-reduce-after-all-reduce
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
- {op: all_reduce}
- {op: barrier, ranks: 0}
- {op: all_reduce, ranks: [1, 2]}
- {op: barrier}
- {op: destroy}
