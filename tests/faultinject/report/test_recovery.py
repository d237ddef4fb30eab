"""What a Run says of a job that notices a failure, or recovers from it, by its own means."""

import os
import pickle
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from hangsim.faults import Delay, DiskFull, Hang, Kill, Nan, StorageStall, TornWrite

NO_ABORT = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}


def test_jobs_own_watchdog_is_a_detection(faultinject):
    def train():
        dist.init_process_group("gloo")
        dist.barrier()
        threading.Timer(300, os._exit, [42]).start()
        dist.all_reduce(torch.ones(1))

    fault = Hang(ranks=1, at="all_reduce")
    run = faultinject.run(train, ranks=3, faults=[fault], fast_forward=True)

    run.expect(status="failed", culprits=[1], detected_within="6m", exit_codes=42)
    assert run.detected_at_s >= 300


@pytest.mark.parametrize("backend", ["gloo", "nccl-emulated"])
@pytest.mark.parametrize(
    ("fault", "size"),
    [(Delay(ranks=1, at="all_reduce", duration="2m"), 3), (Kill(ranks=2, at="all_reduce"), 2)],
    ids=str,
)
def test_ranks_that_init_again_and_finish_have_recovered(
    faultinject, tmp_path, backend, fault, size
):
    def train():
        dist.init_process_group("gloo")
        dist.barrier()
        try:
            for _ in range(3):
                dist.all_reduce(torch.ones(1), async_op=True).wait(timedelta(minutes=1))
        except RuntimeError:
            dist.distributed_c10d._abort_process_group()
            store, rank = dist.FileStore(str(tmp_path / "store"), size), int(os.environ["RANK"])
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        dist.barrier()
        time.sleep(3600)  # The first group's heartbeat monitor would have ended the rank by now.
        dist.destroy_process_group()

    run = faultinject.run(
        train, ranks=3, backend=backend, faults=[fault], env=NO_ABORT, fast_forward=True
    )

    run.expect(recovered_within="5m", restarts=0, exit_codes={"0-1": 0})
    assert run.detected_at_s <= run.recovered_at_s <= run.ended_at_s


def test_rank_that_only_catches_the_error_has_not_recovered(faultinject):
    def train():
        dist.init_process_group("gloo")
        dist.barrier()
        with pytest.raises(RuntimeError):
            dist.all_reduce(torch.ones(1))

    run = faultinject.run(train, faults=[Kill(ranks=1, at="all_reduce")], fast_forward=True)

    with pytest.raises(AssertionError, match="but it did not recover"):
        run.expect(recovered_within="1h")


def trainer(path, save=torch.save, load=torch.load):
    """Ten steps, with a checkpoint after every fourth, to which a NaN sends it back."""

    def train():
        dist.init_process_group("gloo")
        weights = torch.randn(4, requires_grad=True)
        optimizer = torch.optim.SGD([weights], lr=0.1)

        def resume():
            step, weights.data = load(path) if path.exists() else (0, weights.data)
            return step

        step = resume()
        while step < 10:
            weights.grad = torch.ones(4)
            dist.all_reduce(weights.grad)
            optimizer.step()
            step += 1
            if weights.isnan().any():
                step = resume()
            elif step % 4 == 0:
                save((step, weights.data), path)
        dist.destroy_process_group()

    return train


def restarted(faultinject, train, fault, ranks=1, **options):
    return faultinject.run(
        train,
        ranks=ranks,
        launcher="torchrun",
        max_restarts=1,
        faults=[fault],
        fast_forward=True,
        **options,
    )


def test_steps_since_the_checkpoint_are_lost_whatever_its_format(faultinject, tmp_path):
    train = trainer(
        tmp_path / "state",
        save=lambda state, path: path.write_bytes(pickle.dumps(state)),
        load=lambda path: pickle.loads(path.read_bytes()),
    )
    run = restarted(faultinject, train, Kill(optimizer_step=7))

    run.expect(status="completed", steps_lost=3, recovered_within="5m", exit_codes=0)
    with pytest.raises(AssertionError, match="expected steps_lost at most 2, got 3"):
        run.expect(steps_lost=2)


def test_going_back_within_a_process_loses_steps_too(faultinject, tmp_path):
    train = trainer(tmp_path / "state")
    run = faultinject.run(train, ranks=1, faults=[Nan(at="all_reduce", nth=6)], fast_forward=True)

    assert (run.status, run.steps_lost) == ("completed", 2)


