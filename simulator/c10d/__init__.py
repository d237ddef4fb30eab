"""`torch.distributed`: the store, process groups, and their gloo and NCCL backends.

`distributed.py` is the way in. Ranks wait in two kinds of place: a `Gate`, once, and a `Channel`,
call after call. May import `time`, `cluster` and `processes`.
"""
