"""Runs the compiled program. Ranks at the same instruction move as one cohort."""

from itertools import takewhile

import numpy as np

from hangsim.scenarios import Scenario, walk
from hangsim.scenarios.steps import Loop

from ..processes.ranks import Ranks
from ..time.arrays import NOBODY, Ints, joined, split
from ..time.blocks import read
from ..time.state import Counts, Part


class Label:
    """An instruction's place, which a jump can name before it is known."""

    position = 0


class Program(Part):
    """The training script, as every rank runs it."""

    def __init__(self, scenario: Scenario, ranks: Ranks, *, in_cohorts: bool) -> None:
        super().__init__(ranks.clock)
        depth = max(len(path) // 2 for path, _ in walk(scenario.program)) - 1
        self.ranks = ranks
        self.iterations: Ints = np.zeros((depth, ranks.size), np.int64)
        """For each depth of loop, how many each rank has finished."""
        self._in_cohorts = in_cohorts
        self._outermost = tuple(step for step in scenario.program if isinstance(step, Loop))
        self._ready: dict[int, list[Ints]] = {}
        ranks.on_wake.add(self.advance)

    def moving(self) -> list[Counts]:
        return [Counts(self.iterations, self._periods_left)]

    def advance(self, ranks: Ints) -> None:
        """Runs ranks from their next instruction until each blocks."""
        if self._in_cohorts:
            self._run(ranks)
        else:
            for index in range(ranks.size):
                self._run(ranks[index : index + 1])

    def goto(self, ranks: Ints, position: int) -> Ints:
        if ranks.size:
            self._ready.setdefault(position, []).append(ranks)
        return NOBODY

    def share_done(self, rank: int) -> float:
        """Of all the iterations of the program's loops, for a rank that is in one."""
        around, share = self.ranks.instruction_of(rank).loops, 0.0
        for depth, loop in reversed(list(enumerate(around))):
            share = (int(self.iterations[depth, rank]) + share) / loop.times
        earlier = takewhile(lambda loop: loop is not around[0], self._outermost)
        done = sum(loop.times for loop in earlier) + share * around[0].times
        return done / sum(loop.times for loop in self._outermost)

    def _periods_left(self, rise: Ints) -> int:
        """A rank repeats itself only while it stays in one run of one loop."""
        if (rise < 0).any() or (np.count_nonzero(rise, axis=0) > 1).any():
            return 0
        times = np.zeros((len(self.iterations), len(self.ranks.instructions)), np.int64)
        for position, instruction in enumerate(self.ranks.instructions):
            times[: len(instruction.loops), position] = [each.times for each in instruction.loops]
        left = times[:, self.ranks.position] - 1 - self.iterations
        return int((left[rise > 0] // rise[rise > 0]).min()) if rise.any() else 0

    def _run(self, woken: Ints) -> None:
        ranks, instructions, ready = self.ranks, self.ranks.instructions, self._ready
        for position, cohort in split(woken, read(ranks.position, woken)):
            self.goto(cohort, position + 1)
        while ready:
            # The hindmost go first, so that they catch up with the rest and merge.
            position = min(ready)
            cohort = NOBODY
            while True:
                if joining := ready.pop(position, None):
                    joining += [cohort] if cohort.size else []
                    cohort = joined(*joining)
                if not cohort.size:
                    break
                ranks.passing = cohort, position
                going_on = instructions[position].action(cohort)
                if going_on is not cohort:
                    ranks.note_position()
                cohort, position = going_on, position + 1
