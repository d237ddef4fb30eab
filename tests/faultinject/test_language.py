"""Pipelines, gloo groups in an NCCL job, uneven calls, srun and teardowns, in both engines."""

import pytest

import hangsim

PIPELINE = {"op": "pipeline", "microbatches": 3, "forward": 1, "backward": 2, "size": "32MB"}


def job(*steps, backend="nccl", faults=(), **overrides):
    scenario = {
        "cluster": {"ranks_per_node": 3},
        "stack": {"backend": backend, "launcher": "none"},
        "timeouts": {"process_group": "10m"},
        "groups": {"side": {"size": 3}},
        "program": [{"op": "init"}, *steps, {"op": "destroy"}],
    }
    sets = {key.replace("__", "."): value for key, value in overrides.items()}
    return hangsim.load(scenario, sets, faults)


def both(scenario):
    backend = "gloo" if scenario.stack.backend == "gloo" else "nccl-emulated"
    comparison = hangsim.crosscheck(scenario, backend=backend)
    assert comparison.real.agrees_with(comparison.simulated)
    return comparison.real


@pytest.mark.parametrize(
    ("backend", "fault"), [("gloo", "at=pipeline nth=2"), ("nccl", "at=backward nth=5")]
)
def test_engines_agree_on_a_hang_in_a_middle_stage(backend, fault):
    loop = {"op": "loop", "times": 3, "body": [PIPELINE]}
    run = both(job(loop, backend=backend, faults=[f"hang ranks=1 {fault}"]))
    assert (run.symptom, run.culprits) == ("collective_timeout", [1])


def test_gloo_group_raises_in_an_nccl_job_after_an_uneven_all_to_all():
    run = both(
        job(
            {"op": "new_group", "group": "side", "backend": "gloo", "timeout": "10m"},
            {"op": "all_to_all", "uneven": True, "size": "3KiB", "ranks": 0},
            {"op": "all_to_all", "uneven": True, "size": "12KiB", "ranks": "1-2"},
            {"op": "all_reduce", "group": "side"},
            faults=["hang ranks=1 at=all_reduce"],
        )
    )
    assert (run.symptom, run.culprits, run.rank(0).fate) == ("collective_timeout", [1], "raised")


@pytest.mark.parametrize(
    ("backend", "status", "fate"), [("gloo", "hung", "stuck"), ("nccl", "failed", "aborted")]
)
def test_rank_that_raised_and_hangs_in_its_teardown_is_ended_only_by_nccls_monitor(
    backend, status, fate
):
    faults = ["error ranks=1 at=all_gather", "hang ranks=1 at=destroy"]
    run = both(job({"op": "barrier"}, {"op": "all_gather"}, backend=backend, faults=faults))
    assert (run.status, run.symptom, run.rank(1).fate) == (status, "user_error", fate)


def test_srun_ends_the_other_node_when_an_agent_fails():
    run = both(
        job(
            {"op": "barrier"},
            {"op": "work", "name": "step", "takes": "10h"},
            backend="gloo",
            faults=["error ranks=1 at=step"],
            cluster={"nodes": 2},
            groups={},
            stack__launcher="slurm+torchrun",
            stack__env={"SLURM_KILL_BAD_EXIT": 1},
        )
    )
    assert (run.symptom, run.culprits, run.rank(0).fate) == ("user_error", [1], "terminated")
