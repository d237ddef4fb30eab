import pytest

from hangsim import load, review, simulate


def job(stages=4, times=1, *, backend="nccl", faults=(), after=(), **pipeline):
    step = {"op": "pipeline", "group": "pp", "microbatches": 8, "forward": 1, "backward": 2}
    body = [step | pipeline, *after, {"op": "all_reduce"}]
    return load(
        {
            "cluster": {"nodes": stages, "ranks_per_node": 2},
            "stack": {"backend": backend},
            "parallel": {"dp": 2, "pp": "auto"},
            "program": [{"op": "init"}, {"op": "loop", "times": times, "body": body}],
        },
        faults=faults,
    )


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
@pytest.mark.parametrize(("stages", "microbatches"), [(1, 3), (2, 1), (4, 8), (6, 3)])
def test_step_takes_the_textbook_time(backend, schedule, stages, microbatches):
    run = simulate(job(stages, backend=backend, schedule=schedule, microbatches=microbatches))
    assert run.status == "completed"
    assert run.ended_at_s == pytest.approx((microbatches + stages - 1) * 3, abs=0.05)


def test_messages_too_large_for_nccls_buffers_cost_time_and_do_not_deadlock():
    run = simulate(job(size="4GB"))
    assert (run.status, run.ended_at_s > 34) == ("completed", True)


@pytest.mark.parametrize(
    "fault",
    [
        "hang ranks=4 at=pipeline nth=7",
        "hang ranks=4 at=backward nth=45",
        "kill ranks=7 at=all_reduce nth=6",
        "hang ranks=3 after=200s",
        "delay ranks=2 at=forward nth=30 duration=5s",
        "slow_link ranks=2 at=pipeline nth=5 bandwidth=1MB/s",
    ],
)
def test_replayed_steps_give_the_same_run(fault):
    scenario = job(times=9, faults=[fault], microbatches=6, size="1MB")
    run = simulate(scenario)
    assert run.faults[0].fired_at_s is not None
    assert run == simulate(scenario, shortcuts=False)


def test_1f1b_alternates_where_gpipe_finishes_every_forward_first():
    def first_backward_at(schedule):
        scenario = job(faults=["delay ranks=6 at=backward duration=1s"], schedule=schedule)
        return simulate(scenario).faults[0].fired_at_s

    assert first_backward_at("1f1b") == pytest.approx(4, abs=0.01)
    assert first_backward_at("gpipe") == pytest.approx(3 + 8, abs=0.01)


def test_review_finds_that_a_slow_save_on_one_stage_can_trip_a_timeout():
    save = {"op": "checkpoint", "ranks": 0, "takes": {"median": "10m", "p99": "20m"}}
    found = review(job(2, times=1, after=[save], microbatches=2))
    assert found.false_timeout_probability == pytest.approx(0.5, abs=0.05)
