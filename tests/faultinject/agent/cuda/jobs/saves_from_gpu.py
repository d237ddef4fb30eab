"""Saves a GPU tensor that a collective is to fill, which blocks with the GIL held. Rank 1 hangs."""

import io
import os

import torch
import torch.distributed as dist
from common import LOCAL_RANK, TIMEOUT, hang_if, say

os.environ["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"] = "20"
torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl", timeout=TIMEOUT)
for step in range(8):
    hang_if(1, step == 5)
    weights = torch.ones(4, device="cuda")
    dist.all_reduce(weights)
    say(f"saving {step}")
    torch.save(weights, io.BytesIO())
    say(f"saved {step}")
say("done")
dist.destroy_process_group()
