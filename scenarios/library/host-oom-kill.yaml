version: 1
name: host-oom-kill
description: >-
  The host's OOM killer takes rank 11. Its own node's torchrun reports signal 9 at once; the
  other node is not told, and fails later with an error that points elsewhere.
cluster: {nodes: 2, ranks_per_node: 8}
program:
  - {op: init}
  - op: loop
    times: 100
    body:
      - {op: work, name: step, takes: 2s}
      - {op: all_reduce, size: 100MB}
  - {op: destroy}
faults:
  - {fault: kill, ranks: 11, at: step, nth: 40}
expect: {status: failed, symptom: killed, culprits: [11]}
cure:
  stack.max_restarts: 1
  stack.rendezvous: c10d
  stack.env.TORCH_DISABLE_SHARE_RDZV_TCP_STORE: 1
