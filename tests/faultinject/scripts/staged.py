"""A 1F1B pipeline that saves in the background, routes tokens unevenly, and never times out."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

STEPS, MICROBATCHES = 4, 3


def route_tokens(rank, ranks):
    sent, received = [rank + 1] * ranks, list(range(1, ranks + 1))
    dist.all_to_all_single(torch.zeros(sum(received)), torch.zeros(sum(sent)), received, sent)


def keep_weights(layer, folder):
    torch.save(layer.state_dict(), f"{folder}/weights.pt")


def main():
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    side = dist.new_group(timeout=timedelta(days=10_000))
    dist.monitored_barrier(side, timedelta(days=10_000))
    layer = torch.nn.Linear(16, 16)
    stage = PipelineStage(layer, rank, ranks, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=torch.nn.functional.mse_loss)
    saving = dcp.async_save(layer.state_dict(), checkpoint_id=sys.argv[1], process_group=side)
    for _ in range(STEPS):
        batch = torch.randn(2 * MICROBATCHES, 16)
        schedule.step(*[batch] * (rank == 0), target=batch if rank == ranks - 1 else None)
        route_tokens(rank, ranks)
    saving.result()
    if rank == 0:
        keep_weights(layer, sys.argv[1])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
