"""Rank 0 feeds rank 1 over NCCL. Then the two swap tensors, each receiving first."""

import time

import torch
import torch.distributed as dist


def produce(tensor):
    time.sleep(0.03)
    dist.send(tensor, 1)


dist.init_process_group("nccl")
rank = dist.get_rank()
torch.cuda.set_device(rank)
pair, mine, theirs = (torch.ones(size, device="cuda") for size in (2, 1, 1))
for _ in range(6):
    produce(pair) if rank == 0 else dist.recv(pair, 0)
    swap = [dist.P2POp(dist.irecv, theirs, 1 - rank), dist.P2POp(dist.isend, mine, 1 - rank)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
torch.cuda.synchronize()
dist.destroy_process_group()
