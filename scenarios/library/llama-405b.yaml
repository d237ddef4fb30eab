name: llama-405b
description: A job the size of Llama 3 405B's, on 16,384 GPUs. After an hour, one of them hangs.
cluster: {nodes: 2048, ranks_per_node: 8, hardware: h100-infiniband}
stack: {launcher: slurm+torchrun, rendezvous: c10d, env: {SLURM_KILL_BAD_EXIT: 1}}
parallel: {tp: 8, pp: 16, dp: auto}
program:
  - {op: init}
  - {op: work, name: load_checkpoint, takes: 90s}
  - op: loop
    times: 1400
    body:
      - op: loop
        times: 80
        body:
          - {op: all_gather, group: dp, size: 50MB}
          - {op: all_reduce, group: tp, size: 256MB}
          - {op: pipeline, group: pp, microbatches: 16, forward: 120ms, backward: 240ms, size: 32MB}
          - {op: reduce_scatter, group: dp, size: 12GB}
          - {op: all_reduce, name: grad_norm, size: 4}
      - {op: checkpoint, name: save, takes: 30s}
  - {op: destroy}
faults: [{fault: hang, ranks: 8, at: pipeline, nth: 300}]
expect: {status: failed, symptom: collective_timeout, culprits: [8]}
cure: {faults: []}
