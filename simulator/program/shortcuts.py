"""Where in a loop the two shortcuts go."""

from collections.abc import Sequence

from hangsim.scenarios import Scenario, Step
from hangsim.scenarios.steps import has_random_durations

from ..time.arrays import Action
from .durations import Durations
from .effort import Effort
from .faults import Faults
from .interpreter import Label, Program
from .lockstep import Crossing, Leg, Lockstep, can_cross
from .steady import Pacer
from .watcher import Watcher


class Shortcuts:
    """Makes the instructions that skip iterations and that cross random work.

    With or without them, the Run is the same.
    """

    def __init__(
        self,
        scenario: Scenario,
        program: Program,
        durations: Durations,
        faults: Faults,
        lockstep: Lockstep,
        watcher: Watcher,
    ) -> None:
        self._scenario = scenario
        self._program = program
        self._durations = durations
        self._faults = faults
        self._lockstep = lockstep
        self._watcher = watcher

    def pacer(self, loops: tuple[int, ...]) -> Action:
        """For the end of a loop's body. `loops` are its length and those of the loops around it."""
        effort = Effort(self._scenario, self._program, self._durations, self._faults, loops)
        return Pacer(self._program, self._durations, effort, self._watcher)

    def crossings(
        self, steps: Sequence[Step], ends: list[Label], loops: tuple[int, ...]
    ) -> dict[int, Action]:
        """For each random step of a loop's body, a shortcut over it and those after it."""
        if not loops or self._watcher.medians:
            return {}
        crossings: dict[int, Action] = {}
        legs: list[tuple[Leg, Label]] = []
        for index, step in reversed(list(enumerate(steps))):
            if not can_cross(step):
                legs = []
                continue
            legs = [(Leg(self._lockstep, step, loops), ends[index]), *legs]
            if has_random_durations([step]):
                crossings[index] = Crossing(self._lockstep, self._program, self._faults, legs)
        return crossings
