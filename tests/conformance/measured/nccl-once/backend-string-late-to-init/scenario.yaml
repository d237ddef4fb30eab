version: 1
name: backend-string-late-to-init
cluster: {nodes: 1, ranks_per_node: 3, intra_node: socket, inter_node: socket}
stack:
  backend: cuda:nccl,cpu:gloo
  launcher: torchrun
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000'}
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 30
program:
- {op: init}
- op: loop
  times: 3
  body:
  - {op: work, takes: 0.5}
  - {op: all_reduce}
- {op: destroy}
faults:
- {fault: delay, ranks: 2, at: init, nth: 1, duration: 16}
