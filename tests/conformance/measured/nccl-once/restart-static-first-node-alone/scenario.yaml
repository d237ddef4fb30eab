version: 1
name: restart-static-first-node-alone
cluster: {nodes: 2, ranks_per_node: 1, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: torchrun
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '4000', TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC: '20'}
  max_restarts: 1
  torch: '2.11'
timeouts: {process_group: 20}
horizon: 110
program:
- {op: init}
- {op: all_reduce}
- {op: work, takes: 1}
- {op: all_reduce}
- {op: work, takes: 30}
- {op: destroy}
faults:
- {fault: error, ranks: 0, at: all_reduce, nth: 2}
