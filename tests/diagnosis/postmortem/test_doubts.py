"""Simulated jobs whose logs point at a rank that is not the culprit, or not surely."""

import pytest

import hangsim

INIT, BARRIER = {"op": "init"}, {"op": "barrier"}
STEPS = {"op": "loop", "times": 5, "body": [{"op": "work", "takes": 1}, {"op": "all_reduce"}]}
RESTARTS = {"launcher": "torchrun", "rendezvous": "static", "max_restarts": 2}
THIRD = "at=all_reduce nth=3"


@pytest.fixture
def played(tmp_path):
    def played(faults, program=(STEPS,), *, nodes=1, per_node=4, groups=None, **stack):
        scenario = {
            "cluster": {"nodes": nodes, "ranks_per_node": per_node},
            "stack": {"backend": "nccl", "torch": "2.11", **stack},
            "timeouts": {"process_group": "30s"},
            "groups": groups or {},
            "program": [INIT, *program],
        }
        run = hangsim.simulate(hangsim.load(scenario, {}, faults), logs=tmp_path)
        return run, hangsim.diagnose(tmp_path)

    return played


def test_exit_code_is_the_failure_and_not_the_restart_that_could_not_connect(played):
    run, found = played([f"exit ranks=2 {THIRD} code=3"], **RESTARTS)
    assert (run.restarts, run.culprits) == (2, [2])
    assert (found.symptom, found.culprits) == ("user_error", [2])
    assert "restart" in found.evidence[-1].shows


def test_own_error_is_doubted_when_another_rank_was_killed_first(played):
    program = [{"op": "work", "takes": 5}, {"op": "work", "name": "step", "takes": 1}, BARRIER]
    faults = ["kill ranks=2 after=2s", "oom ranks=1 at=step"]
    run, found = played(faults, program, nodes=4, per_node=1, launcher="slurm", backend="gloo")
    assert run.culprits == [2]
    assert found.confidence == "low"
    assert "task 2: Killed" in found.evidence[-1].text


def test_root_that_waits_for_a_rank_that_skipped_is_not_surely_the_odd_one(played):
    program = [{"op": "scatter", "root": 1}, BARRIER]
    run, found = played(["skip ranks=2 at=scatter"], program, backend="gloo", launcher="none")
    assert run.culprits == [2]
    assert found.confidence == "low"
    assert "skipped" in found.explanation


def test_rank_that_is_behind_may_wait_for_one_that_cannot_answer(played):
    pairs = [{"op": "new_group", "group": "pair", "timeout": "1h"}]
    body = [{"op": "all_reduce", "group": "pair", "name": "inner"}, {"op": "all_reduce"}]
    program = [*pairs, {"op": "loop", "times": 5, "body": body}]
    faults = ["freeze ranks=3 at=inner nth=3"]
    run, found = played(faults, program, groups={"pair": {"size": 2}}, launcher="torchrun")
    assert run.culprits == [3]
    assert found.confidence == "low"
    assert "waiting for rank 3" in found.explanation
