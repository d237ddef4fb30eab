"""What ten times as much of one thing costs. Run: python benchmarks/growth.py [review] [NAME...]"""

import sys
import time
from collections.abc import Callable
from typing import Any

import hangsim

Job = dict[str, Any]
Steps = list[dict[str, Any]]

REPEATS = 3
ENOUGH_S = 5
RANDOM = {"median": "1s", "p99": "2s"}
TENSOR_AND_DATA = {"tp": {"size": 8}, "dp": {"stride": 8}}


def job(body: Steps, *, ranks: int = 64, times: int = 1000, groups: Job, **more: Any) -> Job:
    """A loop in which rank 3 hangs half-way."""
    made = [{"op": "new_group", "group": name} for name in groups]
    return {
        "cluster": {"nodes": ranks // 8, "ranks_per_node": 8},
        "groups": groups,
        "program": [{"op": "init"}, *made, {"op": "loop", "times": times, "body": body}],
        "faults": [{"fault": "hang", "ranks": 3, "at": body[-1]["op"], "nth": times // 2}],
    } | more


def training(takes: Any = "1s", **more: Any) -> Job:
    calls = [{"op": "all_reduce", "group": name} for name in TENSOR_AND_DATA]
    return job([{"op": "work", "takes": takes}, *calls], groups=TENSOR_AND_DATA, **more)


def pipeline(takes: Any = "1s", stages: int = 8, **more: Any) -> Job:
    body = [
        {"op": "recv", "peer": "previous", "group": "pp"},
        {"op": "work", "takes": takes},
        {"op": "send", "peer": "next", "group": "pp"},
        {"op": "all_reduce", "group": "dp"},
    ]
    return job(body, groups={"pp": {"size": stages}, "dp": {"stride": stages}}, **more)


def long_body(steps: int, times: int = 4) -> Job:
    body: Steps = []
    for n in range(1, steps // 2 + 1):
        body += [{"op": "work", "takes": f"{n}ms"}, {"op": "all_reduce", "size": f"{n}MiB"}]
    return job(body, times=times, groups={})


def many_groups(count: int) -> Job:
    groups = {f"g{n}": {"size": 8} for n in range(count)}
    return job([{"op": "all_reduce", "group": name} for name in groups], times=10, groups=groups)


def many_faults(count: int) -> Job:
    delays = [
        {"fault": "delay", "ranks": n % 64, "at": "all_reduce", "nth": 50 * n + 1, "duration": 1}
        for n in range(count)
    ]
    return training(times=100_000, faults=delays)


def death_on_gloo(ranks: int) -> Job:
    kill = {"fault": "kill", "ranks": 3, "at": "all_reduce", "nth": 5}
    return training(ranks=ranks, stack={"backend": "gloo", "launcher": "none"}, faults=[kill])


DIMENSIONS: dict[str, tuple[Callable[[int], Job], int]] = {
    "ranks": (lambda n: training(ranks=n), 10_240),
    "iterations": (lambda n: training(times=n), 10**8),
    "random-ranks": (lambda n: training(RANDOM, ranks=n), 1024),
    "random-iterations": (lambda n: training(RANDOM, times=n), 1000),
    "steps": (long_body, 200),
    "groups": (many_groups, 20),
    "faults": (many_faults, 30),
    "pipeline-ranks": (lambda n: pipeline(ranks=n), 1024),
    "pipeline-stages": (lambda n: pipeline("1ms", n, ranks=2 * n, times=100), 16),
    "random-pipeline-iterations": (lambda n: pipeline(RANDOM, times=n), 10),
    "gloo-ranks": (death_on_gloo, 1024),
}


def cpu_s(command: Callable[[Job], object], scenario: Job) -> float:
    """The best of a few: the small jobs take so little that noise would decide the ratio."""
    seconds: list[float] = []
    while len(seconds) < REPEATS and sum(seconds) < ENOUGH_S:
        began = time.process_time()
        command(scenario)
        seconds.append(time.process_time() - began)
    return min(seconds)


def main() -> None:
    command = hangsim.review if "review" in sys.argv else hangsim.simulate
    command(training(ranks=8))
    for name in [each for each in sys.argv[1:] if each != "review"] or DIMENSIONS:
        make, size = DIMENSIONS[name]
        small_s, large_s = (cpu_s(command, make(n)) for n in (size, 10 * size))
        times = f"{small_s:.2f} s, then {large_s:.2f} s: {large_s / small_s:.1f} times"
        print(f"{name} from {size:,}: {times}", flush=True)


if __name__ == "__main__":
    main()
