"""FSDP2 that saves with distributed checkpoint, at once and in the background, and loads both."""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import LOCAL_RANK, say
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)


def build(offload):
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
    for part in (*model, model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16), offload_policy=offload)
    model.to_empty(device="cpu" if isinstance(offload, CPUOffloadPolicy) else "cuda")
    for layer in model:
        layer.reset_parameters()
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def train(model, optimizer):
    loss = model(torch.ones(4, 32, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("cuda:nccl,cpu:gloo")
for name, offload in (
    ("save", OffloadPolicy()),
    ("async_save", OffloadPolicy()),
    ("save", CPUOffloadPolicy()),
):
    folder = os.path.join(os.environ["FOLDER"], f"{name}-{type(offload).__name__}")
    saved, loaded = build(offload), build(offload)
    train(*saved)
    pending = getattr(dcp, name)(state_of(*saved), checkpoint_id=folder)
    if name == "async_save":
        pending.result()
    dcp.load(state := state_of(*loaded), checkpoint_id=folder)
    set_state_dict(*loaded, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    losses = [[train(*each), train(*each)] for each in (saved, loaded)]
    say(f"{name} {'resumed' if losses[0] == losses[1] else losses}")
dist.destroy_process_group()
