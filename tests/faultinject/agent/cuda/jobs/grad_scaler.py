"""DDP in float16, past the iterations in which DDP waits by itself. Rank 1 hangs at step 13."""

import torch
import torch.distributed as dist
from common import LOCAL_RANK, TIMEOUT, hang_if, say

torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl", timeout=TIMEOUT)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32).cuda())
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler("cuda", init_scale=128)
for step in range(16):
    hang_if(1, step == 13)
    with torch.autocast("cuda"):
        loss = model(torch.randn(8, 32, device="cuda")).square().mean()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    say(f"clipped {step}")
    scaler.step(optimizer)
    say(f"stepped {step}")
    scaler.update()
    optimizer.zero_grad()
say("done")
dist.destroy_process_group()
