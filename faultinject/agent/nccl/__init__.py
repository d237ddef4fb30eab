"""ProcessGroupNCCL's way of failing, on a CPU.

The job's store is real and gloo moves the data, on groups of its own that never time out. Around
them stand NCCL's parts: a communicator that is built at the first collective, links that connect at
first use, streams, and a watchdog that logs and aborts.

May import torch, `backend`, `cuda`, `tracking`, `system` and `protocol`.
It is loaded at the first init.
"""
