version: 1
name: pipeline-stage-hangs
description: >-
  A middle stage of a 1F1B pipeline hangs in a backward pass. The stages on both sides of it time
  out, and none of their messages names it.
cluster: {nodes: 1, ranks_per_node: 4}
parallel: {pp: 4}
program:
  - {op: init}
  - op: loop
    times: 20
    body:
      - {op: pipeline, group: pp, schedule: 1f1b, microbatches: 8, forward: 120ms, backward: 240ms, size: 32MB}
      - {op: all_reduce, name: grad_norm, size: 4}
  - {op: destroy}
faults:
  - {fault: hang, ranks: 2, at: backward, nth: 20}
expect: {status: failed, symptom: collective_timeout, culprits: [2]}
cure: {faults: []}
