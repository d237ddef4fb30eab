version: 1
name: frozen-store-host-before-destroy
cluster: {nodes: 3, ranks_per_node: 1, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: none
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000'}
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 35
program:
- {op: init}
- {op: all_reduce}
- {op: work, takes: 2}
- {op: all_reduce}
- {op: work, takes: 2}
- {op: work, takes: 4, ranks: [1, 2]}
- {op: destroy}
faults:
- {fault: freeze, ranks: 0, at: destroy, nth: 1}
