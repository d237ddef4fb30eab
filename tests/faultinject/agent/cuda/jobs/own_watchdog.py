"""A thread ends the rank if no step finishes for half the timeout. Rank 1 hangs at step 5."""

import os
import threading

import torch
import torch.distributed as dist
from common import LOCAL_RANK, RANK, TIMEOUT, hang_if, say

beat = threading.Event()


def watch():
    while beat.wait(TIMEOUT.total_seconds() / 2):
        beat.clear()
    say("watchdog fired")
    os._exit(17)


torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl", timeout=TIMEOUT)
for step in range(8):
    hang_if(1, step == 5)
    total = torch.ones(4).cuda()
    dist.all_reduce(total)
    total.cpu()
    if step == 0 and RANK == 0:
        threading.Thread(target=watch, daemon=True).start()
    beat.set()
    say(f"logged {step}")
say("done")
dist.destroy_process_group()
