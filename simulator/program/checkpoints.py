"""Which checkpoint a restarted job resumes after."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hangsim.scenarios import Scenario, Step, walk
from hangsim.scenarios.steps import Checkpoint

from ..time.arrays import Ints, mask_of, split
from ..time.clock import NEVER, Phase, Timer
from ..time.state import Counts, Part
from .interpreter import Program


@dataclass(frozen=True)
class Bookmark:
    """A place in the program's execution: a step, and the iteration of each loop around it."""

    step: Step
    iterations: tuple[int, ...]


class Checkpoints(Part):
    """What each rank has last saved, and what it is writing in the background."""

    def __init__(self, scenario: Scenario, program: Program) -> None:
        super().__init__(program.clock)
        self._scenario = scenario
        self._program = program
        steps = [step for _, step in walk(scenario.program) if isinstance(step, Checkpoint)]
        self.in_background = next((step for step in steps if step.is_async), None)
        """One of those that are written so, if any is."""
        self._places: dict[int, int] = {}
        size, depth = program.ranks.size * bool(steps), len(program.iterations)
        self._position: Ints = np.zeros(size, np.int64)
        self._iterations: Ints = np.zeros((depth, size), np.int64)
        size *= self.in_background is not None
        self._begun_position: Ints = np.zeros(size, np.int64)
        self._begun_iterations: Ints = np.zeros((depth, size), np.int64)
        owners = program.ranks.all[:size]
        self._writing = Timer(self.clock, size, Phase.TRANSFER, self._written, owners)

    def moving(self) -> list[Counts]:
        return [Counts(self._iterations), Counts(self._begun_iterations)]

    def place(self, step: Checkpoint, position: int) -> None:
        """Says where one of the step's instructions is."""
        self._places[id(step)] = position

    def save(self, step: Checkpoint, ranks: Ints) -> Ints:
        """These ranks have written a checkpoint."""
        self._position[ranks] = self._places[id(step)]
        self._iterations[:, ranks] = self._program.iterations[:, ranks]
        return ranks

    def begin_write(
        self, step: Checkpoint, durations: Callable[[Ints], int | Ints], ranks: Ints
    ) -> Ints:
        """These ranks hand a checkpoint to a thread, and go on."""
        self._begun_position[ranks] = self._places[id(step)]
        self._begun_iterations[:, ranks] = self._program.iterations[:, ranks]
        self._writing.set(ranks, self.clock.now + durations(ranks))
        return ranks

    def await_write(self, ranks: Ints) -> Ints:
        """A script waits for its last write before it begins another, and before it ends."""
        done_at = self._writing.due[ranks]
        busy = done_at < NEVER
        self._program.ranks.wake.set(ranks[busy], done_at[busy])
        return ranks[~busy]

    def last(self) -> Bookmark | None:
        """The latest that none of the ranks that write checkpoints is short of."""
        scenario, instructions = self._scenario, self._program.ranks.instructions
        writers = np.zeros(scenario.world_size, np.bool_)
        for _, step in walk(scenario.program):
            if isinstance(step, Checkpoint):
                writers |= mask_of(scenario.ranks_of(step), scenario.world_size)
        if not writers.any() or not (positions := self._position[writers]).all():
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

    def _written(self, ranks: Ints) -> None:
        self._position[ranks] = self._begun_position[ranks]
        self._iterations[:, ranks] = self._begun_iterations[:, ranks]

    def _order(self, position: int, iterations: tuple[int, ...]) -> list[int]:
        """Sorts places in the order of execution: by each loop's start and iteration, then step."""
        key = []
        for depth, iteration in enumerate(iterations):
            start = position
            while len(self._program.ranks.instructions[start - 1].loops) > depth:
                start -= 1
            key += [start, iteration]
        return [*key, position]
