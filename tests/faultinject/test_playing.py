"""Parts of the scenario language that the measured cases do not use, played for real."""

import dataclasses
import time

import pytest

import hangsim
from hangsim.faultinject.evidence.reading import JobEvidence
from hangsim.faultinject.supervisor.launchers import RealTorchrun

LOOP = {
    "op": "loop",
    "times": 4,
    "body": [
        {"op": "work", "name": "step", "takes": "10s"},
        {"op": "all_reduce"},
        {"op": "checkpoint"},
    ],
}


def job(*steps, nodes=1, ranks_per_node=3, stack=(), **fields):
    return hangsim.load(
        {
            "cluster": {"nodes": nodes, "ranks_per_node": ranks_per_node},
            "stack": {"backend": "gloo", "launcher": "none", **dict(stack)},
            "timeouts": {"process_group": "10m"},
            "program": [{"op": "init"}, *steps, {"op": "destroy"}],
            **fields,
        }
    )


@pytest.mark.parametrize("backend", ["gloo", "nccl-emulated"])
def test_every_op_can_be_played(backend):
    collectives = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"]
    scenario = job(
        {"op": "new_group", "group": "pairs"},
        {"op": "set_timeout", "group": "pairs", "timeout": "20m"},
        *({"op": op, "size": "1GB", "dtype": "bfloat16", "wait": False} for op in collectives),
        {"op": "sync"},
        *(
            {"op": op, "group": "pairs", "root": 1}
            for op in ("broadcast", "reduce", "gather", "scatter")
        ),
        {"op": "recv", "peer": "previous"},
        {"op": "send", "peer": "next"},
        {"op": "store_set", "key": "ready", "ranks": 3},
        {"op": "store_get", "key": "ready"},
        {"op": "work", "takes": {"median": "1s", "p99": "5s"}},
        {"op": "monitored_barrier"},
        {"op": "destroy", "group": "pairs"},
        ranks_per_node=4,
        groups={"pairs": {"size": 2}},
    )

    hangsim.run(scenario, backend=backend).expect(status="completed", symptom=None)


def test_shrunk_job_is_reported_in_the_scenarios_ranks_and_seconds():
    scenario = job(LOOP, nodes=64, ranks_per_node=8, faults=["hang ranks=333 at=step nth=2"])

    run = hangsim.run(scenario)

    run.expect(
        status="hung", symptom="collective_timeout", culprits=[333], detected_within="10m20s"
    )
    assert run.detected_at_s >= 600
    assert (run.ended_by, run.rank(333).where, run.timeout.value_s) == ("deadlock", "step", 600)


def test_key_that_comes_too_late_blames_the_rank_that_sets_it():
    scenario = job(
        {"op": "work", "takes": "15m", "ranks": 2},
        {"op": "store_set", "key": "ready", "ranks": 2},
        {"op": "store_get", "key": "ready", "ranks": "0-1"},
    )

    hangsim.run(scenario, fast_forward=True).expect(
        status="failed", symptom="store_timeout", culprits=[2]
    )


def test_restarted_job_resumes_after_its_checkpoint():
    stack = {"launcher": "torchrun", "max_restarts": 1, "keys_per_attempt": True}
    scenario = job(LOOP, ranks_per_node=2, stack=stack, faults=["kill ranks=1 at=all_reduce nth=4"])

    both = hangsim.crosscheck(scenario)

    run = both.real
    assert both.agree
    run.expect(status="completed", restarts=1, culprits=[1])
    assert run.detected_at_s <= run.recovered_at_s <= run.ended_at_s
    steps = [span for span in run.spans if span.label == "step" and span.rank == 1]
    assert len(steps) <= 4 + 2


def test_node_that_never_comes_to_the_rendezvous_is_the_culprit():
    scenario = job(
        nodes=2,
        ranks_per_node=2,
        stack={"launcher": "torchrun"},
        timeouts={"rendezvous": "5m"},
        faults=["hang ranks=3 at=rendezvous"],
    )

    hangsim.run(scenario, fast_forward=True).expect(
        status="hung", symptom="rendezvous_timeout", culprits=[2, 3]
    )


def test_node_that_comes_a_little_too_late_is_the_only_culprit():
    run = hangsim.run("node-misses-rendezvous", fast_forward=True)

    run.expect(status="failed", symptom="rendezvous_timeout", culprits="24-31")


def one_of_two_nodes_hangs():
    return job(
        nodes=2,
        ranks_per_node=1,
        stack={"launcher": "torchrun"},
        timeouts={"rendezvous": "5m", "process_group": "2h"},
        faults=["hang ranks=1 at=rendezvous"],
    )


