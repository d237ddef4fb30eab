"""Skips the iterations of a loop that can only repeat the last.

If the whole job is in the same state as some iterations ago, but later, it will go on repeating
that period until a count runs out or a deadline that stood still falls due. So all times and counts
can be moved on by that many periods at once.
"""

import numpy as np

from ...time.arrays import NOBODY, Ints
from ...time.clock import Phase, Timer
from ...time.snapshot import Snapshot
from ...time.state import Aide
from ..durations import Durations
from ..interpreter import Program
from ..watcher import Watcher
from .effort import Effort

_OVERTAKEN_AFTER = 3
_ONE = np.zeros(1, np.int64)


class Pacer(Aide):
    """Watches one loop, by looking at the job each time that one chosen rank ends an iteration."""

    def __init__(
        self, program: Program, durations: Durations, effort: Effort, watcher: Watcher
    ) -> None:
        super().__init__(program.clock)
        self._program = program
        self._durations = durations
        self._effort = effort
        self._watcher = watcher
        self._look = Timer(program.clock, 1, Phase.SKIP, self._compare)
        self._rank = self._rival = -1
        self._rival_iterations = 0
        self._draws = -1 if watcher.draws_picture else 0
        self._snapshot: Snapshot | None = None
        self._age = 0
        self._patience = 1

    def __call__(self, ranks: Ints) -> Ints:
        """The action at the end of the loop's body."""
        if not self._includes_pacer(ranks):
            return ranks
        self._look.set(_ONE, self._program.clock.now)
        self._program.ranks.resume(ranks)
        return NOBODY

    def _includes_pacer(self, ranks: Ints) -> bool:
        """A rank that keeps coming by while the chosen one does not takes its place."""
        if not _contains(ranks, self._rank):
            if self._rival < 0:
                self._rival = int(ranks[0])
            self._rival_iterations += _contains(ranks, self._rival)
            if self._rank >= 0 and self._rival_iterations < _OVERTAKEN_AFTER:
                return False
            self._rank = self._rival
        self._rival, self._rival_iterations = -1, 0
        return True

    def _compare(self, _: Ints) -> None:
        self._effort.check(self._rank)
        if self._watcher.progress:
            self._watcher.progress(self._program.share_done(self._rank))
        if self._draws != self._durations.draws:
            self._draws, self._snapshot = self._durations.draws, None
            return
        if self._snapshot is None:
            self._patience = 1
        elif self._skip(self._snapshot):
            self._snapshot = None
            return
        elif (age := self._age + 1) < self._patience:
            self._age = age
            return
        else:
            # Brent's method: one snapshot, kept twice as long each time, finds any period.
            self._patience *= 2
        self._age = 0
        self._snapshot = Snapshot(self._program.clock)

    def _skip(self, snapshot: Snapshot) -> bool:
        repetition, clock = snapshot.repetition(), self._program.clock
        if repetition is None:
            return False
        repetition.skip(clock)
        looping = np.flatnonzero(repetition.rise_of(self._program.iterations).any(axis=0))
        self._watcher.skipped(looping, clock.now + repetition.times * repetition.period)
        return True


def _contains(ranks: Ints, rank: int) -> bool:
    index = int(ranks.searchsorted(rank))
    return index < ranks.size and bool(ranks[index] == rank)
