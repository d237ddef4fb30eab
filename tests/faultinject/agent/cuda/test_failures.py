"""Faults on fake GPUs, the evidence that they leave, and what cannot be faked."""

import functools
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import hangsim
from hangsim.faultinject.errors import UnfakeableError
from hangsim.faultinject.injection import inject


def train(choose_gpu=True):
    dist.init_process_group("nccl")
    if choose_gpu:
        torch.cuda.set_device(dist.get_rank())
    for _ in range(5):
        dist.all_reduce(total := torch.ones(4, device="cuda"))
        read_back(total)
    dist.destroy_process_group()
    return total


def read_back(total):
    return total.sum().item()


@pytest.fixture(scope="module")
def hang(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    fault = "hang ranks=1 at=all_reduce nth=3"
    options = {"launcher": "torchrun", "fast_forward": True, "logs": logs}
    return inject(train, ranks=3, fake_gpus=3, faults=[fault], **options), logs


def test_a_hang_is_blamed_rightly_and_the_others_wait_at_their_read_back(hang):
    run, _ = hang
    run.expect(status="failed", symptom="collective_timeout", culprits=[1])
    assert run.mode == "nccl-emulated"
    assert any("GPUs were fake" in note for note in run.notes)
    line = read_back.__code__.co_firstlineno + 1
    assert run.rank(0).where == run.rank(2).where == f"all_reduce at test_failures.py:{line}"


def test_diagnose_names_the_culprit_from_the_dumps_alone(hang):
    assert list(hangsim.diagnose(sorted(hang[1].glob("*trace_rank_*"))).culprits) == [1]


def test_torchs_analyser_reads_the_dumps(hang):
    pytest.importorskip("tabulate")
    module = pytest.importorskip("torch.distributed.flight_recorder.fr_trace").__name__
    command = [sys.executable, "-m", module, hang[1], "--prefix", "emulated_trace_rank_"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "missing ranks: {1}" in done.stdout + done.stderr


def test_dumps_go_where_the_job_asks(faultinject, tmp_path):
    env = {"TORCH_FR_DUMP_TEMP_FILE": tmp_path / "own_"}
    faults = ["hang ranks=1 at=all_reduce nth=3"]
    faultinject.run(
        train, fake_gpus=2, faults=faults, env=env, launcher="torchrun", fast_forward=True
    )
    assert sorted(each.name for each in tmp_path.iterdir()) == ["own_0", "own_1"]


@pytest.mark.parametrize(
    ("fault", "symptom"), [("kernel_hang", "collective_timeout"), ("cuda_error", "cuda_error")]
)
def test_a_device_fault_is_blamed_on_its_rank(fault, symptom, faultinject):
    faults = [f"{fault} ranks=1 at=all_reduce nth=3"]
    run = faultinject.run(train, fake_gpus=2, faults=faults, launcher="torchrun", fast_forward=True)
    run.expect(status="failed", symptom=symptom, culprits=[1])


@pytest.mark.parametrize("fault", ["hang", "kernel_hang"])
def test_calls_that_stand_behind_a_stuck_one_bring_no_blame(fault, faultinject):
    def job():
        mesh = dist.device_mesh.init_device_mesh("cuda", (2, 2))
        for _ in range(5):
            total = torch.ones(4, device="cuda")
            for dimension in (0, 1, 0, 1):
                dist.all_reduce(total, group=mesh.get_group(dimension))
            read_back(total)

    faults = [f"{fault} ranks=1 at=all_reduce nth=9"]
    run = faultinject.run(
        job, ranks=4, fake_gpus=4, faults=faults, launcher="torchrun", fast_forward=True
    )
    run.expect(status="failed", symptom="collective_timeout", culprits=[1])


def test_error_of_a_rank_that_the_abort_woke_brings_no_blame(faultinject):
    def job():
        dist.init_process_group("nccl")
        for _ in range(2):
            dist.all_reduce(total := torch.ones(1, device=dist.get_rank()))
            assert total.item() == 2

    run = faultinject.run(
        job,
        fake_gpus=2,
        faults=["hang ranks=1 at=all_reduce nth=2"],
        # With no pause, the error comes within a millisecond of the watchdog's line.
        env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 0},
        launcher="torchrun",
        fast_forward=True,
    )
    run.expect(status="failed", symptom="collective_timeout", culprits=[1])
    assert any("let rank 0 go on with garbage" in note for note in run.notes)


def test_a_gpus_tensor_is_returned_on_the_host(faultinject):
    run = faultinject.run(train, fake_gpus=2)
    assert [each.tolist() for each in run.results] == [[2] * 4] * 2
    assert not any("Duplicate GPU" in note for note in run.notes)


def test_ranks_on_one_gpu_are_told_that_nccl_refuses_that(faultinject):
    run = faultinject.run(functools.partial(train, choose_gpu=False), fake_gpus=2)
    assert any("Duplicate GPU detected" in note for note in run.notes)


def test_compiled_code_runs_eagerly_with_a_note(faultinject):
    def job():
        model = torch.compile(torch.nn.Linear(2, 2).cuda(), mode="max-autotune")
        return model(torch.ones(2, device="cuda")).is_cuda, list(model.state_dict())

    run = faultinject.run(job, ranks=1, fake_gpus=1)
    assert run.results == [(True, ["_orig_mod.weight", "_orig_mod.bias"])]
    assert any("torch.compile compiled nothing" in note for note in run.notes)


def custom_operator():
    @torch.library.custom_op("mine::fused", mutates_args=(), device_types="cuda")
    def fused(x: torch.Tensor) -> torch.Tensor:
        return -x

    fused(torch.ones(1, device="cuda"))


def extension():
    from torch.utils.cpp_extension import load

    load("fused", ["fused.cu"])


def graph():
    torch.cuda.CUDAGraph()


def unknown_name():
    torch.cuda.memory_snapshot()


@pytest.mark.parametrize(
    ("function", "call"),
    [
        (custom_operator, "mine.fused"),
        (extension, "the CUDA extension fused"),
        (graph, "torch.cuda.CUDAGraph"),
        (unknown_name, "_cuda_memorySnapshot"),
    ],
)
def test_what_cannot_be_faked_stops_even_a_job_that_catches_errors(function, call, faultinject):
    def job():
        try:
            function()
        except BaseException:
            return "went on"

    place = rf"test_failures.py:\d+ in {function.__name__}"
    with pytest.raises(UnfakeableError, match=f"{call}.*, called at {place}"):
        faultinject.run(job, fake_gpus=2)


def test_the_command_exits_3_for_it(tmp_path):
    (script := tmp_path / "train.py").write_text("import torch\n\ntorch.cuda.CUDAGraph()\n")
    command = ["inject", "--fake-gpus", "1", "--", sys.executable, script]
    done = subprocess.run(
        [sys.executable, "-m", "hangsim", *command], capture_output=True, text=True
    )
    assert done.returncode == 3
    assert "torch.cuda.CUDAGraph, called at train.py:3" in " ".join(done.stderr.split())
