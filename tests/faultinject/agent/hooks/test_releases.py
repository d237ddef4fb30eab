"""The calls that differ between torch releases."""

import operator
import sys
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hangsim
from hangsim.faultinject.agent.hooks.collectives import OPERATORS
from hangsim.faultinject.recording.recorder import record
from hangsim.faultinject.supervisor.job import known_release
from hangsim.faults import Hang
from hangsim.scenarios.pytorch.versions import facts

BACKENDS = ["gloo", "nccl-emulated"]
FACTS = facts(known_release(torch.__version__))
#: It looks at one tensor, and has no group.
LOCAL_OPERATORS = {"check_for_nan"}

needs_gather_single = pytest.mark.skipif(
    not hasattr(dist, "gather_single"), reason="this torch has no gather_single"
)


def test_every_operator_of_the_installed_torch_is_known():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    installed = {name for namespace, _, name in names if namespace == "c10d"}

    assert "allreduce_" in installed
    assert installed - LOCAL_OPERATORS - set(OPERATORS) == set()


def by_function(timeout):
    operator.attrgetter(FACTS.set_timeout_function)(dist)(timeout)


def by_private_function(timeout):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        dist.distributed_c10d._set_pg_timeout(timeout)


def by_method(timeout):
    dist.group.WORLD.set_timeout(timeout)


@pytest.mark.parametrize("change", [by_function, by_private_function, by_method])
@pytest.mark.parametrize(
    ("backend", "asked_s", "cap"), [("gloo", 3600, "2s"), ("nccl-emulated", 2, None)]
)
def test_changed_timeout_is_capped_and_watched(faultinject, change, backend, asked_s, cap):
    if change is by_method and not hasattr(dist.ProcessGroup, "set_timeout"):
        pytest.skip("this torch has no ProcessGroup.set_timeout")

    def job():
        warnings.simplefilter("error", FutureWarning)
        dist.init_process_group("gloo" if backend == "gloo" else "nccl")
        dist.all_reduce(torch.ones(1))
        change(timedelta(seconds=asked_s))
        dist.all_reduce(torch.ones(1))

    run = faultinject.run(
        job,
        backend=backend,
        faults=[Hang(ranks=1, at="all_reduce", nth=2)],
        cap_timeouts=cap,
        launcher="torchrun",
        env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 100},
    )

    run.expect(status="failed", symptom="collective_timeout", culprits=[1])
    assert run.timeout.value_s == 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_scenario_changes_a_timeout_without_a_warning(tmp_path, backend):
    scenario = {
        "cluster": {"nodes": 1, "ranks_per_node": 2},
        "stack": {"launcher": "none"},
        "program": [{"op": "init"}, {"op": "set_timeout", "timeout": "20m"}, {"op": "barrier"}],
    }

    run = hangsim.run(hangsim.load(scenario), backend=backend, logs=tmp_path)

    run.expect(status="completed")
    assert "FutureWarning" not in (tmp_path / "rank0.log").read_text()


def recorded(folder, monkeypatch, line, backend=None):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    code = (
        "import datetime, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        f"{line}\n"
    )
    command = [sys.executable, "-c", code]
    (folder / "job.yaml").write_text(record(command, "job", backend=backend).text)
    return {step.op: step for step in hangsim.load(folder / "job.yaml").program}


def test_changed_timeout_is_recorded(tmp_path, monkeypatch):
    line = f"dist.{FACTS.set_timeout_function}(datetime.timedelta(seconds=77)); dist.barrier()"

    assert recorded(tmp_path, monkeypatch, line)["set_timeout"].timeout == 77


@needs_gather_single
def test_gather_into_one_tensor_is_recorded(tmp_path, monkeypatch):
    line = "dist.gather_single(torch.ones(8), torch.ones(8))"

    assert recorded(tmp_path, monkeypatch, line, "nccl-emulated")["gather"].size == 32


def gather_twice():
    dist.init_process_group("nccl")  # gloo does not have this call.
    rank = dist.get_rank()
    stacked, joined = torch.zeros(3, 2), torch.zeros(6)
    for whole in (stacked, joined):
        dist.gather_single(torch.full((2,), rank + 1.0), whole if rank == 1 else None, dst=1)
    dist.barrier()
    dist.destroy_process_group()
    return stacked.tolist(), joined.tolist()


@needs_gather_single
def test_gather_into_one_tensor_gives_the_root_every_piece(faultinject):
    run = faultinject.run(gather_twice, ranks=3, backend="nccl-emulated")

    assert run.results[1] == ([[1, 1], [2, 2], [3, 3]], [1, 1, 2, 2, 3, 3])


@needs_gather_single
def test_gather_into_one_tensor_is_struck_and_waited_in(faultinject):
    fault = Hang(ranks=2, at="gather", nth=2)

    run = faultinject.run(
        gather_twice, ranks=3, backend="nccl-emulated", faults=[fault], deadline="4s"
    )

    run.expect(status="hung", culprits=[2])
    assert ("gather", [1], [2]) in [(w.where, list(w.ranks), list(w.on)) for w in run.waits]


def test_emulated_reduce_applies_each_reduction_and_holds_no_sender(faultinject):
    def job():
        dist.init_process_group("nccl")
        rank, results = dist.get_rank(), []
        for name in ("SUM", "PRODUCT", "MIN", "MAX", "BOR"):
            tensor = torch.tensor([[6], [12]][rank])
            dist.reduce(tensor, 0, getattr(dist.ReduceOp, name))
            results.append(tensor.item())
        store = dist.distributed_c10d._get_default_store()
        if rank == 0:
            store.get("sent")
        dist.reduce(tensor, 0)
        store.set("sent", "")
        dist.barrier()
        return results

    run = faultinject.run(job, backend="nccl-emulated")

    run.expect(status="completed")
    assert run.results[0] == [18, 72, 6, 12, 14]
