"""Reads and writes many cells of an array at once.

The ranks that move together are mostly equal blocks at equal distances: a stage of a pipeline, or
one side of every pair. Copying those block by block is several times quicker than numpy's indexing,
which goes cell by cell. Nobody changes an array of places, so its pattern is looked for only once.
"""

import weakref
from bisect import bisect
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from .arrays import Ints, Mask

Cell = TypeVar("Cell", bound=np.generic)

MANY = 4096
"""Fewer places are not worth looking for a pattern in."""


class _Blocks(NamedTuple):
    """So many blocks of `length` neighbouring cells, each `stride` after the last."""

    first: int
    number: int
    length: int
    stride: int

    def of(self, values: NDArray[Any]) -> NDArray[Any]:
        """A view in which each block is one item."""
        size = values.itemsize
        is_word = self.length * size in (1, 2, 4, 8)
        kind = f"{'u' if is_word else 'V'}{self.length * size}"
        return np.ndarray(self.number, kind, values, self.first * size, (self.stride * size,))


_known: dict[int, tuple[weakref.ref[Ints], _Blocks | None]] = {}


def read(values: NDArray[Cell], places: Ints) -> NDArray[Cell]:
    """`values[places]`."""
    if places.size < MANY or not (values.flags.c_contiguous and (blocks := _pattern(places))):
        return values[places]
    return blocks.of(values).copy().view(values.dtype)


def write(values: NDArray[Any], places: Ints, new: int | NDArray[Any]) -> None:
    """`values[places] = new`."""
    if places.size < MANY or not (values.flags.c_contiguous and (blocks := _pattern(places))):
        values[places] = new
        return
    cells = blocks.of(values)
    each = new if np.ndim(new) else np.full(blocks.length, new)
    cells[...] = np.ascontiguousarray(each, values.dtype).view(cells.dtype)


def keep(places: Ints, wanted: Mask) -> Ints:
    """`places[wanted]`, but the same array if all are wanted."""
    return places if np.count_nonzero(wanted) == places.size else places[wanted]


def _pattern(places: Ints) -> _Blocks | None:
    key = id(places)
    if key not in _known:
        _known[key] = weakref.ref(places, lambda _: _known.pop(key)), _find(places)
    return _known[key][1]


def _find(places: Ints) -> _Blocks | None:
    first, last, size = places.item(0), places.item(-1), places.size
    # In places that rise, the first block ends where they get ahead of their index.
    length = bisect(range(size), first, key=lambda index: places.item(index) - index)
    length = length if 0 < length < size else 1
    blocks = _Blocks(first, size // length, length, places.item(length) - first)
    is_regular = (
        first >= 0
        and size % length == 0
        and blocks.stride >= length
        and last == first + (blocks.number - 1) * blocks.stride + length - 1
        and (np.diff(places[:length]) == 1).all()
        and (places[length:] - places[:-length] == blocks.stride).all()
    )
    return blocks if is_regular else None
