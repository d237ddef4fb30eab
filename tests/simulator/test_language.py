"""Groups with a backend of their own, uneven calls, srun around torchrun, and stuck teardowns."""

import pytest

SIDE = {"side": {"size": 4}}
UNEVEN = """{op: all_to_all, size: 1MB, ranks: 0-1, uneven: %s},
    {op: all_to_all, size: 20GB, ranks: 2-3, uneven: %s}"""
UNDER_SRUN = {
    "cluster__nodes": 2,
    "stack__launcher": "slurm+torchrun",
    "timeouts__process_group": 600,
}
TWO_CALLS = "{op: all_reduce}, {op: work, name: step, takes: 1h}, {op: all_reduce}"


def test_gloo_group_in_an_nccl_job_has_gloos_default_and_raises_at_it(play):
    steps = "{op: new_group, group: side, backend: gloo}, {op: barrier, group: side}"
    run = play(steps, "hang ranks=1 at=barrier", groups=SIDE)
    assert (run.symptom, run.culprits, run.rank(0).fate) == ("collective_timeout", [1], "raised")
    assert run.detected_at_s == pytest.approx(1800, abs=1)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_sizes_may_differ_only_in_an_uneven_all_to_all(play, backend):
    options = {"stack__backend": backend, "timeouts__process_group": 600}
    uneven = play(UNEVEN % (True, True), **options)
    largest = play("{op: all_to_all, size: 20GB}", **options)
    assert (uneven.status, uneven.ended_at_s) == ("completed", largest.ended_at_s)
    assert play(UNEVEN % (False, False), **options).status != "completed"


@pytest.mark.parametrize(
    ("env", "ended_at_s"),
    [({"SLURM_KILL_BAD_EXIT": 1}, 0), ({"SLURM_WAIT": 60}, 60), ({}, 3600 + 600 + 60)],
)
def test_srun_ends_the_other_nodes_only_when_told_to(play, env, ended_at_s):
    run = play(
        TWO_CALLS,
        "error ranks=5 at=step",
        stack__env=env,
        stack__torch="2.13",
        **UNDER_SRUN,
        cluster__inter_node="infiniband",
        stack__env__NCCL_IB_TIMEOUT=0,
    )
    assert (run.status, run.symptom, run.culprits) == ("failed", "user_error", [5])
    assert run.ended_at_s == pytest.approx(ended_at_s, abs=5)


def test_srun_does_not_see_a_failure_that_torchrun_restarts(play):
    env = {"SLURM_KILL_BAD_EXIT": 1, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    restarts = {"stack__max_restarts": 1, "stack__rendezvous": "c10d", "stack__env": env}
    run = play(TWO_CALLS, "kill ranks=5 at=step", **restarts, **UNDER_SRUN)
    assert (run.status, run.restarts) == ("completed", 1)


@pytest.mark.parametrize(
    ("stall", "limit", "status", "ended_at_s"),
    [("hang", "9h", "failed", 9 * 3600), ("delay duration=1h", None, "failed", 3600)],
)
def test_rank_that_raises_can_stall_in_its_teardown(play, stall, limit, status, ended_at_s):
    faults = ("oom at=all_gather", f"{stall} at=destroy")
    run = play("{op: all_gather}", *faults, stack__launcher="torchrun", timeouts__job=limit)
    assert (run.status, run.symptom) == (status, "oom")
    assert run.ended_at_s == pytest.approx(ended_at_s, abs=1)
    assert all(fault.fired_at_s == 0 for fault in run.faults)


def test_without_a_limit_a_stuck_teardown_is_a_hung_job(play):
    run = play("{op: all_gather}", "oom at=all_gather", "hang ranks=2 at=destroy")
    assert (run.status, run.rank(2).fate, run.rank(1).fate) == ("hung", "stuck", "raised")
