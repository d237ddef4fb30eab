"""Waits with a limit, aborts, and goes on with the ranks that are left. Rank 2 hangs."""

import os

import torch
import torch.distributed as dist
from common import LOCAL_RANK, RANK, TIMEOUT, hang_if, say

os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl", timeout=TIMEOUT * 3)
store = dist.distributed_c10d._get_default_store()
for step in range(8):
    hang_if(2, step == 5)
    total = torch.ones(4, device="cuda")
    try:
        dist.all_reduce(total, async_op=True).wait(TIMEOUT)
        say(f"step {step} sum {total[0].item():.0f}")
    except RuntimeError:
        say("caught")
        dist.distributed_c10d._abort_process_group()
        say("aborted")
        dist.init_process_group(
            "nccl",
            store=dist.PrefixStore("second", store),
            rank=RANK,
            world_size=2,
            timeout=TIMEOUT * 3,
        )
say("done")
dist.destroy_process_group()
