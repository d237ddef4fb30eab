"""DDP that logs its loss, inside try/except. Rank 1 hangs at step 5."""

import torch
import torch.distributed as dist
from common import LOCAL_RANK, TIMEOUT, hang_if, say
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

assert torch.cuda.is_available(), "this job needs a GPU"
torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl", timeout=TIMEOUT)
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Linear(32, 32).cuda(), device_ids=[LOCAL_RANK]
)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
data = TensorDataset(torch.randn(128, 32))
try:
    for step, (x,) in enumerate(
        DataLoader(data, 8, sampler=DistributedSampler(data), pin_memory=True)
    ):
        hang_if(1, step == 5)
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x.cuda(non_blocking=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        say(f"queued {step}")
        loss.item()
        say(f"logged {step}")
except RuntimeError:
    say("caught")
say(f"done on {dist.get_backend()}, {next(model.parameters()).device.type}")
dist.destroy_process_group()
