"""Follows each rank's time as a formula, for as long as the ranks' meetings nest like a tree.

A rank's time is a fixed part, its own random durations, and those that it shares with each group
around it. A meeting replaces what differs among its members by the latest of them. That leaves
all the parts independent, unless one was also shared with a rank outside.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from hangsim.scenarios.steps import Spread

from ...time.arrays import Floats, Ints, Mask, all_in_row, distinct
from .arrivals import Arrival, Crowd, Term, Terms

_MOST_KINDS = 24


class TangledError(Exception):
    """The ranks' times are no longer independent parts, or are of too many kinds."""


@dataclass
class Tier:
    """The random time that the groups of one size share."""

    leader: Ints
    """For each rank, the lowest of its group."""
    total: Ints
    """For each rank, the number of a sum. Number 0 is the empty one."""


@dataclass(frozen=True)
class Gathering:
    """Some groups of a meeting, whose members come in the same way."""

    rows: Mask
    crowd: Crowd
    first: Arrival | None
    """Their first member's arrival, if it is one of the crowd's."""


class Lineage:
    """Every rank's time since all were last together."""

    def __init__(self, fixed_s: Floats) -> None:
        self.fixed_s = fixed_s.copy()
        self._size = len(fixed_s)
        self._tiers: dict[int, Tier] = {}
        self._sums: list[Terms] = [()]
        self._numbers: dict[Terms, int] = {(): 0}

    def copy(self) -> Lineage:
        twin = Lineage(self.fixed_s)
        twin._sums, twin._numbers = self._sums, self._numbers
        twin._tiers = {n: Tier(t.leader.copy(), t.total.copy()) for n, t in self._tiers.items()}
        return twin

    @property
    def shared_by_all(self) -> Terms:
        tier = self._tiers.get(self._size)
        return self._sums[tier.total[0]] if tier else ()

    def work(self, ranks: Ints, takes: float | Spread) -> None:
        if isinstance(takes, Spread):
            self._add(ranks[:, None], Term(takes.median, takes.sigma))
        else:
            self.fixed_s[ranks] += takes

    def differs_within(self, members: Ints) -> bool:
        """Whether the members of some row differ by a random time."""
        return bool(self._unshared(members))

    def is_as_one_meeting(self, members: Ints) -> bool:
        """Whether each row has a member of every group that has a time of its own.

        Then all rows wait for the same rank, as data-parallel groups do after tensor-parallel ones.
        """
        unshared = self._unshared(members)
        if members.size < self._size or len(unshared) != 1:
            return False
        ((width, differing),) = unshared.items()
        leader = self._tiers[width].leader
        others = (tier for n, tier in self._tiers.items() if n not in (width, self._size))
        kinds = 1 + np.count_nonzero(np.diff(np.sort(leader[members], axis=1)), axis=1)
        return bool(
            differing.all()
            and (kinds == self._size // width).all()
            and not any(tier.total.any() for tier in others)
            and np.allclose(self.fixed_s, self.fixed_s[leader], rtol=0, atol=1e-6)
        )

    def gather(self, members: Ints) -> list[Gathering]:
        """How the members of each row come, apart from what they all share."""
        fixed_s = self.fixed_s[members]
        early_s = np.round(fixed_s - fixed_s.max(axis=1, keepdims=True), 6)
        values, kind = np.unique(early_s, return_inverse=True)
        if len(values) > _MOST_KINDS:
            raise TangledError
        arrivals = [Arrival(value) for value in values.tolist()]
        kind, ranks = kind.ravel(), members.ravel()
        first = kind.reshape(members.shape)[:, 0]
        for width, differing in sorted(self._unshared(members).items()):
            tier, seats = self._tiers[width], np.flatnonzero(differing)
            seats = seats[np.argsort(tier.leader[ranks[seats]], kind="stable")]
            groups = _whole_groups(seats, tier.leader[ranks[seats]], width, members.shape[1])
            table = np.column_stack([tier.total[ranks[groups[:, 0]]], np.sort(kind[groups])])
            kind[groups] = -1
            for line, which in _alike(table):
                arrival = _after(self._sums[line[0]], _crowd(arrivals, line[1:]))
                kind[groups[which, 0]] = len(arrivals)
                arrivals.append(arrival)
        table = np.column_stack([first, np.sort(kind.reshape(members.shape))])
        return [
            Gathering(
                which,
                _crowd(arrivals, line[1:]),
                arrivals[line[0]] if line[0] >= 0 and not arrivals[line[0]].crowd else None,
            )
            for line, which in _alike(table)
        ]

    def unite(self, members: Ints, gatherings: Iterable[Gathering]) -> None:
        """All members of each row take the time of its latest."""
        for width, differing in self._unshared(members).items():
            self._tiers[width].total[members[differing]] = 0
        self.fixed_s[members] = self.fixed_s[members].max(axis=1, keepdims=True)
        for gathering in gatherings:
            if any(arrival.terms or arrival.crowd for arrival, _ in gathering.crowd):
                self._add(members[gathering.rows], Term(crowd=gathering.crowd))

    def repeat(self, earlier: Lineage, times: int) -> None:
        """Adds what has been gained since `earlier`, so many times more."""
        self.fixed_s += times * (self.fixed_s - earlier.fixed_s)
        for width, tier in self._tiers.items():
            before = earlier._tiers[width].total if width in earlier._tiers else 0 * tier.total
            count = len(self._sums)

            def extended(pair: int, count: int = count) -> Terms:
                now, then = (Counter(dict(self._sums[n])) for n in divmod(pair, count))
                if then - now:
                    raise TangledError
                return tuple(sorted((t, n + times * (n - then[t])) for t, n in now.items()))

            tier.total = self._mapped(tier.total * count + before, extended)

    def _unshared(self, members: Ints) -> dict[int, Mask]:
        """For each tier, the members with a random time there that not all of their row share."""
        found = {}
        for width, tier in self._tiers.items():
            has_one = tier.total[members] != 0
            if has_one.any():
                leaders = tier.leader[members]
                differing = has_one & ~all_in_row(has_one & (leaders == leaders[:, :1]))[:, None]
                if differing.any():
                    found[width] = differing
        return found

    def _add(self, members: Ints, term: Term) -> None:
        width = members.shape[1]
        if width not in self._tiers:
            self._tiers[width] = Tier(np.arange(self._size), np.zeros(self._size, np.int64))
        tier = self._tiers[width]
        tier.leader[members] = members.min(axis=1, keepdims=True)

        def with_it(number: int) -> Terms:
            return tuple(sorted((Counter(dict(self._sums[number])) + Counter([term])).items()))

        tier.total[members] = self._mapped(tier.total[members], with_it)

    def _mapped(self, keys: Ints, to_sum: Callable[[int], Terms]) -> Ints:
        numbers = np.empty_like(keys)
        for key in distinct(keys):
            terms = to_sum(key)
            if terms not in self._numbers:
                self._numbers[terms] = len(self._sums)
                self._sums.append(terms)
            numbers[keys == key] = self._numbers[terms]
        return numbers


def _whole_groups(seats: Ints, leaders: Ints, width: int, row_width: int) -> Ints:
    """Seats in order of their leaders, with a line for each group. Each must lie in one row."""
    if len(seats) % width:
        raise TangledError
    groups, leaders = seats.reshape(-1, width), leaders.reshape(-1, width)
    rows = groups // row_width
    if (leaders != leaders[:, :1]).any() or (rows != rows[:, :1]).any():
        raise TangledError
    return groups


def _alike(table: Ints) -> list[tuple[Ints, Mask]]:
    """Each distinct line of a table, and where it is."""
    found: list[tuple[Ints, Mask]] = []
    left = np.ones(len(table), np.bool_)
    while left.any():
        if len(found) == _MOST_KINDS:
            raise TangledError
        line = table[left.argmax()]
        found.append((line, all_in_row(table == line)))
        left &= ~found[-1][1]
    return found


def _crowd(arrivals: list[Arrival], kinds: Ints) -> Crowd:
    crowd: Counter[Arrival] = Counter()
    for arrival, count in zip(arrivals, np.bincount(kinds[kinds >= 0]).tolist(), strict=False):
        crowd[arrival] += count
    return tuple(sorted((+crowd).items()))


def _after(shared: Terms, crowd: Crowd) -> Arrival:
    """Ranks that share a random time, and then have none of their own, come as one."""
    (own, _), *others = crowd
    if others or own.terms or own.crowd:
        return Arrival(0.0, shared, crowd)
    return Arrival(own.fixed_s, shared)
