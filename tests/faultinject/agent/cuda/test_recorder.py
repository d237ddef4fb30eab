"""The dumps of fake GPUs after a kernel hangs, against those of real NCCL."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import hangsim

REAL = Path(__file__).parents[3] / "diagnosis" / "samples" / "flight-recorder"


def train():
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank())
    for _ in range(4):
        dist.all_reduce(total := torch.ones(1024, device="cuda"))
        total.sum().item()


def states(folder):
    dumps = [pickle.loads(path.read_bytes()) for path in sorted(folder.iterdir())]
    return [[entry["state"] for entry in dump["entries"]] for dump in dumps]


@pytest.mark.parametrize(
    ("real", "timing", "culprits"), [("kernel-hang", "0", []), ("kernel-hang-timed", "1", [1])]
)
def test_dumps_show_a_hung_kernel_only_with_timing_on(
    real, timing, culprits, faultinject, tmp_path
):
    faultinject.run(
        train,
        ranks=3,
        fake_gpus=3,
        faults=["kernel_hang ranks=1 at=all_reduce nth=3"],
        env={"TORCH_FR_DUMP_TEMP_FILE": tmp_path / "fr_", "TORCH_NCCL_ENABLE_TIMING": timing},
        launcher="torchrun",
        fast_forward=True,
    )
    assert states(tmp_path) == states(REAL / real)
    assert hangsim.diagnose(tmp_path).culprits == culprits
