"""How long one work step takes on each rank, each time."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from hangsim.scenarios import Scenario, walk
from hangsim.scenarios.draws import draw
from hangsim.scenarios.steps import Checkpoint, Spread, Work

from ..time.arrays import Ints, split
from ..time.clock import END_OF_TIME, ticks
from .interpreter import Program
from .watcher import Watcher


class Durations:
    """The time that the script spends on its own: fixed, or random from the scenario's seed."""

    def __init__(self, scenario: Scenario, program: Program, watcher: Watcher) -> None:
        self.draws = 0
        """How often a random duration was needed. No iteration that needs one is like another."""
        self._scenario = scenario
        self._program = program
        self._watcher = watcher
        self._numbers = {id(step): n for n, (_, step) in enumerate(walk(scenario.program))}

    def of(self, step: Work | Checkpoint, loops: tuple[int, ...]) -> Callable[[Ints], int | Ints]:
        """Looks up the step's length for some ranks, in the iteration that each of them is in."""
        takes = step.takes
        if not isinstance(takes, Spread):
            return lambda ranks: ticks(takes)
        if self._watcher.straggler:
            first = self._scenario.ranks_of(step).first
            return lambda ranks: np.where(ranks == first, ticks(takes.p99), ticks(takes.median))
        if self._watcher.medians:
            return lambda ranks: ticks(takes.median)
        # Ranks come to one occurrence at many different times.
        remembered = lru_cache(maxsize=4)(partial(self._draw, step))

        def look_up(ranks: Ints) -> Ints:
            self.draws += 1
            occurrence = np.zeros_like(ranks)
            for iterations, times in zip(self._program.iterations, loops, strict=False):
                occurrence = (occurrence * times + iterations[ranks]) % 2**62
            durations = np.empty_like(ranks)
            for number, alike in split(np.arange(ranks.size), occurrence):
                durations[alike] = remembered(number)[ranks[alike]]
            return durations

        return look_up

    def for_all(
        self, step: Work | Checkpoint, loops: tuple[int, ...], iterations: tuple[int, ...]
    ) -> int | Ints:
        """For every rank, in one iteration."""
        if not isinstance(step.takes, Spread):
            return ticks(step.takes)
        self.draws += 1
        occurrence = 0
        for iteration, times in zip(iterations, loops, strict=True):
            occurrence = (occurrence * times + iteration) % 2**62
        return self._draw(step, occurrence)

    def _draw(self, step: Work | Checkpoint, occurrence: int) -> Ints:
        scenario, number = self._scenario, self._numbers[id(step)]
        assert isinstance(step.takes, Spread)
        lengths_s = draw(step.takes, scenario.seed, number, occurrence, scenario.world_size)
        return np.minimum(np.rint(lengths_s * 1e9), END_OF_TIME).astype(np.int64)
