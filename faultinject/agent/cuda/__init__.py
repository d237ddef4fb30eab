"""Fake GPUs: plain CPU tensors that say `cuda` to Python, while C++ still sees `cpu`.

A mark on a storage says where it pretends to be. An operator runs at once, unless its memory is
still in use by a queued collective or by work behind one. Then it is queued too, and the host goes
on until it asks for a value.

    installation    puts all of it in place
    ordering        where emulated NCCL's calls stand among the rest of the GPU's work
    patches         what Python is told: `torch.cuda`, tensors, autocast, groups and compilers
    modes           sees every call into torch, and every operator
    gpu             the device: its memory, streams and random numbers

A subclass whose device really is `cuda` would be simpler, but a CPU build has no device guard for
it, and aborts in backward. May import torch, `tracking`, `system` and `protocol`.
"""
