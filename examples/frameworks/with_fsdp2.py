"""FSDP2 on GPUs, with distributed checkpoint. It resumes from the last complete checkpoint.

torchrun --nproc-per-node=2 with_fsdp2.py FOLDER
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard

STEPS, SAVE_EVERY = 6, 2


def state_of(model, optimizer) -> dict:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(out: Path, model, optimizer) -> int:
    """`.metadata` is written last, so a folder without it is incomplete."""
    done = max((int(path.parent.name) for path in out.glob("*/.metadata")), default=0)
    if done:
        dcp.load(state := state_of(model, optimizer), checkpoint_id=out / str(done))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    return done


def train(out: Path) -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(minutes=10))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)).cuda()
    data = torch.randn(STEPS, dist.get_world_size(), 8, 16)[:, dist.get_rank()].cuda()
    for part in (*model, model):
        fully_shard(part)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(resume(out, model, optimizer) + 1, STEPS + 1):
        model(data[step - 1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0:
            dcp.save(state_of(model, optimizer), checkpoint_id=out / str(step))
    whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = get_model_state_dict(model, options=whole)
    if dist.get_rank() == 0:
        torch.save(weights, out / "model.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    train(Path(sys.argv[1]))
