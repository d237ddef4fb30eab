version: 1
name: tree-only-broadcast
cluster: {nodes: 2, ranks_per_node: 1, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: none
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000', NCCL_ALGO: Tree}
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 20
program:
- {op: init}
- {op: all_reduce}
- {op: broadcast}
- {op: destroy}
