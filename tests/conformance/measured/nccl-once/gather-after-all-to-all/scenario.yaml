version: 1
name: gather-after-all-to-all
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
- {op: all_to_all}
- {op: work, takes: 1}
- {op: gather}
- {op: destroy}
faults:
- {fault: hang, ranks: 1, at: gather, nth: 1}
