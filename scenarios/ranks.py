"""Sets of ranks, kept as runs so that a million ranks cost no more than four."""

from __future__ import annotations

import re
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, cycle
from operator import mul, sub
from typing import TYPE_CHECKING, Any

from .errors import quoted

if TYPE_CHECKING:
    from pydantic_core import CoreSchema

MAX_RANKS = 2**20

_WIDEST_MOTIF = 64
_ITEM = re.compile(r"(\d{1,9})(?:\.0|\s*-\s*(\d{1,9})(?:\s*:\s*(\d{1,9}))?)?")


class RankSet:
    """An immutable set of ranks that iterates in order and prints as `0-3,8` or `0-1016:8`."""

    __slots__ = ("_edges",)

    def __init__(self, ranks: Iterable[int] = ()) -> None:
        if isinstance(ranks, range) and ranks.step == 1:
            self._edges: tuple[int, ...] = (ranks.start, ranks.stop) if ranks else ()
            return
        edges: list[int] = []
        for rank in sorted(set(ranks)):
            if edges and edges[-1] == rank:
                edges[-1] = rank + 1
            else:
                edges += (rank, rank + 1)
        self._edges = tuple(edges)

    @classmethod
    def from_edges(cls, edges: Iterable[int]) -> RankSet:
        """From the rising sequence start, stop, start, stop... of runs that do not touch."""
        ranks = cls()
        ranks._edges = tuple(edges)
        return ranks

    @classmethod
    def parse(cls, value: object) -> RankSet:
        """From `2`, `[0, 3]`, `"0-3,8"` or `"0-1016:8"`."""
        if isinstance(value, RankSet):
            return value
        if value == "":
            return cls()
        listed = value if isinstance(value, list | tuple | set | frozenset | range) else [value]
        runs = []
        for item in chain.from_iterable(str(entry).split(",") for entry in listed):
            match = _ITEM.fullmatch(item.strip())
            if not match or int(match[2] or match[1]) < int(match[1]) or not int(match[3] or 1):
                raise ValueError(
                    f'{quoted(value)} is not a set of ranks. Try 2, [0, 3], "0-3,8" or "0-1016:8".'
                )
            first, last = int(match[1]), int(match[2] or match[1])
            if last >= MAX_RANKS:
                raise ValueError(f"rank {last} is beyond the limit of {MAX_RANKS:,} ranks.")
            runs.append(cls(range(first, last + 1, int(match[3] or 1))))
        return cls.union(runs)

    @classmethod
    def union(cls, sets: Iterable[RankSet]) -> RankSet:
        filled = [ranks._edges for ranks in sets if ranks]
        if len(filled) < 2:
            return cls.from_edges(*filled or [()])
        starts, stops = (sorted(chain.from_iterable(e[n::2] for e in filled)) for n in (0, 1))
        gaps = (gap for gap in zip(stops, starts[1:], strict=False) if gap[0] < gap[1])
        return cls.from_edges((starts[0], *chain.from_iterable(gaps), stops[-1]))

    @property
    def runs(self) -> list[tuple[int, int]]:
        """Each run of neighbouring ranks, as start and stop."""
        return list(zip(self._edges[::2], self._edges[1::2], strict=True))

    @property
    def bits(self) -> int:
        """A bit for each rank: intersections then cost microseconds at any cluster size."""
        lengths = map(sub, self._edges, (0, *self._edges))
        return int("0" + "".join(map(mul, cycle("01"), lengths))[::-1], 2)

    @property
    def first(self) -> int:
        return self._edges[0]

    @property
    def last(self) -> int:
        return self._edges[-1] - 1

    @property
    def label(self) -> str:
        """For a sentence: `rank 0`, `ranks 1-15`, or `1,016 ranks (1-7,9-15,...)`."""
        text = str(self)
        if len(text) > 24:
            return f"{len(self):,} ranks ({text[:21].rpartition(',')[0]},...)"
        return f"rank {text}" if len(self) == 1 else f"ranks {text}"

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(range(start, stop) for start, stop in self.runs)

    def __len__(self) -> int:
        return sum(self._edges[1::2]) - sum(self._edges[::2])

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __contains__(self, rank: int) -> bool:
        return bisect_right(self._edges, rank) % 2 == 1

    def __or__(self, other: RankSet) -> RankSet:
        return RankSet.union((self, other))

    def __and__(self, other: RankSet) -> RankSet:
        few, many = sorted((self._edges, other._edges), key=len)
        edges: list[int] = []
        for start, stop in zip(few[::2], few[1::2], strict=True):
            # After an odd number of edges, a run is open.
            first, end = bisect_right(many, start), bisect_left(many, stop)
            edges += (start,) * (first % 2) + many[first:end] + (stop,) * (end % 2)
        return RankSet.from_edges(edges)

    def __sub__(self, other: RankSet) -> RankSet:
        return self & RankSet.from_edges((-1, *other._edges, sys.maxsize))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RankSet) and self._edges == other._edges

    def __hash__(self) -> int:
        return hash(self._edges)

    def __repr__(self) -> str:
        return f"RankSet.parse({str(self)!r})"

    def __str__(self) -> str:
        runs = self.runs
        items: list[str] = []
        index = next_wide_look = 0
        while index < len(runs):
            # Looking for a long motif at every run would make irregular sets slow to print.
            widest = 4 if index < next_wide_look else _WIDEST_MOTIF
            if widest == _WIDEST_MOTIF:
                next_wide_look = index + _WIDEST_MOTIF
            width, repeats = _repetition(runs, index, widest)
            motif = runs[index : index + width]
            if repeats:
                period = runs[index + width][0] - motif[0][0]
                reach = period * (repeats - 1)
                starts = (rank for start, stop in motif for rank in range(start, stop))
                items += (f"{rank}-{rank + reach}:{period}" for rank in starts)
            else:
                start, stop = motif[0]
                items.append(str(start) if stop == start + 1 else f"{start}-{stop - 1}")
            index += width * max(repeats, 1)
        return ",".join(items)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(
            cls.parse, serialization=core_schema.plain_serializer_function_ser_schema(str)
        )

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        item = {"type": ["integer", "string"]}
        return {"anyOf": [item, {"type": "array", "items": item}], "examples": [2, "0-3,8"]}


def _repetition(runs: list[tuple[int, int]], index: int, widest: int) -> tuple[int, int]:
    """How many runs from `index` repeat at even spacing, and how often; (1, 0) if strides lose."""
    best = (1, 0)
    for width in range(1, widest + 1):
        if index + 3 * width > len(runs):
            break
        period = runs[index + width][0] - runs[index][0]
        end = index + width
        while end < len(runs) and runs[end] == (
            runs[end - width][0] + period,
            runs[end - width][1] + period,
        ):
            end += 1
        repeats = (end - index) // width
        strides = sum(stop - start for start, stop in runs[index : index + width])
        if repeats * width > max(3 * strides, 2 * best[0] * best[1]):
            best = (width, repeats)
            if 2 * (end - index) > len(runs) - index:
                break
    return best
