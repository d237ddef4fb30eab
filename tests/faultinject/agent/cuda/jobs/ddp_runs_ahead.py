"""DDP that reads nothing back until the end. Rank 1 hangs at step 5."""

import torch
import torch.distributed as dist
from common import LOCAL_RANK, TIMEOUT, hang_if, say

device = torch.device("cuda", LOCAL_RANK)
torch.cuda.set_device(device)
dist.init_process_group("nccl", timeout=TIMEOUT, device_id=device)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    hang_if(1, step == 5)
    model(torch.randn(8, 32, device=device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    say(f"queued {step}")
torch.cuda.synchronize()
say("done")
dist.destroy_process_group()
