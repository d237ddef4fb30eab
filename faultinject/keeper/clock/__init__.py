"""Fast-forward: one clock for a whole job, which jumps ahead whenever all of the job waits.

`preload.c` is in each of the job's processes, and publishes their `deadlines`. The `controller`
is in the keeper. It jumps when no thread runs (`threads`), none waits for anything outside the job
(`syscalls`, `channels`) and no bytes are on their way (`sockets`). `pace` says how far.
"""
