"""Real NCCL. With one GPU, the ranks share it."""

import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from hangsim import faults
from hangsim.faultinject import host

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not host.nccl(), reason="needs an NVIDIA GPU")]

TRAIN = Path(__file__).parent / "scripts" / "train.py"
TORCHRUN = ["torchrun", "--standalone", "--nproc-per-node=2", TRAIN, "--gpu"]
THIRD = {"ranks": 1, "at": "all_reduce", "nth": 3}


def train():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=15))
    for _ in range(4):
        dist.all_reduce(total := torch.ones(1, device="cuda"))
        torch.cuda.synchronize()
        # A watchdog that still holds this work would see a later device error first, and abort.
        dist.group.WORLD._wait_for_pending_works()
    dist.destroy_process_group()
    return total.item()


def on_nccl(faultinject, target, fault=None, **options):
    env = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 500}
    listed = [fault] if fault else []
    return faultinject.run(target, faults=listed, backend="nccl", deadline="2m", env=env, **options)


def test_ranks_share_a_gpu_and_the_run_says_so(faultinject):
    ranks = host.gpus() + 1
    run = on_nccl(faultinject, train, ranks=ranks)

    assert (run.mode, run.results) == ("nccl", [ranks] * ranks)
    assert any("shared" in note for note in run.notes)


@pytest.mark.parametrize(
    ("fault", "symptom", "fate", "words"),
    [
        (faults.Oom(**THIRD), "oom", "raised", "CUDA out of memory"),
        (faults.CudaError(**THIRD), "cuda_error", "raised", "device-side assert triggered"),
        (faults.KernelHang(**THIRD), "collective_timeout", "aborted", "Watchdog caught"),
        (faults.CudaError(**THIRD, kind="illegal_access"), "cuda_error", None, "illegal memory"),
    ],
    ids=["oom", "assert", "kernel_hang", "illegal_access"],
)
def test_device_fault_gives_the_real_error(faultinject, fault, symptom, fate, words):
    run = on_nccl(faultinject, train, fault)

    run.expect(status="failed", symptom=symptom, culprits=[1])
    # On an illegal access the watchdog's abort races with the main thread's exception.
    assert run.rank(1).fate == fate or fate is None
    assert words in run.rank(1).message


def test_shm_quota_gives_nccls_own_error(faultinject):
    run = on_nccl(faultinject, train, faults.ShmQuota(size="1MiB"))

    run.expect(status="failed", symptom="shm_exhausted")
    assert "Error while creating shared memory segment /dev/shm/nccl-" in run.rank(0).message


def test_ddp_script_completes_without_a_fault(faultinject):
    on_nccl(faultinject, TORCHRUN).expect(status="completed", symptom=None, culprits=[])


def test_hang_in_a_ddp_script_ends_in_the_watchdogs_abort(faultinject):
    run = on_nccl(faultinject, TORCHRUN, faults.Hang(**THIRD), cap_timeouts="15s")

    run.expect(status="failed", symptom="collective_timeout", culprits=[1])
    assert [run.rank(rank).fate for rank in (0, 1)] == ["aborted", "terminated"]
    assert "train.py:" in run.rank(1).where


def test_kill_in_a_ddp_script_is_reported(faultinject):
    run = on_nccl(faultinject, TORCHRUN, faults.Kill(ranks=1, optimizer_step=2))

    run.expect(status="failed", symptom="killed", culprits=[1])
