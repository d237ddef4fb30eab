"""Prefetches on a stream of its own, which a stuck collective does not hold up. Rank 1 hangs."""

import torch
import torch.distributed as dist
from common import LOCAL_RANK, TIMEOUT, hang_if, say

torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl", timeout=TIMEOUT)
side = torch.cuda.Stream()
for step in range(8):
    hang_if(1, step == 5)
    total = torch.ones(4, device="cuda")
    dist.all_reduce(total)
    reduced = torch.cuda.current_stream().record_event()
    with torch.cuda.stream(side):
        batch = torch.ones(4).cuda()
        say(f"prefetched {batch.sum().item():.0f} at {step}")
    side.wait_event(reduced)
    say(f"ordered {step}")
    side.synchronize()
    say(f"logged {step}")
say("done")
dist.destroy_process_group()
