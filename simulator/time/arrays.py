"""The simulator keeps each fact as an array over ranks, and moves ranks as arrays of numbers."""

from collections.abc import Callable, Iterator
from functools import cache, reduce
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


def constant(values: Array) -> Array:
    """Marks a table that never changes, so that no snapshot of the job need copy it."""
    values.flags.writeable = False
    return values


def mask_of(ranks: RankSet, world_size: int) -> Mask:
    steps = np.zeros(world_size + 1, np.int8)
    edges = np.array(ranks.runs, np.int64).reshape(-1, 2)
    steps[edges[:, 0]] = 1
    steps[edges[:, 1]] = -1
    return np.cumsum(steps[:-1], dtype=np.int8).astype(np.bool_)


def set_of(ranks: Mask | Ints) -> RankSet:
    """From a mask over the world, or from rank numbers in any order."""
    mask = ranks if ranks.dtype == np.bool_ else np.bincount(ranks) > 0
    return RankSet.from_edges(np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist())


def unique(values: NDArray[Any]) -> NDArray[Any]:
    """np.unique, whose hashing is ten times slower than a sort on rank numbers."""
    ordered = np.sort(values, axis=None)
    return ordered[np.flatnonzero(np.diff(ordered, prepend=ordered[:1] - 1))]


def joined(*cohorts: Ints) -> Ints:
    """Sets of ranks that do not overlap, as one, in order."""
    return cohorts[0] if len(cohorts) == 1 else np.sort(np.concatenate(cohorts))


def all_in_row(mask: Mask) -> Mask:
    """`mask.all(axis=1)`, which numpy does slowly for many short rows."""
    if mask.shape[1] > 16 or len(mask) < 64:
        return np.asarray(mask.all(axis=1))
    return np.asarray(reduce(np.logical_and, mask.T))


def any_in_row(mask: Mask) -> Mask:
    return ~all_in_row(~mask)


def everyone(there: Mask) -> Mask:
    """In each row: all if all are there, else none."""
    return there & all_in_row(there)[:, None]


def distinct(values: NDArray[Any]) -> list[int]:
    if not values.size:
        return []
    first = values.flat[0]
    return [int(first)] if (values == first).all() else unique(values).tolist()


def split(items: Ints, keys: NDArray[Any]) -> Iterator[tuple[int, Ints]]:
    """The items of each distinct key, keys rising and items in their order."""
    found = distinct(keys)
    if len(found) == 1:
        yield found[0], items
    elif found:
        order = np.argsort(keys, kind="stable")
        bounds = np.flatnonzero(np.diff(keys[order])) + 1
        yield from zip(found, np.split(items[order], bounds), strict=True)


def by_rank(ranks: Ints, values: NDArray[Any]) -> Callable[[int], Any]:
    """Looks up one rank's value. Most are never asked for, so the index is built on first use."""

    @cache
    def order() -> Ints:
        return np.argsort(ranks, kind="stable")

    return lambda rank: values[order()[np.searchsorted(ranks, rank, sorter=order())]].item()
