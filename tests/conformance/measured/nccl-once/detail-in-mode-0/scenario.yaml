version: 1
name: detail-in-mode-0
cluster: {nodes: 2, ranks_per_node: 1, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: none
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000', TORCH_NCCL_ASYNC_ERROR_HANDLING: '0', TORCH_DISTRIBUTED_DEBUG: DETAIL}
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 40
program:
- {op: init}
- op: loop
  times: 3
  body:
  - {op: work, takes: 0.5}
  - {op: send, peer: 1, ranks: 0}
  - {op: recv, peer: 0, ranks: 1}
- {op: destroy}
faults:
- {fault: hang, ranks: 0, at: send, nth: 3}
