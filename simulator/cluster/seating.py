"""Tables of who sits where in a family of groups, and of the pairs that its transfers join.

They never change, so a job's attempts and a review's trials all share them.
"""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from hangsim.scenarios import Layout, RankSet, Scenario
from hangsim.scenarios.steps import Transfer

from ..time.arrays import Ints, Mask, constant, mask_of, unique

_PLACE_BITS = 31


class _Side(NamedTuple):
    """All of a send or a recv that decides who is joined to whom."""

    op: str
    peer: int | str
    ranks: RankSet | None

    @classmethod
    def of(cls, step: Transfer) -> "_Side":
        return cls(step.op, step.peer, step.ranks)


class _Pairing(NamedTuple):
    """A row for each pair of ranks, and for each side every rank's seat among them."""

    table: Ints
    seats: dict[_Side, Ints]


class Seating:
    """`members` has a row of ranks for each group. A *seat* is an index into a flattened table."""

    def __init__(self, layout: Layout, world_size: int, sides: frozenset[_Side]) -> None:
        self.layout = layout
        self.members = constant(member_table(layout, world_size))
        seat_of = self.members.ravel()
        if layout.stride > 1 or seat_of.size < world_size:
            seat_of = np.full(world_size, -1)
            seat_of[self.members.ravel()] = np.arange(self.members.size)
        self.seat_of = constant(seat_of)
        self._size = world_size
        self._sides = sides

    @staticmethod
    def of(scenario: Scenario, group: str | None, transfers: Iterable[Transfer]) -> "Seating":
        sides = (_Side.of(step) for step in transfers if step.group == group)
        return _remembered(scenario.layout(group), scenario.world_size, frozenset(sides))

    @property
    def pairs(self) -> Ints:
        """Every sender and receiver that a transfer joins."""
        return self._pairs.table

    @property
    def couples(self) -> Ints:
        """The same, whichever of the two sends: the lower rank first."""
        return self._couples.table

    def pair_seats(self, step: Transfer, *, in_couples: bool = False) -> Ints:
        """Each rank's seat for a transfer, in `pairs` or `couples`; -1 where it has no peer."""
        if in_couples:
            return self._couples.seats[_Side.of(step)._replace(op="send")]
        return self._pairs.seats[_Side.of(step)]

    @cached_property
    def _pairs(self) -> _Pairing:
        return self._pairing(self._sides, in_couples=False)

    @cached_property
    def _couples(self) -> _Pairing:
        return self._pairing({side._replace(op="send") for side in self._sides}, in_couples=True)

    def _pairing(self, sides: Iterable[_Side], *, in_couples: bool) -> _Pairing:
        """Pairs are in the order of their *places* among the members, column after column.

        A pipeline's stage is a column and moves as one, so its seats then lie together in memory.
        """
        rank_at = self.members.T.ravel()
        found = {side: self._keys(side, rank_at, in_couples=in_couples) for side in sides}
        all_keys = unique(np.concatenate([keys for keys, _, _ in found.values()]))
        table = np.empty((all_keys.size, 2), np.int64)
        for column, places in enumerate((all_keys >> _PLACE_BITS, all_keys)):
            table[:, column] = rank_at[places & (2**_PLACE_BITS - 1)]
        seats = {}
        for side, (keys, ranks, is_second) in found.items():
            seat_of = np.full(self._size, -1)
            seat_of[ranks] = 2 * _places_among(all_keys, keys) + is_second
            seats[side] = constant(seat_of)
        return _Pairing(constant(table), seats)

    def _keys(self, side: _Side, rank_at: Ints, *, in_couples: bool) -> tuple[Ints, Ints, Mask]:
        """For those that take part: each one's pair as a number, its rank, and if it is second."""
        groups, own = len(self.members), np.arange(self.members.size)
        if side.peer == "next":
            own, peer = own[:-groups], own[groups:]
        elif side.peer == "previous":
            own, peer = own[groups:], own[:-groups]
        else:
            peer = own % groups + self.layout.index(int(side.peer)) * groups
        if side.ranks is not None:
            takes_part = mask_of(side.ranks, self._size)[rank_at[own]]
            own, peer = own[takes_part], peer[takes_part]
        first, second = (own, peer) if side.op == "send" else (peer, own)
        if in_couples:
            first, second = np.minimum(own, peer), np.maximum(own, peer)
        keys = first << _PLACE_BITS
        keys |= second
        # Those that go back come after all that go forward.
        np.bitwise_or(keys, 1 << 2 * _PLACE_BITS, out=keys, where=first > second)
        return keys, rank_at[own], second == own


def _places_among(all_keys: Ints, keys: Ints) -> Ints:
    """Those of one direction along a line mostly stand side by side, which saves searching."""
    first = int(all_keys.searchsorted(keys[0])) if keys.size else 0
    if np.array_equal(all_keys[first : first + keys.size], keys):
        return np.arange(first, first + keys.size)
    return all_keys.searchsorted(keys)


_remembered = lru_cache(maxsize=8)(Seating)


def member_table(layout: Layout, world_size: int) -> Ints:
    """A row of ranks for each group."""
    blocks = np.flatnonzero(mask_of(layout.ranks, world_size)).reshape(
        -1, layout.size, layout.stride
    )
    return np.ascontiguousarray(blocks.transpose(0, 2, 1)).reshape(-1, layout.size)
