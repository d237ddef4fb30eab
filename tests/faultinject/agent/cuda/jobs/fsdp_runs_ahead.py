"""FSDP2 that looks for a NaN only every fourth step. Rank 1 hangs at step 5."""

import torch
import torch.distributed as dist
from common import LOCAL_RANK, TIMEOUT, hang_if, say
from torch.distributed.fsdp import fully_shard

torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl", timeout=TIMEOUT)
model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)).cuda()
for part in (*model, model):
    fully_shard(part)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(12):
    hang_if(1, step == 5)
    loss = model(torch.randn(8, 32, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    say(f"queued {step}")
    if step % 4 == 3 and loss.isnan():
        break
say("done")
dist.destroy_process_group()
