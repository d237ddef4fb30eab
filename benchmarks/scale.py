"""Time and memory of the simulator on training.yaml. Run: python benchmarks/scale.py"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import growth
import plain_model

import hangsim

JOB = Path(__file__).with_name("training.yaml")
REPEATS = 3
SIZES = ((13_120, 100_000), (131_072, 100_000), (131_072, 1_000_000), (1_048_576, 100_000))
LLAMA = str(JOB.with_name("llama405b.yaml"))
FAILURES = "--set=failures={per_1000_node_days: 3.8, mix: llama3, restart: 10m}"


def sized(ranks: int, iterations: int) -> dict[str, int]:
    return {"cluster.nodes": ranks // 8, "train.times": iterations, "faults.0.nth": iterations - 10}


def whole_process(*arguments: str) -> tuple[float, float]:
    """The best seconds, and the peak megabytes, of a hangsim command."""
    seconds, megabytes = [], []
    for _ in range(REPEATS):
        began = time.perf_counter()
        command = [sys.executable, "-m", "hangsim", *arguments]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed")
        seconds.append(time.perf_counter() - began)
        megabytes.append(usage.ru_maxrss / 1000)
    return min(seconds), max(megabytes)


def generated(command: str, job: growth.Job) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "job.json")).write_text(json.dumps(job))
        return whole_process(command, str(file))


def in_process(ranks: int, iterations: int) -> tuple[float, hangsim.Run]:
    scenario = hangsim.load(JOB, sized(ranks, iterations))
    seconds = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        run = hangsim.simulate(scenario)
        seconds.append(time.perf_counter() - began)
    return min(seconds), run


def main() -> None:
    # Commands come first: a child's peak memory starts from that of the process that it came from.
    print(f"simulate rank0-slow-load: {whole_process('simulate', 'rank0-slow-load')[0]:.2f} s")
    seconds, megabytes = whole_process("review", str(JOB), "--set=cluster.nodes=2048")
    print(f"review at 16,384 ranks: {seconds:.1f} s, {megabytes:.0f} MB")
    for ranks, iterations in SIZES:
        sets = [f"--set={key}={value}" for key, value in sized(ranks, iterations).items()]
        seconds, megabytes = whole_process("simulate", str(JOB), *sets)
        print(f"{ranks:,} ranks, {iterations:,} iterations: {seconds:.2f} s, {megabytes:.0f} MB")
    million = growth.training(ranks=2**20, times=200_000)
    for what, (seconds, megabytes) in {
        "drawn.yaml": whole_process("simulate", str(JOB.with_name("drawn.yaml"))),
        "simulate llama405b.yaml": whole_process("simulate", LLAMA),
        "review llama405b.yaml": whole_process("review", LLAMA),
        "review llama405b.yaml with failures": whole_process("review", LLAMA, FAILURES),
        "review a loop of 200 steps": generated("review", growth.long_body(200, times=1000)),
        "1,048,576 ranks with no pipeline": generated("simulate", million),
    }.items():
        print(f"{what}: {seconds:.2f} s, {megabytes:.0f} MB")

    ours, run = in_process(1024, 1000)
    began = time.perf_counter()
    detected_at_s = plain_model.hangs_at(1024, 1000, hung_rank=777, hung_iteration=989)
    plain = time.perf_counter() - began
    print(f"1,024 ranks, 1,000 iterations: {ours:.2f} s, plain model {plain:.1f} s", end=", ")
    print(f"{plain / ours:.0f} times faster")
    print(
        f"first timeout at {run.detected_at_s:.0f} s, and in the plain model {detected_at_s:.0f} s"
    )


if __name__ == "__main__":
    main()
