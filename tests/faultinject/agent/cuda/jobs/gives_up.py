"""Waits with a limit and catches the error, with the watchdog left as it is. Rank 1 hangs."""

import time

import torch
import torch.distributed as dist
from common import LOCAL_RANK, TIMEOUT, hang_if, say

torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl", timeout=TIMEOUT * 30)
for step in range(8):
    hang_if(1, step == 5)
    total = torch.ones(4, device="cuda")
    try:
        dist.all_reduce(total, async_op=True).wait(TIMEOUT)
    except RuntimeError:
        say("caught")
        torch.cuda.synchronize()
        say("synchronised")
        time.sleep(1e6)
say("done")
dist.destroy_process_group()
