"""Follows a DataLoader's batches: the rank orders each, and it or one of its workers fetches it.

The rank counts them, so that the nth is the same batch however the workers race. The faults that
are due at one travel with its index.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..effects import EFFECTS
from ..effects.process import skip
from ..rank import Rank
from ..system.patching import Original, wrap
from ..worker import Worker
from . import tensors


class _Doomed(NamedTuple):
    """The index of a batch whose fetch these faults are to strike."""

    batch: Any
    strikes: list[int]


def follow_orders(dataloader: Any) -> None:
    wrap(dataloader._BaseDataLoaderIter, "_next_index", _order)


def follow_fetches(fetch: Any) -> None:
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        wrap(fetcher, "fetch", _fetch)


def _order(original: Original, loader: Any) -> Any:
    index, rank = original(loader), Rank.current
    if rank is None:
        return index
    in_fetch = []
    for strike in rank.schedule.count("dataloader"):
        # Only the rank can pass over an index, and only the fetch over a stream's items.
        is_ranks = EFFECTS[strike.kind].act is skip and not _is_stream(loader._dataset)
        if EFFECTS[strike.kind].in_workers and not is_ranks:
            in_fetch.append(strike.index)
        else:
            rank.schedule.fire(strike)
    if not rank.takes_step():
        index = original(loader)
    rank.calls.tick("dataloader")
    return _Doomed(index, in_fetch) if in_fetch else index


def _fetch(original: Original, fetcher: Any, index: Any) -> Any:
    if not isinstance(index, _Doomed):
        return original(fetcher, index)
    agent = Rank.current or Worker.current
    if agent is None:
        return original(fetcher, index.batch)
    agent.schedule.take_over(index.strikes)
    if not agent.damage.takes_step():
        original(fetcher, index.batch)
    batch = original(fetcher, index.batch)
    tensors.offer(agent.schedule, batch, "dataloader")
    return batch


def _is_stream(dataset: Any) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(dataset, IterableDataset)
