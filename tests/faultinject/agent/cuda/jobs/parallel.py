"""torch's own kinds of parallelism, each for a few steps. Prints a digest of the weights.

DEVICE=cpu runs the same on gloo. LATE_S holds rank 1 back before one of the steps.
"""

import hashlib
import os
import time

import torch
import torch.distributed as dist
from common import LOCAL_RANK, RANK, say
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

DEVICE = os.environ.get("DEVICE", "cuda")
if DEVICE == "cuda":
    torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
mesh = dist.device_mesh.init_device_mesh(DEVICE, (2,))
loss_of = nn.functional.cross_entropy


def whole(model):
    return model, lambda x, y: loss_of(model(x), y).backward()


def ddp(model):
    return whole(nn.parallel.DistributedDataParallel(model))


def fsdp(model):
    for part in (model[0], model[3], model):
        fully_shard(part, mesh=mesh)
    return whole(model)


def tensor(model):
    model[2] = nn.Identity()  # DTensor draws otherwise on a GPU than on the CPU.
    return whole(parallelize_module(model, mesh, {"0": ColwiseParallel(), "3": RowwiseParallel()}))


def pipeline(model):
    part = (model[:3], model[3:])[RANK]
    schedule = Schedule1F1B(PipelineStage(part, RANK, 2, torch.device(DEVICE)), 4, loss_of)
    return part, lambda x, y: schedule.step(target=y) if RANK else schedule.step(x)


for kind in (ddp, fsdp, tensor, pipeline):
    torch.manual_seed(0)
    layers = [nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 8), nn.LayerNorm(8)]
    model, step = kind(nn.Sequential(*layers).to(DEVICE))
    optimizers = [torch.optim.AdamW([each], foreach=True) for each in model.parameters()]
    torch.manual_seed(0 if kind is tensor else RANK)
    for number in range(15):
        if number == 12:
            dist.barrier()
            time.sleep(float(os.environ.get("LATE_S", 0)) * RANK)
        step(torch.randn(8, 32, device=DEVICE), torch.randint(8, (8,), device=DEVICE))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    say(f"{kind.__name__} queued")
    weights = [
        each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()
    ]
    flat = torch.cat([each.detach().flatten() for each in weights]).cpu()
    say(f"{kind.__name__} {hashlib.sha256(flat.numpy().tobytes()).hexdigest()[:12]}")
dist.destroy_process_group()
