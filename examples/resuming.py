"""A DDP trainer that resumes from its checkpoint when torchrun restarts it.

torchrun --standalone --nproc-per-node=2 --max-restarts=1 resuming.py checkpoint.pt
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the group alive past destroy.
from torch.nn.parallel import DistributedDataParallel

STEPS = 8


def train(checkpoint: Path, restore_optimizer: bool = True) -> list[float]:
    """The bug to try: without its momentum, the optimizer takes other steps after a restart."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    first_step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        if restore_optimizer:
            optimizer.load_state_dict(saved["optimizer"])
        first_step = saved["next_step"]

    replica = DistributedDataParallel(model)
    for step in range(first_step, STEPS):
        data = torch.Generator().manual_seed(1000 * step + dist.get_rank())
        optimizer.zero_grad()
        replica(torch.randn(16, 4, generator=data)).square().mean().backward()
        optimizer.step()
        if dist.get_rank() == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            # Renamed into place, so that a kill cannot leave half a file.
            torch.save({**state, "next_step": step + 1}, f"{checkpoint}.new")
            os.replace(f"{checkpoint}.new", checkpoint)
    del replica  # If it outlives destroy, freeing it can deadlock with gloo's threads.
    dist.destroy_process_group()
    return model.weight.flatten().tolist()


if __name__ == "__main__":
    print(train(Path(sys.argv[1])))
