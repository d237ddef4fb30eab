"""Saves what a collective gives, and reads it back. Rank 1 hangs at step 5."""

import io

import torch
import torch.distributed as dist
from common import LOCAL_RANK, TIMEOUT, hang_if, say

torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl", timeout=TIMEOUT)
for step in range(8):
    hang_if(1, step == 5)
    weights = torch.full([4], step, device="cuda")
    dist.all_reduce(weights)
    say(f"saving {step}")
    torch.save(weights.cpu(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    say(f"saved {step} {'right' if (saved == 2 * step).all() else 'wrong'}")
say("done")
dist.destroy_process_group()
