"""What crosses a process boundary.

The supervisor writes a `plan`, which holds the `wording` of errors and the `profile` of emulated
NCCL. Ranks and keepers write a `record`. A rank reaches its keeper by a `link`.

May import only the standard library: it is loaded in the job's Python, along with the agent.
"""
