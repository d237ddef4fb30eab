"""The simulator keeps each fact as an array over ranks, and moves ranks as arrays of numbers."""

from collections.abc import Callable, Iterator
from functools import cache, cached_property, reduce
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hangsim.scenarios import RankSet

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]
Array = TypeVar("Array", Ints, Mask)
Action = Callable[[Ints], Ints]
"""Something that ranks do. It returns those that go straight on; it has seen to the rest."""

NOBODY: Ints = np.empty(0, np.int64)
_FEW_KEYS = 3
_SEARCHES_WORTH_A_SORT = 32


def constant(values: Array) -> Array:
    """Marks a table that never changes, so that no snapshot of the job need copy it."""
    values.flags.writeable = False
    return values


def uniform(size: int, value: int) -> Ints:
    """A read-only array that takes no memory, because all its items share one cell."""
    return np.ndarray(size, np.int64, np.int64(value).tobytes(), strides=(0,))


def is_uniform(values: NDArray[Any]) -> bool:
    """Whether `uniform` made it."""
    return values.strides == (0,)


def writable(values: Ints) -> Ints:
    """Most facts never change in a job, so they start `uniform`. Call it before writing to one."""
    return values if values.flags.writeable else values.copy()


def mask_of(ranks: RankSet, world_size: int) -> Mask:
    if len(ranks) == world_size:
        return np.ones(world_size, np.bool_)
    steps = np.zeros(world_size + 1, np.int8)
    edges = np.array(ranks.runs, np.int64).reshape(-1, 2)
    steps[edges[:, 0]] = 1
    steps[edges[:, 1]] = -1
    return np.cumsum(steps[:-1], dtype=np.int8).astype(np.bool_)


def set_of(ranks: Mask | Ints) -> RankSet:
    """From a mask over the world, or from rank numbers in any order."""
    if ranks.dtype == np.bool_:
        edges = np.flatnonzero(np.diff(ranks, prepend=False, append=False))
    else:
        ordered = ranks if rises(ranks) else unique(ranks)
        is_gap = np.ones(ordered.size + 1, np.bool_)
        np.not_equal(ordered[1:], ordered[:-1] + 1, out=is_gap[1:-1])
        edges = np.column_stack((ordered[is_gap[:-1]], ordered[is_gap[1:]] + 1)).ravel()
    return RankSet.from_edges(edges.tolist())


def unique(values: NDArray[Any]) -> NDArray[Any]:
    """np.unique, whose hashing is far slower than merging ranks that come in ordered runs."""
    ordered = np.sort(values, axis=None, kind="stable")
    is_first = np.ones(ordered.size, np.bool_)
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    return ordered[is_first]


def joined(*cohorts: Ints) -> Ints:
    """Sets of ranks that do not overlap, as one, in order."""
    return cohorts[0] if len(cohorts) == 1 else np.sort(np.concatenate(cohorts), kind="stable")


def without(cohort: Ints, some: Ints) -> Ints:
    """A cohort, but for some of its ranks."""
    return np.delete(cohort, cohort.searchsorted(some))


def all_in_row(mask: Mask) -> Mask:
    """`mask.all(axis=1)`, which numpy does slowly for many short rows."""
    width = mask.shape[1]
    if width > 16 or len(mask) < 64:
        return np.asarray(mask.all(axis=1))
    if width in (2, 4, 8):
        # A row is read as one integer, each of whose bytes must be 1.
        rows = np.ascontiguousarray(mask).view(f"u{width}").ravel()
        return np.asarray(rows == rows.dtype.type(256**width // 255))
    return np.asarray(reduce(np.logical_and, mask.T))


def any_in_row(mask: Mask) -> Mask:
    return ~all_in_row(~mask)


def everyone(there: Mask) -> Mask:
    """In each row: all if all are there, else none."""
    return across(all_in_row(there), there.shape[1])


def across(rows: Mask, width: int) -> Mask:
    """Each row's value, in all of its columns."""
    if width in (2, 4, 8) and len(rows) >= 64:
        words: NDArray[Any] = np.multiply(rows, 256**width // 255, dtype=f"u{width}")
        return words.view(np.bool_).reshape(-1, width)
    return rows.repeat(width).reshape(-1, width)


def least(values: NDArray[Any]) -> int:
    """`values.min()`, which takes microseconds to set itself up. Every event needs several."""
    return int(values.item(values.argmin()))


def greatest(values: NDArray[Any]) -> int:
    return int(values.item(values.argmax()))


def rises(values: NDArray[Any]) -> bool:
    """Whether they are in order, and none comes twice."""
    return not np.count_nonzero(values[1:] <= values[:-1])


def distinct(values: NDArray[Any]) -> list[int]:
    if not values.size:
        return []
    first = values.item(0)
    return unique(values).tolist() if np.count_nonzero(values != first) else [int(first)]


def split(items: Ints, keys: NDArray[Any]) -> Iterator[tuple[int, Ints]]:
    """The items of each distinct key, keys rising and items in their order."""
    # There are mostly few, and then picking each out is far quicker than a sort.
    for _ in range(_FEW_KEYS):
        if not keys.size:
            return
        lowest = least(keys)
        is_other = keys != lowest
        if not np.count_nonzero(is_other):
            yield lowest, items
            return
        alike, items, keys = items[~is_other], items[is_other], keys[is_other]
        yield lowest, alike
    order = np.argsort(keys, kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=keys.min() - 1))
    yield from zip(map(int, keys[order[firsts]]), np.split(items[order], firsts[1:]), strict=True)


class Finder:
    """Finds ranks in a long table. Asked often for a few, it sorts the table to look them up."""

    def __init__(self, table: Ints, world_size: int) -> None:
        self._table = table
        self._world_size = world_size
        self._searches = 0

    def places_of(self, ranks: Ints) -> Ints:
        """In no order."""
        if not ranks.size:
            return NOBODY
        is_sparse = are_few(ranks.size, self._table.size)
        self._searches += is_sparse
        if is_sparse and self._searches > _SEARCHES_WORTH_A_SORT:
            order, starts = self._index
            first, counts = starts[ranks], starts[ranks + 1] - starts[ranks]
            offsets = (first + counts - counts.cumsum()).repeat(counts)
            places: Ints = order.take(offsets + np.arange(offsets.size))
            return places
        is_sought = np.zeros(self._world_size, np.bool_)
        is_sought[ranks] = True
        return is_sought.take(self._table).nonzero()[0]

    @cached_property
    def _index(self) -> tuple[Ints, Ints]:
        """The places by rank, and where among them each rank's begin."""
        counts = np.bincount(self._table + 1, minlength=self._world_size + 1)
        return np.argsort(self._table, kind="stable"), counts.cumsum()


def are_few(count: int, among: int) -> bool:
    """Whether keeping track of so many costs less than a pass over them all."""
    return (count + 128) * 32 < among


def by_rank(ranks: Ints, values: NDArray[Any]) -> Callable[[int], Any]:
    """Looks up one rank's value. Most are never asked for, so the index is built on first use."""

    @cache
    def order() -> Ints:
        return np.argsort(ranks, kind="stable")

    return lambda rank: values[order()[np.searchsorted(ranks, rank, sorter=order())]].item()
