version: 1
name: variable-async-error-handling-true
cluster: {nodes: 1, ranks_per_node: 1, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: none
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000', TORCH_NCCL_ASYNC_ERROR_HANDLING: 'true'}
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 15
program:
- {op: init}
- {op: all_reduce}
- {op: destroy}
