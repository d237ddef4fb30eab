version: 1
name: elastic-restart
description: >-
  A rank is killed, torchrun restarts the job, and it resumes from its last checkpoint. It takes
  both settings: with the static rendezvous the node would restart alone, and on the agent's store
  the new ranks would find the old NCCL id.
cluster: {nodes: 2, ranks_per_node: 8}
stack:
  launcher: torchrun
  rendezvous: c10d
  max_restarts: 3
  env: {TORCH_DISABLE_SHARE_RDZV_TCP_STORE: 1}
program:
  - {op: init}
  - op: loop
    times: 10
    body:
      - op: loop
        times: 100
        body:
          - {op: work, name: step, takes: 2s}
          - {op: all_reduce, size: 100MB}
      - {op: checkpoint, takes: 20s}
  - {op: destroy}
faults:
  - {fault: kill, ranks: 11, at: step, nth: 450}
expect: {status: completed, symptom: killed, culprits: [11], restarts: 1}
