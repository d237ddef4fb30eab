"""A GPU-only DDP trainer that resumes from its checkpoint, with flaws for `explore` to find.

    hangsim explore --fake-gpus 2 --same '{dir}/model.pt' \\
        -- torchrun --nproc-per-node=2 --max-restarts=1 trainer.py --out '{dir}'

As it stands it is sound. Switch flaws on by their names: FLAWS=torn-checkpoint,stale-lock.
"""

import argparse
import fcntl
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

KNOWN_FLAWS = {
    "torn-checkpoint": "It saves over its only checkpoint.",
    "forgets-optimizer": "A resume loses Adam's moments.",
    "long-timeout": "A hung rank is waited for for a week.",
    "endless-poll": "Ranks wait for rank 0's data with no deadline.",
    "exits-0": "A preempted rank says that it has finished.",
    "swallows-errors": "The model may fail to be saved, and the job still succeeds.",
    "stale-lock": "A killed job leaves its lock behind.",
}
FLAWS = set(os.environ.get("FLAWS", "").replace(",", " ").split())
STEPS, SAVE_EVERY, BATCH = 6, 2, 8


def save(state: object, path: Path) -> None:
    draft = path.with_suffix(".draft")
    if "torn-checkpoint" in FLAWS and path.name == "checkpoint.pt":
        torch.save(state, path)
    else:
        torch.save(state, draft)
        draft.replace(path)


def lock(out: Path) -> None:
    """Keeps a second job out of the folder."""
    if "stale-lock" in FLAWS:
        (out / "lock").touch(exist_ok=False)
    else:
        fcntl.flock(os.open(out, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)


def load_data(path: Path) -> torch.Tensor:
    """Rank 0 prepares it, and the others wait for that."""
    if dist.get_rank() == 0 and not path.exists():
        save(torch.randn(STEPS, dist.get_world_size(), BATCH, 16), path)
    deadline = time.monotonic() + 600
    while not path.exists():
        if time.monotonic() > deadline and "endless-poll" not in FLAWS:
            raise TimeoutError(f"rank 0 did not write {path}")
        time.sleep(5)
    return torch.load(path)[:, dist.get_rank()].cuda()


def resume(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    if not path.exists():
        return 0
    saved = torch.load(path, map_location="cuda")
    model.load_state_dict(saved["model"])
    if "forgets-optimizer" not in FLAWS:
        optimizer.load_state_dict(saved["optimizer"])
    return saved["steps"]


def publish(model: torch.nn.Module, path: Path) -> None:
    try:
        save(model.state_dict(), path)
    except (OSError, RuntimeError) as error:
        if "swallows-errors" not in FLAWS:
            raise
        print(f"Could not save the model: {error}")


def on_preemption(number: int, frame: object) -> None:
    os._exit(0 if "exits-0" in FLAWS else 128 + number)


def train(out: Path) -> None:
    signal.signal(signal.SIGTERM, on_preemption)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    timeout = timedelta(days=7) if "long-timeout" in FLAWS else timedelta(minutes=10)
    dist.init_process_group("nccl", timeout=timeout)
    leads = dist.get_rank() == 0
    if leads:
        lock(out)
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 1).cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    data = load_data(out / "data.pt")
    done = resume(out / "checkpoint.pt", model, optimizer)
    replica = DistributedDataParallel(model)
    for step in range(done + 1, STEPS + 1):
        optimizer.zero_grad()
        loss = replica(data[step - 1]).square().mean()
        loss.backward()
        optimizer.step()
        print(f"rank {dist.get_rank()}, step {step}: loss {loss.item():.4f}")
        if leads and step % SAVE_EVERY == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save({**state, "steps": step}, out / "checkpoint.pt")
    if leads:
        publish(model, out / "model.pt")
        if "stale-lock" in FLAWS:
            (out / "lock").unlink()
    dist.destroy_process_group()


if __name__ == "__main__":
    if unknown := FLAWS - set(KNOWN_FLAWS):
        sys.exit(f"FLAWS: {', '.join(sorted(unknown))} is none of {', '.join(KNOWN_FLAWS)}.")
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, required=True, help="an existing folder")
    train(parser.parse_args().out)
