"""Rank 0 loads the weights alone and broadcasts them, on NCCL or wherever it is run.

torchrun --standalone --nproc-per-node=2 slow_load.py [--broken]
"""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

#: Short, so that a hang in training is soon noticed.
TIMEOUT = timedelta(minutes=10)


def load_weights() -> torch.Tensor:
    return torch.arange(1024.0)


def start(wait_for_load: bool = True) -> float:
    """The bug to try: the others go straight to the broadcast, and wait there under TIMEOUT."""
    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl", timeout=TIMEOUT)
    start_up = dist.new_group(backend="gloo", timeout=timedelta(hours=2))

    weights = load_weights() if dist.get_rank() == 0 else torch.empty(1024)
    if wait_for_load:
        dist.barrier(group=start_up)
    weights = weights.to(device)
    dist.broadcast(weights, src=0)

    total = weights.sum().item()
    dist.destroy_process_group()
    return total


if __name__ == "__main__":
    print(start(wait_for_load="--broken" not in sys.argv))
