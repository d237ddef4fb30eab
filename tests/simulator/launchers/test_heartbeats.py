import random

import generator
import pytest

from hangsim import simulate

TRAINING = """{op: loop, times: 10, body: [
    {op: loop, times: 100, body: [{op: work, name: step, takes: 1s}, {op: all_reduce}]},
    {op: checkpoint, takes: 2s}]}"""


def monitor(timeout=5, **more):
    return [{"name": "nvrx", "timeout": timeout, **more}]


def test_healthy_job_outlives_its_monitor_many_times(play):
    assert play(TRAINING, monitors=monitor()).ended_at_s == play(TRAINING).ended_at_s


def test_monitor_ends_a_hang_that_no_timeout_sees(play):
    hang = "hang ranks=2 at=all_reduce"
    assert play(TRAINING, hang).status == "hung"
    run = play(TRAINING, hang, monitors=monitor())
    assert (run.status, run.symptom, run.culprits) == ("failed", "heartbeat_timeout", [2])
    assert (run.detected_at_s, run.timeout.name) == (5, "nvrx")


def test_monitor_counts_from_the_end_of_the_last_pass(play):
    run = play(TRAINING, "hang ranks=2 at=all_reduce nth=550", monitors=monitor())
    assert run.detected_at_s - run.faults[0].fired_at_s == pytest.approx(5 - 1)


@pytest.mark.parametrize("fault", ["freeze", "hold_gil"])
@pytest.mark.parametrize(("scope", "fate"), [("thread", "stuck"), ("rank", "terminated")])
def test_thread_stops_with_its_rank_and_a_process_beside_it_does_not(play, fault, scope, fate):
    run = play(TRAINING, f"{fault} ranks=2 at=step nth=3", monitors=monitor(scope=scope))
    assert (run.rank(2).fate, run.culprits) == (fate, [2])


def test_monitor_kills_a_job_whose_start_up_is_longer(play):
    run = play("{op: work, name: load, takes: 6s}, " + TRAINING, monitors=monitor())
    assert (run.symptom, run.detected_at_s) == ("heartbeat_timeout", 5)


@pytest.mark.parametrize("launcher", ["none", "torchrun"])
def test_monitor_restarts_the_job_from_its_checkpoint(play, launcher):
    hang = "hang ranks=2 at=step nth=251"
    run = play(TRAINING, hang, monitors=monitor(then="restart"), stack__launcher=launcher)
    assert (run.status, run.restarts, run.notes) == ("completed", 1, [])
    assert run.ended_at_s == pytest.approx(1020 + 50 + 5, abs=0.5)


def test_monitor_gives_up_after_three_restarts_without_a_new_checkpoint(play):
    run = play(TRAINING, "hang ranks=2 at=step nth=5 repeat=true", monitors=monitor(then="restart"))
    assert (run.status, run.restarts) == ("failed", 3)


@pytest.mark.parametrize("seed", range(10, 22))
def test_shortcuts_change_nothing_with_monitors_and_background_writes(seed):
    rng = random.Random(seed)
    job = generator.troubled(rng, rng.choice((generator.well_formed, generator.jittery)))
    scope, then = rng.choice(("thread", "rank")), rng.choice(("exit", "restart"))
    job["monitors"] = monitor(rng.choice((3.3, 8.1, 40)), scope=scope, then=then)
    for loop in (step for step in job["program"] if step["op"] == "loop"):
        loop["body"].append({"op": "checkpoint", "takes": rng.choice((0.7, 4)), "async": True})
    assert simulate(job) == simulate(job, shortcuts=False)
