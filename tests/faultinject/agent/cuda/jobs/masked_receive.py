"""The last stage of a pipeline picks from what it receives, in mode 3. Rank 1 hangs at step 5."""

import os

import torch
import torch.distributed as dist
from common import LOCAL_RANK, RANK, TIMEOUT, hang_if, say

os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl", timeout=TIMEOUT)
for step in range(8):
    hang_if(1, step == 5)
    scores = torch.ones(8, device="cuda")
    if RANK == 1:
        dist.send(scores, 0)
        torch.cuda.synchronize()
        continue
    dist.recv(scores, 1)
    mask = scores > 0
    say(f"masked {step}")
    scores[mask].sum()
    say(f"picked {step}")
say("done")
dist.destroy_process_group()
