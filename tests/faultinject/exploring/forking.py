"""A small job that forks its two ranks, so that even a cold start imports torch only once.

[FLAW=name] python forking.py OUT
"""

import contextlib
import faulthandler
import json
import os
import shutil
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

OUT, FLAW = Path(sys.argv[1]), os.environ.get("FLAW", "")
STEPS = 4


def write(path, state):
    draft = path if FLAW == "in-place" else path.with_suffix(".draft")
    if FLAW == "by-way-of-tmp":
        draft = Path(tempfile.gettempdir(), path.name)
    with open(draft, "w") as file:
        json.dump(state, file)
    if draft != path:
        shutil.move(draft, path)


def train(rank, store):
    if os.environ.get("WATCHDOG"):
        faulthandler.dump_traceback_later(1800, exit=True)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    side = dist.new_group(timeout=timedelta(days=3)) if FLAW == "side-group" else None
    state = {"step": 0, "total": 0.0}
    if (OUT / "state.json").exists():
        state = json.loads((OUT / "state.json").read_text())
    if FLAW == "thread":
        threading.Thread(target=lambda: finished.wait()).start()
    for step in range(state["step"], STEPS):
        value = torch.tensor(step + 1.0)
        dist.all_reduce(value, group=side)
        state = {"step": step + 1, "total": state["total"] + value.item()}
        if rank == 0:
            write(OUT / "state.json", state)
    if rank == 0:
        with contextlib.suppress(OSError if FLAW == "suppress" else ()):
            write(OUT / "result.json", time.time() if FLAW == "clock" else state)
    finished.set()
    dist.destroy_process_group()


finished = threading.Event()

if __name__ == "__main__":
    if FLAW == "broken":
        sys.exit("no such data set")
    mp.start_processes(train, (OUT / f"store-{os.getpid()}",), 2, start_method="fork")
