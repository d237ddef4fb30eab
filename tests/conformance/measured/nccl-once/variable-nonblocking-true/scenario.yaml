version: 1
name: variable-nonblocking-true
cluster: {nodes: 2, ranks_per_node: 1, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: none
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000', TORCH_NCCL_USE_COMM_NONBLOCKING: 'true', TORCH_NCCL_NONBLOCKING_TIMEOUT: '5'}
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 20
program:
- {op: init}
- op: loop
  times: 3
  body:
  - {op: work, takes: 0.5}
  - {op: all_reduce}
- {op: destroy}
faults:
- {fault: hang, ranks: 1, at: all_reduce, nth: 1}
