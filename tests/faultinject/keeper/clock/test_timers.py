"""Under fast-forward each of a job's timers runs out at its own value, and in its turn."""

import asyncio
import concurrent.futures
import contextlib
import faulthandler
import multiprocessing
import os
import queue
import select
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import datetime, timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from hangsim.faults import Delay, Freeze, Hang

MINUTE, HOUR = 60, 3600
THIRD = {"ranks": 1, "at": "all_reduce", "nth": 3}


def about(seconds):
    """Work passes at real speed, and on a busy machine waking up is some."""
    return pytest.approx(seconds, rel=0.01, abs=2)


def train(backend="gloo", timeout=None):
    dist.init_process_group(backend, timeout=timeout)
    on_gpu = backend == "nccl" and torch.cuda.is_available()
    device = f"cuda:{dist.get_rank()}" if on_gpu else "cpu"
    for _ in range(5):
        total = torch.ones(4, device=device)
        dist.all_reduce(total)
        total.sum().item()
    dist.destroy_process_group()


def acquire_twice(lock, seconds):
    lock.acquire()
    lock.acquire(timeout=seconds)


def receive(seconds):
    one, _other = socket.socketpair()
    one.settimeout(seconds)
    one.recv(1)


def await_alarm(seconds):
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.alarm(seconds)
    signal.pause()


def await_timer(seconds):
    timer = threading.Timer(seconds, lambda: None)
    timer.start()
    timer.join()


def await_traceback(seconds):
    reader, writer = os.pipe()
    faulthandler.dump_traceback_later(seconds, file=writer)
    os.read(reader, 1)


TIMED_OUT = (TimeoutError, concurrent.futures.TimeoutError, queue.Empty, dist.DistError)
WAITS = {
    "sleep": time.sleep,
    "Event": lambda s: threading.Event().wait(s),
    "Lock": lambda s: acquire_twice(threading.Lock(), s),
    "Timer": await_timer,
    "Queue": lambda s: queue.Queue().get(timeout=s),
    "Future": lambda s: concurrent.futures.Future().result(s),
    "multiprocessing.Lock": lambda s: acquire_twice(multiprocessing.Lock(), s),
    "multiprocessing.Queue": lambda s: multiprocessing.Queue().get(timeout=s),
    "asyncio": lambda s: asyncio.run(asyncio.sleep(s)),
    "select": lambda s: select.select([], [], [], s),
    "poll": lambda s: select.poll().poll(s * 1000),
    "epoll": lambda s: selectors.EpollSelector().select(s),
    "socket": receive,
    "alarm": await_alarm,
    "sigtimedwait": lambda s: signal.sigtimedwait([signal.SIGUSR2], s),
    "faulthandler": await_traceback,
    "another program": lambda s: subprocess.run(["sleep", str(s)]),
    "timeout": lambda s: subprocess.run(["timeout", str(s), "sleep", "infinity"]),
    "bash's read": lambda s: subprocess.run(["bash", "-c", f"read -t {s} < <(sleep {s + 9})"]),
    "store": lambda s: dist.TCPStore("127.0.0.1", 0, 1, True).wait(["x"], timedelta(seconds=s)),
}


def test_every_kind_of_wait_lasts_as_long_as_it_asked(faultinject):
    def job():
        took = {}
        for name, wait in WAITS.items():
            began = time.monotonic()
            with contextlib.suppress(*TIMED_OUT):
                wait(20 * MINUTE)
            took[name] = time.monotonic() - began
        return took

    run = faultinject.run(job, ranks=1, fast_forward=True)

    assert run.results == [dict.fromkeys(WAITS, about(20 * MINUTE))]
    assert run.real_s < run.ended_at_s / 100


def test_clocks_move_together_but_cpu_time_does_not(faultinject):
    def job():
        clocks = [time.time, time.monotonic, time.perf_counter, time.process_time]
        clocks.append(lambda: datetime.now().timestamp())
        before = [clock() for clock in clocks]
        time.sleep(HOUR)
        return [clock() - earlier for clock, earlier in zip(clocks, before, strict=True)]

    run = faultinject.run(job, ranks=1, fast_forward=True)

    assert run.results == [[about(HOUR), about(HOUR), about(HOUR), about(0), about(HOUR)]]


def test_heartbeat_files_age_by_the_jobs_clock(faultinject, tmp_path):
    def job():
        old, new, dated = (tmp_path / name for name in ("old", "new", "dated"))
        old.touch()
        time.sleep(HOUR)
        new.touch()
        dated.touch()
        os.utime(dated, (time.time() - 30, time.time() - 30))
        time.sleep(10 * MINUTE)
        return [time.time() - path.stat().st_mtime for path in (old, new, dated)]

    run = faultinject.run(job, ranks=1, fast_forward=True)

    assert run.results == [[about(70 * MINUTE), about(10 * MINUTE), about(10 * MINUTE + 30)]]


