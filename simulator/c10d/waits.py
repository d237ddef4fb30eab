"""What all the places in which ranks wait for each other have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hangsim.scenarios import Step, Timeout

from ..processes.ranks import Ranks
from ..processes.reach import Reach
from ..time.arrays import Ints, Mask, across, any_in_row, constant
from ..time.clock import Clock, Timer
from ..time.hooks import Hook
from ..time.state import Part


class Allowance(NamedTuple):
    """The timeout that a deadline stands for, and the step that waits under it."""

    timeout: Timeout
    where: str
    step: Step | None
    ticks: int
    """From the start of the wait to the deadline."""


Expire = Callable[[Ints], None]
Describe = Callable[[int], Allowance | None]
MakeDeadlines = Callable[[Clock, int, Ints | None, Expire, Describe], Timer]
"""Makes the timer behind a timeout. A study puts a stopwatch in its place."""


@dataclass(frozen=True)
class Edges:
    """Part of the wait-for graph: in each row, the waiters wait for the awaited."""

    waiters: Ints
    waiter_rows: Ints
    since: Ints
    awaited: Ints
    awaited_rows: Ints
    rows: int
    where: str | None = None
    """The step, where it need not be the one that the main thread is in."""
    what: str | None = None
    group: str | None = None
    timeout: Timeout | None = None
    unguarded: str | None = None

    @staticmethod
    def between(members: Ints, waiting: Mask, awaited: Mask, since: Ints) -> Edges:
        rows, width = members.shape
        own, other = map(np.flatnonzero, (waiting, awaited & across(any_in_row(waiting), width)))
        return Edges(
            members.take(own),
            own // width,
            since.take(own),
            members.take(other),
            other // width,
            rows,
        )


class Waits:
    """Every place in which a job's ranks can wait, and the means to time a wait out."""

    def __init__(self, ranks: Ranks, reach: Reach, make_deadlines: MakeDeadlines) -> None:
        self.ranks = ranks
        self.reach = reach
        self.make_deadlines = make_deadlines
        self.places: list[Place] = []
        self.on_join: Hook[[Place, Ints]] = Hook()
        """These seats have come to a gate, or are about to queue a call."""
        self.on_release: Hook[[Place, Ints]] = Hook()
        """Their wait, or their oldest call, is about to end."""


class Place(Part):
    """Where the members of some groups wait for each other: a gate or a channel.

    `members` has a row for each group and a column for each member. A *seat* is an index into it,
    flattened.
    """

    def __init__(self, waits: Waits, members: Ints) -> None:
        super().__init__(waits.ranks.clock)
        self.members = constant(members)
        self.rank_of = constant(members.ravel())
        self._ranks = waits.ranks
        self._reach = waits.reach
        self._waits = waits
        waits.places.append(self)

    def _deadlines(self, on_expiry: Expire, describe: Describe) -> Timer:
        """One for each seat."""
        size = self.members.size
        return self._waits.make_deadlines(self.clock, size, self.rank_of, on_expiry, describe)
