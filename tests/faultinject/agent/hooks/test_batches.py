"""Faults in the fetch of a batch, and in a DataLoader's workers."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hangsim.faults import Delay, Error, Kill, Nan, Skip


class Numbers(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([index, os.getpid()], dtype=torch.float64)


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.tensor([index, 0.0]) for index in range(6))


def reader(workers, dataset=Numbers, **options):
    """Returns the items that it got, and then any error."""

    def read():
        dist.init_process_group("gloo")
        got = []
        try:
            for batch in DataLoader(dataset(), num_workers=workers, **options):
                got.append(str(batch[0, 0].item()))
        except RuntimeError as error:
            got.append(str(error))
        return got

    return read


@pytest.mark.parametrize("workers", [0, 2])
def test_nth_batch_is_the_same_with_workers(faultinject, workers):
    faults = [Nan(at="dataloader", nth=2), Error(at="dataloader", nth=4)]
    *items, error = faultinject.run(reader(workers), ranks=1, faults=faults).results[0]

    assert items == ["0.0", "nan", "2.0"]
    assert "injected by hangsim" in error
    assert ("in DataLoader worker process 1" in error) == bool(workers)


def test_nan_passes_over_token_ids_and_says_where_it_struck(faultinject):
    def train():
        dist.init_process_group("gloo")
        for tokens in DataLoader([1]):
            dist.all_reduce(loss := tokens.float())
        return loss.isnan().item()

    run = faultinject.run(train, ranks=1, faults=[Nan(at="dataloader")])

    assert run.results == [True]
    assert "struck by nan in all_reduce" in run.story()


@pytest.mark.parametrize("dataset", [Numbers, Stream])
def test_skip_leaves_a_batch_out(faultinject, dataset):
    run = faultinject.run(reader(1, dataset), ranks=1, faults=[Skip(at="dataloader", nth=2)])

    assert run.results[0] == ["0.0", "2.0", "3.0", "4.0", "5.0"]


def test_kill_strikes_the_worker_that_fetches(faultinject):
    run = faultinject.run(reader(1), ranks=1, faults=[Kill(at="dataloader")])

    assert "DataLoader worker (pid" in run.results[0][-1]


def test_loaders_own_timeout_notices_a_late_worker(faultinject):
    fault = Delay(at="dataloader", nth=3, duration="3m")
    run = faultinject.run(reader(1, timeout=120), ranks=1, faults=[fault], fast_forward=True)

    assert run.results[0] == ["0.0", "1.0", "DataLoader timed out after 120 seconds"]


def test_workers_of_each_epoch_count_a_function_together(faultinject):
    def read():
        dist.init_process_group("gloo")
        got = list(DataLoader(Numbers(), num_workers=1))
        with pytest.raises(RuntimeError, match="injected by hangsim"):
            got.extend(DataLoader(Numbers(), num_workers=1))
        return len(got)

    fault = Error(at=f"{__name__}:Numbers.__getitem__", nth=9)

    assert faultinject.run(read, ranks=1, faults=[fault]).results == [8]
