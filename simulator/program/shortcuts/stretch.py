"""Crosses a loop of fixed durations that lies inside a loop with random ones.

The outer loop never repeats itself. But if all ranks begin the inner one together and end it
together, it takes the same time whenever it comes round, and adds the same to every count.
"""

from dataclasses import dataclass

import numpy as np

from hangsim.scenarios import Step, walk
from hangsim.scenarios.steps import Communication, Loop, Sync, Work, has_random_durations

from ...time.arrays import NOBODY, Ints
from ...time.clock import END_OF_TIME
from ...time.state import Aide, Counts
from ..faults import Faults
from ..interpreter import Label, Program
from .lockstep import Lockstep


def is_stretch(step: Step) -> bool:
    """Whether it is a loop that leaves nothing behind but time and counts."""
    if not isinstance(step, Loop) or has_random_durations([step]):
        return False
    inner = (each for _, each in walk(step.body))
    return all(isinstance(each, Work | Communication | Sync | Loop) for each in inner)


@dataclass(frozen=True)
class _Mark:
    """The job at one end of the loop; or, as a difference, what the loop adds."""

    time: int
    strikes: int
    counts: list[Ints]


class Stretch(Aide):
    """The instructions in front of such a loop and behind it."""

    def __init__(self, lockstep: Lockstep, program: Program, faults: Faults) -> None:
        super().__init__(program.clock)
        self.end = Label()
        self._lockstep = lockstep
        self._program = program
        self._faults = faults
        self._strikes_at_last_visit: int | None = None
        self._began: _Mark | None = None
        self._adds: _Mark | None = None

    def enter(self, ranks: Ints) -> Ints:
        strikes, self._began = self._faults.strikes, None
        if not self._is_clean(ranks):
            return ranks
        if self._adds and self._adds.strikes == strikes:
            return NOBODY if self._cross(self._adds) else ranks
        # A first visit builds communicators and connects links, and a fault may have skipped it.
        if self._strikes_at_last_visit == strikes:
            counts = [each.values.copy() for each in self._counts()]
            self._began = _Mark(self.clock.now, strikes, counts)
        self._strikes_at_last_visit = strikes
        return ranks

    def leave(self, ranks: Ints) -> Ints:
        began, self._began = self._began, None
        if began and began.strikes == self._faults.strikes and self._is_clean(ranks):
            pairs = zip(self._counts(), began.counts, strict=True)
            rises = [now.values - before for now, before in pairs]
            rises = [rise if rise.any() else NOBODY for rise in rises]
            self._adds = _Mark(self.clock.now - began.time, began.strikes, rises)
        return ranks

    def _cross(self, adds: _Mark) -> bool:
        clock, ranks = self.clock, self._program.ranks
        over = clock.now + adds.time
        rising = [pair for pair in zip(self._counts(), adds.counts, strict=True) if pair[1].size]
        if over >= min(clock.horizon, clock.next_due(), END_OF_TIME) or any(
            counts.periods_left and counts.periods_left(rise) < 1 for counts, rise in rising
        ):
            return False
        for counts, rise in rising:
            np.add(counts.values, rise, out=counts.values)
        self._lockstep.watcher.skipped(ranks.all, over)
        ranks.position[:] = self.end.position - 1
        ranks.wake.set(ranks.all, over)
        return True

    def _is_clean(self, ranks: Ints) -> bool:
        """Whether all ranks are here, with nothing broken and no call under way."""
        return (
            ranks.size == self._program.ranks.size
            and self._lockstep.is_quiet
            and not self._faults.is_pending
            and not any(channel.lead.any() for channel in self._lockstep.distributed.channels)
        )

    def _counts(self) -> list[Counts]:
        moving = (each for part in self.clock.parts for each in part.moving())
        return [each for each in moving if isinstance(each, Counts)]
