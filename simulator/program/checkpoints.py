"""Which checkpoint a restarted job resumes after."""

from dataclasses import dataclass

import numpy as np

from hangsim.scenarios import Scenario, Step, walk
from hangsim.scenarios.steps import Checkpoint

from ..time.arrays import Ints, mask_of, split
from ..time.state import Counts, Part
from .interpreter import Program


@dataclass(frozen=True)
class Bookmark:
    """A place in the program's execution: a step, and the iteration of each loop around it."""

    step: Step
    iterations: tuple[int, ...]


class Checkpoints(Part):
    """What each rank has last saved."""

    def __init__(self, scenario: Scenario, program: Program) -> None:
        super().__init__(program.clock)
        self._scenario = scenario
        self._program = program
        self._position = np.zeros_like(program.ranks.position)
        self._iterations = np.zeros_like(program.iterations)

    def moving(self) -> list[Counts]:
        return [Counts(self._iterations)]

    def save(self, ranks: Ints) -> Ints:
        """These ranks have written a checkpoint."""
        self._position[ranks] = self._program.ranks.position[ranks]
        self._iterations[:, ranks] = self._program.iterations[:, ranks]
        return ranks

    def last(self) -> Bookmark | None:
        """The latest that none of the ranks that write checkpoints is short of."""
        scenario, instructions = self._scenario, self._program.ranks.instructions
        writers = np.zeros(scenario.world_size, np.bool_)
        for _, step in walk(scenario.program):
            if isinstance(step, Checkpoint):
                writers |= mask_of(scenario.ranks_of(step), scenario.world_size)
        positions = self._position[writers]
        if not positions.size or not positions.all():
            return None
        iterations = self._iterations[:, writers]
        marks = []
        for position, alike in split(np.arange(positions.size), positions):
            own = iterations[: len(instructions[position].loops), alike]
            earliest = own[:, np.lexsort(own[::-1])[0]].tolist() if len(own) else []
            marks.append((position, tuple(earliest)))
        position, first = min(marks, key=lambda mark: self._order(*mark))
        saved = instructions[position].step
        assert saved is not None
        return Bookmark(saved, first)

    def _order(self, position: int, iterations: tuple[int, ...]) -> list[int]:
        """Sorts places in the order of execution: by each loop's start and iteration, then step."""
        key = []
        for depth, iteration in enumerate(iterations):
            start = position
            while len(self._program.ranks.instructions[start - 1].loops) > depth:
                start -= 1
            key += [start, iteration]
        return [*key, position]
