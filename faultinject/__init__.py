"""Runs real processes, injects faults into them, and reports what it observed.

Three kinds of process take part, and they meet in a run directory:

- the supervisor, in the caller, plans a job, watches it and builds the Run;
- the keeper is the ancestor of the whole job, owns its namespaces and ends it;
- the agent sits in each rank, strikes on cue and keeps the rank's record.

Each layer imports only those below it:

    exploring | recording   tools that are built on `inject`
    injection | playing     `inject` and `run`
    staging                 fits a scenario onto this machine
    supervisor              plans a job, launches it, ends it
    report | host           from evidence to a Run; what this machine can do
    evidence | keeper       reads the ranks' records; the keeper's process
    agent                   inside a rank
    protocol | errors       what crosses a process boundary

All but `keeper`, `agent` and `protocol` may import `scenarios` and `diagnosis`. Only the agent and
the fork server import torch. Ranks load this file too, so it imports nothing.
"""
