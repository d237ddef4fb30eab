"""Never waits for its collective, but ends each step with a barrier. Rank 1 hangs at step 5."""

import torch
import torch.distributed as dist
from common import LOCAL_RANK, TIMEOUT, hang_if, say

device = torch.device("cuda", LOCAL_RANK)
torch.cuda.set_device(device)
dist.init_process_group("nccl", timeout=TIMEOUT, device_id=device)
for step in range(8):
    hang_if(1, step == 5)
    total = torch.ones(4, device=device)
    work = dist.all_reduce(total, async_op=True)
    say(f"read {torch.ones(4, device=device).sum().item():.0f} at {step}")
    dist.barrier()
    say(f"met {step}")
say("done")
dist.destroy_process_group()