def test_shell_sees_the_age_of_a_heartbeat_file_by_the_jobs_clock(faultinject, tmp_path):
    script = "sleep 1h; touch beat; sleep 5m; echo $(($(date +%s) - $(stat -c %Y beat)))"

    def job():
        return int(subprocess.check_output(["bash", "-c", script], cwd=tmp_path))

    assert faultinject.run(job, ranks=1, fast_forward=True).results == [about(5 * MINUTE)]


def test_loop_that_counts_its_sleeps_keeps_time(faultinject):
    def job():
        began = time.monotonic()
        for _ in range(300):
            time.sleep(0.2)
        return time.monotonic() - began

    run = faultinject.run(job, ranks=1, fast_forward=True)

    # Each waking takes a moment of real time, as it does without fast-forward.
    assert 60 <= run.results[0] <= 60 + run.real_s


def test_dataloader_times_out_on_a_slow_worker_and_waits_for_one_in_time(faultinject):
    def load(seconds):
        batches = DataLoader([seconds], num_workers=1, timeout=600, collate_fn=lambda b: nap(*b))
        began = time.monotonic()
        try:
            return next(iter(batches)), time.monotonic() - began
        except RuntimeError as error:
            return str(error), time.monotonic() - began

    def nap(seconds):
        time.sleep(seconds)
        return "batch"

    run = faultinject.run(lambda: (load(590), load(610)), ranks=1, fast_forward=True)

    late = ("DataLoader timed out after 600 seconds", about(600))
    assert run.results == [(("batch", about(590)), late)]


@pytest.mark.parametrize(
    ("stack", "asked", "default_s"),
    [
        ({"backend": "gloo"}, "gloo", 30 * MINUTE),
        ({"backend": "nccl-emulated"}, "nccl", 10 * MINUTE),
        ({"fake_gpus": 2}, "nccl", 10 * MINUTE),
    ],
    ids=["gloo", "nccl-emulated", "fake-gpus"],
)
@pytest.mark.parametrize("fault", [Delay, Freeze])
def test_default_timeout_is_the_line_between_late_and_too_late(
    faultinject, stack, asked, default_s, fault
):
    def run(late_s):
        late = fault(**THIRD, duration=late_s)
        return faultinject.run(lambda: train(asked), faults=[late], fast_forward=True, **stack)

    in_time, too_late = run(default_s - 10), run(default_s + 10)

    in_time.expect(status="completed", symptom=None)
    too_late.expect(symptom="collective_timeout", culprits=[1])
    assert too_late.detected_at_s - too_late.faults[0].fired_at_s == about(default_s)


def test_watchdog_timeout_pause_and_grace_come_in_order_at_their_values(faultinject, tmp_path):
    def job():
        rank = int(os.environ["RANK"])
        if rank == 0:
            barked = tmp_path / "barked"
            watchdog = threading.Timer(5 * MINUTE, lambda: barked.write_text(str(time.time())))
            watchdog.daemon = True
            watchdog.start()
            (tmp_path / "began").write_text(str(time.time()))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        train("nccl", timedelta(minutes=10))

    run = faultinject.run(
        job, faults=[Hang(**THIRD)], backend="nccl-emulated", launcher="torchrun", fast_forward=True
    )

    run.expect(status="failed", symptom="collective_timeout", culprits=[1])
    began, barked = (float((tmp_path / name).read_text()) for name in ("began", "barked"))
    victim, culprit = run.rank(0), run.rank(1)
    assert barked - began == about(5 * MINUTE)
    assert run.detected_at_s - run.faults[0].fired_at_s == about(10 * MINUTE)
    assert (victim.fate, victim.at_s - run.detected_at_s) == ("aborted", about(60))
    assert (culprit.exit_code, culprit.at_s - victim.at_s) == (-signal.SIGKILL, about(30))


def test_torchrun_restarts_a_job_whose_collective_timed_out(faultinject):
    run = faultinject.run(
        train, faults=[Hang(**THIRD)], launcher="torchrun", max_restarts=1, fast_forward=True
    )

    run.expect(status="completed", restarts=1, symptom="collective_timeout", culprits=[1])
    assert run.detected_at_s == about(30 * MINUTE)


def test_deadline_and_after_are_in_the_jobs_seconds(faultinject):
    def job():
        dist.init_process_group("gloo", timeout=timedelta(days=1))
        while True:
            time.sleep(MINUTE)
            dist.barrier()

    hang = Hang(ranks=1, after="20m30s")
    run = faultinject.run(job, faults=[hang], deadline="2h", fast_forward=True)

    run.expect(status="hung", culprits=[1])
    assert run.faults[0].fired_at_s == about(20 * MINUTE + 30)
    assert run.ended_at_s == about(2 * HOUR)


def test_python_that_a_rank_starts_is_on_the_same_clock(faultinject):
    def job():
        time.sleep(HOUR)
        child = [sys.executable, "-I", "-c", "import time; print(time.time())"]
        return float(subprocess.check_output(child)) - time.time()

    assert faultinject.run(job, ranks=1, fast_forward=True).results == [about(0)]
