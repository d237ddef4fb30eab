version: 1
name: frozen-store-host-thaws
cluster: {nodes: 3, ranks_per_node: 1, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: none
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000'}
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 65
program:
- {op: init}
- op: loop
  times: 5
  body:
  - {op: work, takes: 0.5}
  - {op: all_reduce}
- {op: destroy}
faults:
- {fault: freeze, ranks: 0, at: all_reduce, nth: 3, duration: 35}
