version: 1
name: restart-static-node-alone
cluster: {nodes: 2, ranks_per_node: 1, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: torchrun
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000'}
  max_restarts: 1
  torch: '2.11'
timeouts: {process_group: 20}
horizon: 110
program:
- {op: init}
- {op: all_reduce}
- {op: work, takes: 1}
- {op: all_reduce}
- {op: destroy}
faults:
- {fault: error, ranks: 1, at: all_reduce, nth: 2}
