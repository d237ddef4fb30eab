"""What a Run says of the timeouts that were cut, and of those that still run."""

import inspect
import json
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hangsim
from hangsim.faults import Delay, Hang

DAY = 86400


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_timers.py:{first + next(at for at, line in enumerate(lines) if text in line)}"


def with_a_side_group():
    dist.init_process_group("gloo")
    side = dist.new_group(timeout=timedelta(days=10_000))
    dist.barrier(group=side)


@pytest.mark.parametrize("launcher", ["none", "torchrun"])
def test_endless_wait_is_hung_after_a_day_and_its_timer_is_named(faultinject, launcher):
    run = faultinject.run(
        with_a_side_group,
        faults=[Hang(ranks=1, at="barrier")],
        launcher=launcher,
        fast_forward=True,
    )

    run.expect(status="hung", symptom=None, culprits=[1])
    where = line_of(with_a_side_group, "new_group")
    assert f"hung; the only timer left is 10,000 days, set at {where}." in run.explanation
    assert [(row.value_s, row.where) for row in run.timers_left] == [(10_000 * DAY, where)]
    assert run.ended_at_s == pytest.approx(DAY, rel=0.01)


@pytest.mark.parametrize("stack", [{"backend": "nccl-emulated"}, {"fake_gpus": 2}], ids=str)
def test_endless_wait_on_nccl_names_the_jobs_timer_and_none_of_hangsims(faultinject, stack):
    def job():
        dist.init_process_group("nccl", timeout=timedelta(days=10_000))
        device = f"cuda:{dist.get_rank()}" if torch.cuda.is_available() else "cpu"
        for _ in range(2):
            dist.all_reduce(total := torch.ones(1, device=device))
            total.item()

    hang = Hang(ranks=1, at="all_reduce", nth=2)
    run = faultinject.run(job, faults=[hang], fast_forward=True, **stack)

    run.expect(status="hung", symptom=None, culprits=[1])
    timers = [(row.value_s, row.where) for row in run.timers_left]
    assert timers == [(10_000 * DAY, line_of(job, "init_process_group"))]


def test_job_that_keeps_making_calls_may_run_for_days(faultinject):
    def job():
        dist.init_process_group("gloo", timeout=timedelta(days=2))
        for _ in range(4):
            time.sleep(0.75 * DAY * dist.get_rank())
            dist.barrier()
        dist.destroy_process_group()

    run = faultinject.run(job, fast_forward=True)

    run.expect(status="completed")
    assert run.ended_at_s == pytest.approx(3 * DAY, rel=0.01)


def test_timers_stay_in_order_and_on_time_beside_a_loop_that_polls_all_day(faultinject):
    def job():
        began, fired = time.monotonic(), []

        def fire(name):
            fired.append((name, time.monotonic() - began))

        threading.Timer(19.99 * 3600, fire, ["before"]).start()
        threading.Timer(20.01 * 3600, fire, ["after"]).start()
        while time.monotonic() < began + 20 * 3600:
            time.sleep(0.1)
        fire("loop")
        time.sleep(3600)
        return fired

    run = faultinject.run(job, ranks=1, fast_forward=True)

    on_time = pytest.approx(20 * 3600, rel=0.01)
    assert run.results == [[("before", on_time), ("loop", on_time), ("after", on_time)]]
    assert any("loops of short waits were woken late" in note for note in run.notes)


def test_job_that_runs_out_of_real_time_is_not_said_to_be_without_hope():
    endless = [sys.executable, "-c", "import time\nwhile True: time.sleep(0.001)"]

    run = hangsim.inject(endless, ranks=1, fast_forward=True, real_deadline="0.5s")

    assert run.status == "hung"
    assert "stopped by the wall clock" in run.explanation


def test_timer_in_a_thread_of_the_jobs_own_is_named(faultinject):
    def patience():
        threading.Event().wait(3 * DAY)

    def job():
        dist.init_process_group("gloo")
        threading.Thread(target=patience, name="monitor").start()
        threading.Event().wait()

    run = faultinject.run(job, ranks=1, fast_forward=True)

    timers = [(row.name, row.value_s, row.where) for row in run.timers_left]
    assert timers == [("monitor", 3 * DAY, line_of(patience, "wait("))]


def test_cap_gives_the_real_value_of_each_timeout_that_it_cut(faultinject):
    late = Delay(ranks=1, at="barrier", duration="3s")
    run = faultinject.run(with_a_side_group, faults=[late], cap_timeouts="1s")

    run.expect(symptom="collective_timeout")
    init, side = (line_of(with_a_side_group, call) for call in ("init_process", "new_group"))
    assert json.loads(run.to_json())["capped"] == [
        {"name": "process_group", "value_s": 1800, "where": init},
        {"name": "store", "value_s": 1800, "where": init},
        {"name": "group [0, 1]", "value_s": 10_000 * DAY, "where": side},
    ]
    assert f"in production this waits 30m, set at {init}." in run.story()
    assert f"in production this waits 10,000 days, set at {side}." in run.story()


def test_cap_names_nccls_default_and_its_pause_and_no_timeout_that_was_shorter(faultinject):
    def job():
        dist.init_process_group("nccl")
        dist.barrier(group=dist.new_group(timeout=timedelta(seconds=20)))
        dist.destroy_process_group()

    run = faultinject.run(job, backend="nccl-emulated", cap_timeouts="30s")

    capped = {row.name: row.value_s for row in run.capped}
    assert capped == {"process_group": 600, "store": 600, "watchdog pause": 60}
