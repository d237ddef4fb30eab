version: 1
name: backend-string-eager-barrier
cluster: {nodes: 2, ranks_per_node: 1, intra_node: socket, inter_node: socket}
stack:
  backend: cuda:nccl,cpu:gloo
  launcher: none
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000'}
  eager_init: true
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 40
program:
- {op: init}
- op: loop
  times: 3
  body:
  - {op: work, takes: 0.5}
  - {op: barrier}
- {op: destroy}
faults:
- {fault: hang, ranks: 1, at: barrier, nth: 3}
