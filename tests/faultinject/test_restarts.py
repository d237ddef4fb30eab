"""Restarts under the real torchrun, on the store as stock torch leaves it."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hangsim
from hangsim import faults

OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
CURE = {"rendezvous": "c10d", "env": {OWN_STORE: 1}}


def job(nodes=1, ranks_per_node=2, more_faults=(), **stack):
    return hangsim.load(
        {
            "cluster": {"nodes": nodes, "ranks_per_node": ranks_per_node},
            "stack": {"max_restarts": 1, **stack},
            "timeouts": {"process_group": "20s"},
            "program": [{"op": "init"}, {"op": "all_reduce"}, {"op": "all_reduce", "name": "x"}],
            "faults": ["error ranks=1 at=x", *more_faults],
        }
    )


def names_the_cure(run):
    return any(f"set {OWN_STORE}=1" in note for note in run.notes)


def test_restarted_rank_fetches_the_old_id_and_is_refused():
    run = hangsim.run(job(), backend="nccl-emulated", fast_forward=True)

    run.expect(status="failed", restarts=1, culprits=[1])
    assert (run.rank(1).fate, run.rank(1).symptom) == ("raised", "peer_lost")
    assert run.recovered_at_s is None
    assert names_the_cure(run)


def test_restarted_gloo_job_reads_the_old_addresses():
    run = hangsim.run(job(ranks_per_node=3, backend="gloo"), fast_forward=True)

    assert (run.status, run.restarts, run.recovered_at_s) == ("failed", 1, None)
    assert names_the_cure(run)


def test_first_rank_that_is_well_ahead_replaces_the_old_id():
    scenario = job(more_faults=["delay ranks=1 at=all_reduce duration=15s repeat=true"])

    hangsim.run(scenario, backend="nccl-emulated").expect(status="completed", restarts=1)


@pytest.mark.parametrize(
    ("backend", "stack"),
    [("gloo", {"keys_per_attempt": True}), ("nccl-emulated", {"torch": "2.5"})],
)
def test_keys_for_each_attempt_cure_one_node(backend, stack):
    hangsim.run(job(**stack), backend=backend, fast_forward=True).expect(
        status="completed", restarts=1
    )


@pytest.mark.parametrize("backend", ["gloo", "nccl-emulated"])
def test_cure_brings_two_nodes_back(backend):
    scenario = job(nodes=2, ranks_per_node=1, **CURE)

    run = hangsim.run(scenario, backend=backend, fast_forward=True)

    run.expect(status="completed", restarts=1, culprits=[1])
    assert run.recovered_at_s is not None
    assert not names_the_cure(run)


def test_static_rendezvous_restarts_each_node_alone_as_simulated():
    scenario = job(nodes=2, ranks_per_node=1, env={"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": 90})

    both = hangsim.crosscheck(scenario, backend="nccl-emulated", fast_forward=True)

    assert both.agree
    for run in (both.simulated, both.real):
        assert (run.status, run.restarts, run.recovered_at_s) == ("failed", 1, None)
        # Rank 1 is refused with the old id. Rank 0 comes back alone, to its own signal to dump.
        assert [run.rank(rank).fate for rank in (0, 1)] == ["aborted", "raised"]
        assert any("restarts alone" in note for note in run.notes)


def test_fixture_applies_the_cure_to_emulated_nccl(faultinject):
    def train():
        dist.init_process_group("nccl")
        for _ in range(2):
            dist.all_reduce(torch.ones(1))

    kill = faults.Kill(ranks=1, at="all_reduce", nth=2)
    run = faultinject.run(
        train, faults=[kill], backend="nccl-emulated", launcher="torchrun", max_restarts=1
    )

    run.expect(status="completed", restarts=1)
    assert any(f"torchrun ran with {OWN_STORE}=1" in note for note in run.notes)


def test_old_signal_to_dump_aborts_a_healthy_script_whatever_its_keys(faultinject):
    def train():
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size)
        group = dist.new_group(timeout=timedelta(seconds=2))
        for _ in range(2):
            dist.all_reduce(torch.ones(1), group=group)
        time.sleep(600)

    run = faultinject.run(
        train,
        faults=[faults.Hang(ranks=1, at="all_reduce", nth=2)],
        backend="nccl-emulated",
        launcher="torchrun",
        max_restarts=1,
        deadline="5m",
        env={
            OWN_STORE: 0,
            "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 0,
            "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": 3,
        },
    )

    run.expect(status="failed", restarts=1)
    assert "aborted" in {row.fate for row in run.ranks}
    assert any("signal to dump stays" in note for note in run.notes)
