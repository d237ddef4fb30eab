"""Rank 0 loads the model for longer than the timeout, before the first collective."""

import time

import torch
import torch.distributed as dist
from common import LOCAL_RANK, TIMEOUT, say, troubled

dist.init_process_group("nccl", timeout=TIMEOUT)
torch.cuda.set_device(LOCAL_RANK)
if troubled(0):
    say("hangs")
    time.sleep(TIMEOUT.total_seconds() * 2.5)
model = torch.nn.Linear(32, 32).to(LOCAL_RANK)
try:
    model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[LOCAL_RANK])
except RuntimeError as error:
    say(f"caught {type(error).__name__}")
    raise
say("done")
dist.destroy_process_group()
