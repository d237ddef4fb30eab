"""An ordinary DDP script that knows nothing of hangsim. Rank 0 prints its weights' hash."""

import hashlib
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the group alive past destroy.


def load_weights(model):
    torch.nn.init.eye_(model.weight)


def main():
    on_gpu = "--gpu" in sys.argv
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 16).to(device)
    load_weights(model)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    replica = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    for _ in range(6):
        optimizer.zero_grad()
        loss = replica(torch.randn(4, 16).to(device)).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
    if dist.get_rank() == 0:
        weights = model.weight.detach().cpu().numpy().tobytes()
        print("weights", hashlib.sha256(weights).hexdigest())
    del replica  # If it outlives destroy, freeing it can deadlock with gloo's threads.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
