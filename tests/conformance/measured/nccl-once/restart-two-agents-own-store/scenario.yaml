version: 1
name: restart-two-agents-own-store
cluster: {nodes: 2, ranks_per_node: 2, intra_node: socket, inter_node: socket}
stack:
  backend: nccl
  launcher: torchrun
  env: {TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: '1000', TORCH_DISABLE_SHARE_RDZV_TCP_STORE: '1'}
  rendezvous: c10d
  max_restarts: 1
  torch: '2.11'
timeouts: {process_group: 10}
horizon: 70
program:
- {op: init}
- op: loop
  times: 3
  body:
  - {op: work, takes: 0.5}
  - {op: all_reduce}
- {op: destroy}
faults:
- {fault: kill, ranks: 3, at: all_reduce, nth: 3}
