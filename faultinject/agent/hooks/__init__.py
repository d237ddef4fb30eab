"""Wraps what a job calls: c10d's operators, groups and stores, and the user's own functions.

A hook finds `Rank.current`, lets its faults strike, records the call and passes it on. In a process
that is no rank it only passes it on. May import `rank`, `nccl` and all that is below them.
`collectives` imports torch, so it is loaded only once the job has done that.
"""
