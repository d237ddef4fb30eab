"""What torch, NCCL, gloo, the launchers and the frameworks on top of them print, as data.

`messages` has the formats that the engines write. `signs` gathers the `phrases` by which a message
is known in a log: those of `pytorch`, and of each file in `vendors` and `frameworks`, written in
the terms of `vocabulary`. May import only `scenarios`.
"""
