"""Storage faults, under each way of writing a checkpoint."""

import io
import time

import pytest
import torch
import torch.distributed as dist

from hangsim.faults import DiskFull, Kill, StorageStall, TornWrite

FLOATS = 100_000


def to_a_path(state, folder):
    torch.save(state, folder / "state.pt")


def to_a_file(state, folder):
    with open(folder / "state.pt", "wb") as file:
        torch.save(state, file)


def by_way_of_memory(state, folder):
    torch.save(state, buffer := io.BytesIO())
    with open(folder / "state.pt", "wb") as file:
        file.write(buffer.getvalue())


def distributed(state, folder):
    import torch.distributed.checkpoint as dcp

    dcp.save(state, checkpoint_id=folder)


def in_the_background(state, folder):
    import torch.distributed.checkpoint as dcp

    dcp.async_save(state, checkpoint_id=folder).result()


def with_safetensors(state, folder):
    from safetensors.torch import save_file

    save_file(state, folder / "state.safetensors")


@pytest.fixture(
    params=[
        to_a_path,
        to_a_file,
        by_way_of_memory,
        distributed,
        in_the_background,
        with_safetensors,
    ]
)
def save(request):
    if request.param is with_safetensors:
        pytest.importorskip("safetensors")
    return request.param


def trainer(save, tmp_path):
    """Saves three times, into a folder each. Returns how long each save took, or its error."""

    def train():
        dist.init_process_group("gloo")
        outcomes = []
        for step in range(3):
            (folder := tmp_path / str(step)).mkdir()
            began = time.monotonic()
            try:
                save({"weights": torch.ones(FLOATS)}, folder)
                outcomes.append(time.monotonic() - began)
            except BaseException as error:  # Distributed checkpoint's is no Exception.
                outcomes.append(f"{error} {error.__context__}")
        dist.destroy_process_group()
        return outcomes

    return train


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_torn_write_leaves_that_fraction_of_the_file(faultinject, save, tmp_path):
    run = faultinject.run(
        trainer(save, tmp_path), ranks=1, faults=[TornWrite(nth=2, fraction=0.25)]
    )

    assert (run.rank(0).fate, run.rank(0).exit_code) == ("killed", -9)
    assert size_of(tmp_path / "0") > 4 * FLOATS
    assert size_of(tmp_path / "1") == pytest.approx(FLOATS, rel=0.02)


def test_other_triggers_do_not_change_what_counts_as_a_checkpoint(faultinject, tmp_path):
    def as_lightning_does(state, folder):
        torch.save(state, buffer := io.BytesIO())
        (folder / "state.pt").touch()
        (folder / "state.pt").write_bytes(buffer.getvalue())

    faults = [TornWrite(nth=2), "delay at=file duration=1ms"]
    faultinject.run(trainer(as_lightning_does, tmp_path), ranks=1, faults=faults)
    assert size_of(tmp_path / "1") == pytest.approx(2 * FLOATS, rel=0.02)


def test_full_disk_fails_one_save_and_a_stall_holds_up_another(faultinject, save, tmp_path):
    faults = [DiskFull(nth=2), StorageStall(nth=3, duration="300ms")]
    run = faultinject.run(trainer(save, tmp_path), ranks=1, faults=faults)
    _, error, stalled_s = run.results[0]

    # torch's own file writer does not say which error it got.
    assert ("inline_container" if save is to_a_path else "No space left on device") in error
    assert size_of(tmp_path / "1") == 0
    assert run.errors[0].caught
    assert stalled_s >= 0.3
    assert size_of(tmp_path / "2") > 4 * FLOATS


def test_kill_at_a_checkpoint_spares_the_last_one_and_a_torn_write_does_not(faultinject, tmp_path):
    def train():
        dist.init_process_group("gloo")
        for step in range(2):
            dist.all_gather_object([None], torch.ones(1))  # It saves too, but no checkpoint.
            torch.save(step, tmp_path / "step.pt")

    faultinject.run(train, ranks=1, faults=[Kill(at="checkpoint", nth=2)])
    assert torch.load(tmp_path / "step.pt") == 0

    faultinject.run(train, ranks=1, faults=[TornWrite(nth=2)])
    with pytest.raises(RuntimeError, match="PytorchStreamReader"):
        torch.load(tmp_path / "step.pt")


def test_storage_fault_with_another_trigger_strikes_the_next_write(faultinject, tmp_path):
    def train():
        dist.init_process_group("gloo")
        for step in range(3):
            dist.barrier()
            torch.save(step, tmp_path / f"{step}.pt")

    run = faultinject.run(train, ranks=1, faults=[DiskFull(at="barrier", nth=2)])

    assert run.rank(0).fate == "raised"
    assert [path.stat().st_size > 0 for path in sorted(tmp_path.glob("*.pt"))] == [True, False]
