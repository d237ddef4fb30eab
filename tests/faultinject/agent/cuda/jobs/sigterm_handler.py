"""A handler that saves on SIGTERM. Rank 1 hangs at step 5, and rank 2 raises a little later."""

import signal
import sys
import time

import torch
import torch.distributed as dist
from common import LOCAL_RANK, TIMEOUT, hang_if, say, troubled


def save(*_):
    say("saving")
    sys.exit(0)


signal.signal(signal.SIGTERM, save)
torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl", timeout=TIMEOUT * 6)
pair = dist.new_group([0, 1], timeout=TIMEOUT * 6)
for step in range(8):
    hang_if(1, step == 5)
    if step == 5 and troubled(2):
        time.sleep(12)
        raise ValueError("bad batch")
    if dist.get_rank() < 2:
        total = torch.ones(4, device="cuda")
        dist.all_reduce(total, group=pair)
        total.tolist()
    say(f"logged {step}")
say("done")
dist.destroy_process_group()
