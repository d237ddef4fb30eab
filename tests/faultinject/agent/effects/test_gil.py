"""A rank that is stuck with the GIL held."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

import hangsim
from hangsim.faults import HoldGil


@pytest.mark.parametrize("backend", ["gloo", "nccl-emulated"])
def test_ranks_own_watchdog_thread_does_not_run_until_the_gil_is_free(faultinject, backend):
    def train():
        threading.Timer(60, os._exit, [42]).start()
        dist.init_process_group("gloo")
        dist.barrier()
        threading.Event().wait()

    fault = HoldGil(ranks=1, at="barrier", duration="5m")
    run = faultinject.run(train, backend=backend, faults=[fault], fast_forward=True)

    run.expect(exit_codes=42)
    assert run.rank(0).at_s < 120 < 300 < run.rank(1).at_s


def test_gpu_goes_on_with_what_was_queued(faultinject):
    def train():
        dist.init_process_group("nccl")
        dist.barrier()
        work = dist.all_reduce(total := torch.ones(1, device="cuda"), async_op=True)
        if dist.get_rank() == 1:
            dist.new_group([1])
        work.wait()
        os._exit(int(total.item()))

    faults = ["delay ranks=0 at=all_reduce duration=1m", "hold_gil ranks=1 at=new_group"]
    run = faultinject.run(train, fake_gpus=2, faults=faults, fast_forward=True, deadline="5m")

    assert (run.rank(0).exit_code, run.rank(1).fate) == (2, "stuck")


LATE = "hang ranks=1 at=all_reduce nth=2"


@pytest.mark.parametrize(
    ("backend", "ranks", "faults"),
    [
        ("gloo", 2, ["hold_gil ranks=0 at=all_reduce nth=2"]),
        ("nccl", 2, ["hold_gil ranks=0 at=all_reduce nth=2"]),
        ("nccl", 2, [LATE, "hold_gil ranks=0 at=sync"]),
        ("nccl", 3, [LATE, "hold_gil ranks=0 at=sync"]),
    ],
    ids=["gloo", "nothing-queued", "no-peer-signals-a-dump", "a-peer-does"],
)
def test_both_engines_end_each_rank_alike(backend, ranks, faults):
    calls = [{"op": "all_reduce"}, {"op": "all_reduce", "wait": False}, {"op": "sync"}]
    job = {
        "cluster": {"nodes": 1, "ranks_per_node": ranks},
        "stack": {"launcher": "none", "backend": backend},
        "program": [{"op": "init"}, *calls, {"op": "destroy"}],
    }
    scenario = hangsim.load(job, {}, faults)

    model = hangsim.simulate(scenario)
    real = hangsim.run(
        scenario, backend=backend.replace("nccl", "nccl-emulated"), fast_forward=True
    )

    assert (real.status, real.symptom) == (model.status, model.symptom)
    assert real.culprits == model.culprits
    for rank in (0, 1):
        assert real.rank(rank).fate == model.rank(rank).fate
        assert real.rank(rank).at_s == pytest.approx(model.rank(rank).at_s, abs=30)
