version: 1
name: cleanup-only-queued
cluster: {nodes: 3, ranks_per_node: 1, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: none
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000', TORCH_NCCL_ASYNC_ERROR_HANDLING: '2'}
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 50
program:
- {op: init}
- {op: all_reduce}
- {op: all_reduce, wait: false}
- {op: work, takes: 30}
- {op: sync}
- {op: all_reduce}
- {op: destroy}
faults:
- {fault: hang, ranks: 2, at: all_reduce, nth: 2}
