version: 1
name: moe-idle-expert
description: >-
  A mixture of experts routes most tokens to one rank, and in one step none to another. With nothing
  to send back, that rank leaves the second all_to_all out, and goes on to its gradients.
cluster: {nodes: 2, ranks_per_node: 4}
parallel: {ep: 4, dp: auto}
program:
  - {op: init}
  - op: loop
    times: 100
    body:
      - {op: all_to_all, name: dispatch, group: ep, size: 200MB, uneven: true}
      - {op: work, name: experts, takes: 40ms}
      - {op: all_to_all, name: combine, group: ep, size: 500MB, uneven: true, ranks: "0,4"}
      - {op: all_to_all, name: combine, group: ep, size: 100MB, uneven: true, ranks: "1-3,5-7"}
      - {op: all_reduce, name: gradients, group: dp, size: 2GB}
      - {op: all_reduce, name: grad_norm, group: ep, size: 4}
  - {op: destroy}
faults:
  - {fault: skip, ranks: 2, at: combine, nth: 5}
expect: {status: failed, symptom: collective_timeout, culprits: [2]}
cure: {faults: []}
