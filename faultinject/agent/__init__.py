"""The part of hangsim that runs inside a job's ranks.

Each layer imports only those below it:

    entries                 the main programs of processes that hangsim starts
    boot | player           sets the hooks; plays a rank's part of a scenario
    hooks                   wraps torch, and hands each call to the current rank
    rank | nccl             puts a rank's parts together; emulated NCCL
    worker                  the same for a process that a rank has started
    schedule | lifeline     when faults strike; the thread that talks to the keeper
    effects | backend       what each fault does; what carries a collective
    cuda                    fake GPUs
    tracking | system       what is known of the rank; Python's and Linux's means

Only `rank` and the layers above it see a whole `Rank`. The rest are handed the parts that they use.

May import the standard library, `protocol` and, once the job has, torch. Imports are relative,
since the job's Python need not have hangsim: `startup/sitecustomize.py` loads the agent by path.
"""
