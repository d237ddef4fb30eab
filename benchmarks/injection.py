"""What real mode costs a test suite. Run: python benchmarks/injection.py"""

import functools
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time

RANKS = 4
REPEATS = 15
CALLS = 30_000
ROUNDS = 30


def small_job() -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(256))
    dist.destroy_process_group()


def spawned_job(rank: int, port: int) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), MASTER_PORT=str(port))
    small_job()


def empty_kernel():
    """The least that interception could do: a Python kernel that only passes the call on."""
    import torch

    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    redispatch = torch.ops.c10d.allreduce_.default._handle.redispatch_boxed

    def kernel(keys, *args, **kwargs):
        return redispatch(keys & below, *args, **kwargs)

    library = torch.library.Library("c10d", "IMPL")
    library.impl("allreduce_", kernel, "BackendSelect", with_keyset=True)
    return library


def call_costs(async_op: bool, one_core: bool) -> tuple[float, float, float]:
    """Microseconds for a plain call, what interception adds, and what an empty kernel adds.

    They are taken in short turns and compared pair by pair, because a plain call's cost drifts by
    more than the difference.
    """
    import torch
    import torch.distributed as dist

    from hangsim.faultinject.agent.hooks import collectives

    if one_core:
        # With a second core, some of the cost hides behind the waking of gloo's thread.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    plain_wait = dist.Work.wait
    dist.init_process_group("gloo")
    tensor = torch.ones(256)

    def median_us() -> float:
        took = []
        for _ in range(CALLS // ROUNDS):
            began = time.perf_counter()
            if work := dist.all_reduce(tensor, async_op=async_op):
                work.wait()
            took.append(time.perf_counter() - began)
        return statistics.median(took) * 1e6

    plain, intercepted, passed_on = [], [], []
    for _ in range(ROUNDS):
        intercepted.append(median_us())
        collectives.install()._destroy()
        dist.Work.wait = plain_wait
        plain.append(median_us())
        library = empty_kernel()
        passed_on.append(median_us())
        library._destroy()
        collectives.install.cache_clear()
        collectives.install()
    return (
        statistics.median(plain),
        statistics.median(map(operator.sub, intercepted, plain)),
        statistics.median(map(operator.sub, passed_on, plain)),
    )


def interception(*, async_op: bool = False, one_core: bool = False) -> str:
    import hangsim

    job = functools.partial(call_costs, async_op, one_core)
    # A fault that is never due, so that every call is counted as it would be in a test.
    never = "kill at=all_reduce nth=1000000000"
    costs = [hangsim.inject(job, ranks=1, faults=[never]).results[0] for _ in range(5)]
    plain_us, added_us, empty_us = (sorted(column) for column in zip(*costs, strict=True))
    return (
        f"{statistics.median(added_us):.1f} us ({added_us[0]:.1f} to {added_us[-1]:.1f} in five "
        f"processes), on top of {statistics.median(plain_us):.1f} us; "
        f"an empty kernel adds {statistics.median(empty_us):.1f} us"
    )


def seconds(action) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def plugin_import_ms() -> float:
    """As Python's own import profiler has it, with pytest already loaded."""
    command = [sys.executable, "-X", "importtime", "-c", "import pytest, hangsim.pytest_plugin"]
    with tempfile.TemporaryDirectory() as empty:
        report = subprocess.run(command, capture_output=True, text=True, cwd=empty).stderr
    return int(report.splitlines()[-1].split("|")[1]) / 1000


def main() -> None:
    import torch.multiprocessing

    import hangsim
    from hangsim.faultinject.supervisor.launchers import reserved_port

    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")

    def warm() -> None:
        hangsim.inject(small_job, ranks=RANKS).expect(status="completed")

    def spawn() -> None:
        with reserved_port() as port:
            torch.multiprocessing.spawn(spawned_job, args=(port,), nprocs=RANKS)

    first_s = seconds(warm)
    warm_s = statistics.median(seconds(warm) for _ in range(REPEATS))
    spawn_s = statistics.median(seconds(spawn) for _ in range(3))
    print(f"{RANKS} ranks, first test:   {first_s:.2f} s")
    print(f"{RANKS} ranks, warm test:    {warm_s:.3f} s")
    print(f"{RANKS} ranks, mp.spawn:     {spawn_s:.2f} s ({spawn_s / warm_s:.0f} times as long)")
    print(f"interception adds:     {interception()}")
    print(f"  with async_op=True:  {interception(async_op=True)}")
    print(f"  on one core:         {interception(one_core=True)}")
    print(f"importing the plugin:  {min(plugin_import_ms() for _ in range(5)):.1f} ms")


if __name__ == "__main__":
    main()
