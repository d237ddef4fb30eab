"""What a fault can strike at in an unmodified script."""

import asyncio
import inspect
import sys

import pytest
import torch
import torch.distributed as dist

import hangsim
from hangsim.faults import Delay, Error, Kill, Skip


def in_a_group(body):
    def job():
        dist.init_process_group("gloo")
        dist.barrier()  # Or a rank that is struck at once could leave its peer still in init.
        torch.manual_seed(0)
        result = body()
        dist.destroy_process_group()
        return result

    return job


def ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(4):
        model(torch.full((2, 8), step + dist.get_rank() / 3)).square().sum().backward()
        optimizer.step()
    return [parameter.tolist() for parameter in model.parameters()]


def fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(torch.nn.Linear(8, 8), mesh=init_device_mesh("cpu", (2,)))
    model(torch.ones(2, 8)).sum().backward()
    return model.weight.grad.full_tensor().tolist()


def dtensor():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    local = torch.full((2, 2), float(dist.get_rank()))
    return (
        DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Shard(0)]).full_tensor().tolist()
    )


def checkpoint():
    import os

    import torch.distributed.checkpoint as dcp

    dcp.save({"weights": torch.ones(4)}, checkpoint_id=os.environ["CHECKPOINT"])


def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stage = PipelineStage(torch.nn.Linear(4, 4), dist.get_rank(), 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
    if dist.get_rank() == 0:
        schedule.step(torch.ones(8, 4))
    else:
        schedule.step(target=torch.zeros(8, 4))
    return stage.submod.weight.grad.tolist()


def compiled():
    @torch.compile(backend="aot_eager")
    def total(tensor):
        dist.all_reduce(tensor)
        torch._dynamo.graph_break()
        dist.broadcast(tensor, 0)
        return tensor + 1

    return total(torch.ones(2)).tolist()


WORKLOADS = [
    (ddp, "all_reduce"),
    (fsdp2, "reduce_scatter"),
    (dtensor, "all_gather"),
    (checkpoint, "scatter"),
    (pipeline, "send"),
    (compiled, "broadcast"),
]


@pytest.mark.parametrize(("body", "op"), WORKLOADS)
def test_fault_strikes_inside_a_framework(faultinject, tmp_path, body, op):
    run = faultinject.run(
        in_a_group(body), faults=[Kill(ranks=1, at=op)], env={"CHECKPOINT": tmp_path}
    )

    run.expect(status="failed", symptom="peer_lost", culprits=[1])
    assert run.rank(1).fate == "killed"


@pytest.mark.parametrize("body", [body for body, _ in WORKLOADS])
def test_framework_computes_the_same_on_emulated_nccl(faultinject, tmp_path, body):
    runs = [
        faultinject.run(in_a_group(body), backend=backend, env={"CHECKPOINT": tmp_path / backend})
        for backend in ("gloo", "nccl-emulated")
    ]

    for run in runs:
        run.expect(status="completed", symptom=None)
    assert runs[0].results == runs[1].results


def test_a_hundred_thousand_calls_do_not_deadlock(faultinject):
    def many():
        tensor = torch.ones(1)
        for _ in range(100_000):
            dist.all_reduce(tensor)

    last = Delay(at="all_reduce", nth=100_000, duration=0)
    run = faultinject.run(in_a_group(many), ranks=1, faults=[last], deadline="5m")

    run.expect(status="completed")


def test_nth_counts_only_calls_in_the_named_group(faultinject):
    def alternate():
        pair, calls = dist.new_group([0, 1]), 0
        try:
            while True:
                dist.all_reduce(torch.ones(1), group=pair if calls % 2 else None)
                calls += 1
        except RuntimeError:
            return calls

    fault = Error(ranks=0, at="all_reduce", group="0-1", nth=3)
    run = faultinject.run(in_a_group(alternate), ranks=3, faults=[fault])

    assert run.results[0] == 5


def test_repeat_strikes_at_every_later_call(faultinject):
    def count():
        tensor = torch.ones(1)
        for _ in range(5):
            dist.all_reduce(tensor)
        return tensor.item()

    run = faultinject.run(in_a_group(count), faults=[Skip(at="all_reduce", nth=3, repeat=True)])

    assert run.results == [4, 4]


def test_optimizer_that_calls_its_parent_takes_one_step(faultinject):
    def train():
        class Logged(torch.optim.SGD):
            def step(self):
                super().step()

        weight = torch.nn.Parameter(torch.zeros(1))
        weight.grad = -torch.ones(1)
        torch.optim.SGD([weight], lr=0)
        optimizer = Logged([weight], lr=1)
        try:
            while True:
                optimizer.step()
        except RuntimeError:
            return weight.item()

    run = faultinject.run(in_a_group(train), ranks=1, faults=[Error(optimizer_step=3)])

    assert run.results == [3]


@pytest.mark.parametrize("op", ["init", "new_group", "store_set", "store_get", "destroy"])
def test_fault_strikes_at_a_set_up_call(faultinject, op):
    def set_up():
        dist.new_group([0])
        store = dist.distributed_c10d._get_default_store()
        store.set("key", "value")
        store.get("key")

    run = faultinject.run(in_a_group(set_up), ranks=1, faults=[Error(at=op)])

    run.expect(status="failed", symptom="user_error", culprits=[0])
    assert run.rank(0).where.startswith(f"{op} at test_interception.py:")


@pytest.mark.parametrize("name", ["load", "Model.load", "Model.build"])
def test_fault_strikes_at_a_function_of_an_imported_module(faultinject, tmp_path, name):
    (tmp_path / "mymodel.py").write_text(
        "def load(): return 'function'\n"
        "class Model:\n"
        "    def load(self): return 'method'\n"
        "    @classmethod\n"
        "    def build(cls): return cls.__name__\n"
    )

    def job():
        sys.path.insert(0, str(tmp_path))
        from mymodel import Model, load

        return {"load": load(), "Model.load": Model().load(), "Model.build": Model.build()}

    run = faultinject.run(job, faults=[Skip(ranks=1, at=f"mymodel:{name}")])

    assert run.results[0] == {"load": "function", "Model.load": "method", "Model.build": "Model"}
    assert run.results[1] == {**run.results[0], name: None}


def test_trigger_leaves_its_target_as_the_script_knows_it(faultinject, tmp_path):
    (tmp_path / "mymodel.py").write_text(
        "import functools\n"
        "@functools.lru_cache\n"
        "def cached(): return 'cached'\n"
        "async def fetch(): return 'fetched'\n"
        "class Model:\n"
        "    size = len\n"
    )

    def job():
        sys.path.insert(0, str(tmp_path))
        from mymodel import Model, cached, fetch

        returned = [cached(), asyncio.run(fetch()), Model().size("ab")]
        return [*returned, cached.cache_info().misses, inspect.iscoroutinefunction(fetch)]

    names = ["mymodel:cached", "mymodel:fetch", "mymodel:Model.size"]
    run = faultinject.run(job, ranks=1, faults=[Delay(at=name, duration="1ms") for name in names])

    assert run.results == [["cached", "fetched", 2, 1, True]]
    struck = [event.text for event in run.timeline if event.kind == "fault"]
    assert [text.split()[-3] for text in struck] == names


@pytest.mark.parametrize("name", ["WIDTH", "Model.depth"])
def test_trigger_that_names_no_function_changes_nothing_and_never_fires(tmp_path, name):
    (tmp_path / "mymodel.py").write_text(
        "WIDTH = 8\nclass Model:\n    depth = property(lambda self: 2)\n"
    )

    def job():
        sys.path.insert(0, str(tmp_path))
        from mymodel import WIDTH, Model

        return WIDTH * Model().depth

    run = hangsim.inject(job, ranks=1, faults=[Kill(at=f"mymodel:{name}")])

    assert run.results == [16]
    assert "never fired" in run.notes[0]
