"""The keeper: a process between the supervisor and the job, which outlives both if need be.

It starts the job's processes and adopts their orphans, copies the ranks' standard error, and ends
everything when the supervisor says so or dies. What it owns for the whole job (`network`, `shm`,
`clock`) is a module or a folder each, which `loop` sets up and passes requests to.

May import psutil, `agent` and `protocol`. Warm ranks are forks of it, and inherit all it imports.
"""