def test_failed_restart_gives_its_own_error(faultinject, tmp_path):
    def resume():
        dist.init_process_group("gloo")
        path = tmp_path / "state"
        torch.save(torch.load(path) if path.exists() else torch.ones(100), path)

    run = restarted(faultinject, resume, TornWrite())

    assert (run.symptom, run.restart_error.symptom) == ("killed", "user_error")
    assert run.restart_error.where.startswith("resume at test_recovery.py")
    assert "The restart failed too" in run.explanation
    assert run.restart_error.message.splitlines()[0][:60] in run.explanation
    with pytest.raises(AssertionError, match="its restart did not complete"):
        run.expect(recovered_within="1h")


def test_stuck_async_save_shows_its_writer(faultinject, tmp_path):
    def train():
        import torch.distributed.checkpoint as dcp

        dist.init_process_group("gloo")
        dist.barrier()
        dcp.async_save({"weights": torch.ones(4)}, checkpoint_id=tmp_path).result()

    fault = StorageStall(ranks=1)
    run = faultinject.run(train, faults=[fault], fast_forward=True, deadline="1h")

    run.expect(status="hung", culprits=[1])
    assert "rank 1 had the write of a checkpoint held up" in run.explanation
    assert "_write_files_from_queue" in run.story()


def sharded_trainer(folder):
    """Saves after steps 2 and 4, and resumes from the last folder, whole or not."""

    def train():
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

        dist.init_process_group("nccl")
        torch.cuda.set_device(dist.get_rank())
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters())
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        if done := max((int(each.name) for each in folder.iterdir()), default=0):
            dcp.load(state, checkpoint_id=folder / str(done))
            set_state_dict(
                model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )
        for step in range(done + 1, 5):
            model(torch.ones(4, device="cuda")).sum().backward()
            dist.barrier()
            optimizer.step()
            if step % 2 == 0:
                dcp.save(state, checkpoint_id=folder / str(step))
        dist.destroy_process_group()

    return train


def test_distributed_checkpoints_own_step_is_none_of_the_jobs(faultinject, tmp_path):
    fault = Kill(optimizer_step=3)
    run = restarted(faultinject, sharded_trainer(tmp_path), fault, ranks=1, fake_gpus=2)

    assert (run.status, run.steps_lost) == ("completed", 1)


def test_error_that_distributed_checkpoint_passes_on_is_its_first_ranks(faultinject, tmp_path):
    fault = DiskFull(ranks=1, nth=2)
    run = restarted(faultinject, sharded_trainer(tmp_path), fault, ranks=2, fake_gpus=2)

    run.expect(status="failed", symptom="user_error", culprits=[1])
    assert "metadata is None" in run.explanation


class Stuck(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if dist.get_rank() == 1 and index == 2:
            threading.Event().wait()
        return torch.ones(1)


def test_stuck_worker_shows_its_line(faultinject):
    def train():
        dist.init_process_group("gloo")
        for batch in DataLoader(Stuck(), num_workers=1):
            dist.all_reduce(batch)

    run = faultinject.run(train, fast_forward=True, deadline="10m")
    [worker] = [each for each in run.stacks[1].threads if each.name == "worker"]

    assert "rank 1 was waiting for a DataLoader worker" in run.explanation
    assert any(frame.endswith("in __getitem__") for frame in worker.frames)
    assert "in __getitem__" in run.story()
    assert "MainThread" not in run.story()
    assert any(line.endswith("in train") for line in run.stack_reports()[0])


def test_weights_are_read_when_a_fake_gpu_has_computed_them(faultinject):
    def train():
        dist.init_process_group("nccl")
        weights = torch.zeros(4, device=f"cuda:{dist.get_rank()}", requires_grad=True)
        optimizer = torch.optim.SGD([weights], lr=1)
        for step in range(7):
            if step == 2:
                kept = weights.detach().clone()
            if step == 5:
                weights.detach().copy_(kept)
            weights.grad = torch.ones_like(weights)
            dist.all_reduce(weights.grad)
            optimizer.step()
        return weights.tolist()

    # Rank 0's host runs through all its steps while their collectives wait for rank 1.
    fault = Delay(ranks=1, at="all_reduce", nth=2, duration="1m")
    run = faultinject.run(train, fake_gpus=2, faults=[fault], fast_forward=True)

    assert (run.results, run.steps_lost) == ([[-8] * 4] * 2, 3)
