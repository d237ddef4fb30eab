import pytest

from hangsim import load, review, simulate

STEP = [{"op": "work", "name": "step", "takes": 1}, {"op": "all_reduce"}]
PROGRAM = [{"op": "init"}, {"op": "loop", "times": 5, "body": STEP}, {"op": "destroy"}]


def job(nodes, **stack):
    cluster = {"nodes": nodes, "ranks_per_node": 2}
    return {"cluster": cluster, "stack": {"max_restarts": 1, **stack}, "program": PROGRAM}


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        (job(1), "last attempt's addresses"),
        (job(1, backend="gloo", rendezvous="c10d"), "last attempt's addresses"),
        (job(1, keys_per_attempt=True), "signal to dump"),
        (job(2, torch="2.4"), "restarts alone"),
        (job(2, rendezvous="c10d", keys_per_attempt=True), "counts its own restarts"),
        (job(2, rendezvous="c10d", torch="2.5"), "counts its own restarts"),
    ],
)
def test_restart_that_cannot_be_relied_on_is_named_with_a_cure_that_works(scenario, words):
    found = review(scenario)
    (trap,) = (trap for trap in found.traps if trap.kind == "restart")
    (fix,) = (fix for fix in found.fixes if fix.title == "Let a restart work")
    assert words in trap.text
    for fault in ("kill", "hang"):
        run = simulate(load(scenario, fix.overrides, [f"{fault} ranks=1 at=step nth=3"]))
        assert (run.status, run.restarts) == ("completed", 1)
    assert "restart" not in [trap.kind for trap in review(load(scenario, fix.overrides)).traps]


def test_job_that_does_not_restart_is_not_warned():
    assert review(job(2, max_restarts=0)).traps == []


def test_blocking_wait_makes_the_timeout_of_a_queued_call_fatal():
    pause = {"op": "work", "takes": "11m", "ranks": 0}
    for wait, verdict in ((True, "tight"), (False, "too_short")):
        calls = [{"op": "barrier"}, pause, {"op": "all_reduce", "wait": wait}, {"op": "sync"}]
        scenario = job(1, env={"TORCH_NCCL_BLOCKING_WAIT": 1}) | {
            "program": [{"op": "init"}, *calls]
        }
        assert review(scenario).timeouts[0].verdict == verdict