def test_job_may_begin_between_two_readings_of_its_record(monkeypatch):
    poll = JobEvidence.poll

    def read_nothing_and_fall_behind(evidence):
        monkeypatch.setattr(JobEvidence, "poll", poll)
        patience = time.monotonic() + 120
        while evidence.origin is None:
            assert time.monotonic() < patience
            time.sleep(0.01)

    monkeypatch.setattr(JobEvidence, "poll", read_nothing_and_fall_behind)

    hangsim.run(one_of_two_nodes_hangs()).expect(symptom="rendezvous_timeout", culprits=[1])


def test_hung_node_is_no_deadlock_while_another_still_imports_torch(monkeypatch):
    spawns = RealTorchrun.spawns

    def first_is_cold(launcher, site):
        cold = spawns(launcher, dataclasses.replace(site, is_warm=False))
        return cold[:1] + spawns(launcher, site)[1:]

    monkeypatch.setattr(RealTorchrun, "spawns", first_is_cold)

    hangsim.run(one_of_two_nodes_hangs()).expect(symptom="rendezvous_timeout", culprits=[1])


def test_rank_at_whose_step_a_node_is_preempted_is_no_culprit():
    steps = ({"op": "work", "takes": "1m"}, {"op": "work", "name": "next", "takes": "1m"})
    scenario = job(*steps, stack={"launcher": "torchrun"}, faults=["signal to=all ranks=1 at=next"])

    hangsim.run(scenario, fast_forward=True, time_scale=1).expect(symptom="killed", culprits=[])


@pytest.mark.parametrize(
    ("launcher", "fate"), [("deepspeed", "terminated"), ("slurm", "completed")]
)
def test_launcher_reports_a_killed_rank(launcher, fate):
    work = {"op": "work", "name": "load", "takes": "10m"}
    scenario = job(work, stack={"launcher": launcher}, faults=["kill ranks=1 after=3m"])

    run = hangsim.run(scenario, fast_forward=True)

    run.expect(status="failed", symptom="killed", culprits=[1])
    assert run.rank(0).fate == fate


def test_stuck_watchdog_is_reported_with_the_heartbeats_timeout():
    scenario = job(
        LOOP,
        ranks_per_node=2,
        stack={"backend": "nccl"},
        timeouts={"heartbeat": "2m"},
        faults=["watchdog_stall ranks=1 at=all_reduce"],
    )

    run = hangsim.run(scenario, backend="nccl-emulated", fast_forward=True)

    run.expect(status="failed", symptom="heartbeat_timeout", culprits=[1])
    assert (run.timeout.name, run.timeout.value_s) == ("heartbeat", 120)


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        ("kernel_hang", "collective_timeout"),
        ("watchdog_stall", "heartbeat_timeout"),
        ("cuda_error kind=illegal_access", "cuda_error"),
    ],
)
def test_device_fault_before_init_is_acted_out_after_it(fault, symptom):
    scenario = job(
        {"op": "all_reduce"},
        ranks_per_node=2,
        stack={"backend": "nccl"},
        faults=[f"{fault} ranks=1 at=init"],
    )

    run = hangsim.run(scenario, backend="nccl-emulated", fast_forward=True)

    run.expect(symptom=symptom, culprits=[1])
    assert run.rank(1).fate == "aborted"


def test_partition_of_no_length_does_not_break_infiniband():
    scenario = job(
        {"op": "all_reduce"},
        {"op": "work", "takes": "1m", "ranks": 0},
        {"op": "all_reduce"},
        nodes=2,
        ranks_per_node=1,
        stack={"backend": "nccl"},
        faults=["partition ranks=1 at=all_reduce nth=2 duration=0"],
    )

    run = hangsim.run(scenario, backend="nccl-emulated", time_scale=0.02)

    run.expect(status="completed", symptom=None)


def test_schedulers_time_limit_ends_a_hung_job():
    limits = {"process_group": "1h", "job": "20m"}
    run = hangsim.run(
        job(LOOP, timeouts=limits, faults=["hang ranks=2 at=step"]), fast_forward=True
    )

    run.expect(status="failed", symptom="killed", culprits=[2])
    assert {row.fate for row in run.ranks} == {"terminated"}


@pytest.mark.parametrize("fault", ["freeze", "delay"])
def test_time_for_which_a_rank_is_held_comes_on_top_of_its_work(fault):
    faults = [f"{fault} ranks=2 after=30s duration=40s", "delay ranks=2 at=all_reduce duration=12s"]
    scenario = job({"op": "work", "takes": "100s"}, {"op": "all_reduce"}, faults=faults)

    run = hangsim.run(scenario, fast_forward=True)

    run.expect(status="completed")
    assert run.ended_at_s >= 152
