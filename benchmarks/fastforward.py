"""What a long timeout costs under fast-forward. Run: python benchmarks/fastforward.py

With `--soak 200` it instead looks for a false timeout, in that many jobs on a busy machine.
"""

import argparse
import contextlib
import functools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

import psutil

import hangsim
from hangsim.faults import Delay, Freeze, Hang, Kill

RANKS = 4
REPEATS = 5
THIRD = {"ranks": 1, "at": "all_reduce", "nth": 3}


def train(minutes: float = 30, backend: str = "gloo", poll_s: float | None = None) -> None:
    import torch
    import torch.distributed as dist

    def poll() -> None:
        while True:
            time.sleep(poll_s)

    dist.init_process_group(backend, timeout=timedelta(minutes=minutes))
    if poll_s:
        threading.Thread(target=poll, daemon=True).start()
    weights = torch.ones(256, 256)
    for _ in range(5):
        dist.all_reduce(weights @ weights)
    dist.barrier()
    dist.destroy_process_group()


def median_s(job, expected: dict, **options) -> float:
    took = []
    for _ in range(1 + REPEATS):
        run = hangsim.inject(job, ranks=RANKS, backend="gloo", **options)
        run.expect(**expected)
        took.append(run.real_s)
    return statistics.median(took[1:])  # The first may start the server.


def costs() -> None:
    done, timed_out = {"status": "completed"}, {"symptom": "collective_timeout", "culprits": [1]}
    hang = {"faults": [Hang(**THIRD)], "fast_forward": True}
    ten_minutes, endless = (functools.partial(train, minutes) for minutes in (10, 14_400_000))
    restart = {"launcher": "torchrun", "max_restarts": 1}
    hung = {"status": "hung", "symptom": None}
    rows = {
        "healthy": (train, done, {}),
        "healthy, fast-forwarded": (train, done, {"fast_forward": True}),
        "a hang and a 30-minute timeout": (train, timed_out, hang),
        "torchrun: a kill and a restart": (
            ten_minutes,
            done | {"restarts": 1},
            restart | {"faults": [Kill(**THIRD)]},
        ),
        "torchrun: a hang, 10 minutes and a restart": (
            ten_minutes,
            done | timed_out | {"restarts": 1},
            restart | hang,
        ),
        "torchrun: a day's hang": (endless, hung, hang | {"launcher": "torchrun"}),
        "a day's hang, each rank polling at 10 Hz": (
            functools.partial(endless, poll_s=0.1),
            hung,
            hang,
        ),
    }
    for name, (job, expected, options) in rows.items():
        print(f"{name:<44}{median_s(job, expected, **options):6.2f} s", flush=True)


@contextlib.contextmanager
def busy_cores():
    spin = [sys.executable, "-c", "while True: pass"]
    spinners = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def job_in_time(draw: random.Random) -> hangsim.Run:
    """Healthy, or with one rank 5 to 60 s short of the others' ten minutes."""
    backend, asked = draw.choice([("gloo", "gloo"), ("nccl-emulated", "nccl")])
    late = draw.choice([None, Delay, Delay, Freeze])
    where = {"ranks": draw.randrange(RANKS), "at": "all_reduce", "nth": draw.randint(1, 5)}
    return hangsim.inject(
        functools.partial(train, 10, asked),
        ranks=RANKS,
        backend=backend,
        faults=[late(**where, duration=draw.randint(540, 595))] if late else [],
        fast_forward=True,
    )


def own_shm_files() -> set[Path]:
    files = set(Path("/dev/shm").iterdir())
    return {each for each in files if each.exists() and each.stat().st_uid == os.getuid()}


def soak(runs: int) -> bool:
    draw, wrong, shm_before = random.Random(0), 0, own_shm_files()
    with tempfile.TemporaryDirectory() as scratch, busy_cores():
        tempfile.tempdir = scratch
        # Every process of a job inherits it, even one that gets away from its ancestors.
        os.environ["SOAK"] = scratch
        for _ in range(runs):
            run = job_in_time(draw)
            if (run.status, run.symptom) != ("completed", None):
                wrong += 1
                print(run.story(), flush=True)
        ours = {os.getpid(), *(server.pid for server in psutil.Process().children())}
        processes = [
            each
            for each in psutil.process_iter(["environ"])
            if (each.info["environ"] or {}).get("SOAK") == scratch and each.pid not in ours
        ]
        left = [*psutil.wait_procs(processes, timeout=5)[1], *Path(scratch).glob("hangsim*")]
        left += own_shm_files() - shm_before
    print(f"{runs} jobs as user {os.getuid()}: {wrong} did not complete; left behind: {left}")
    return not (wrong or left)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soak", type=int, metavar="RUNS")
    if runs := parser.parse_args().soak:
        sys.exit(not soak(runs))
    costs()
