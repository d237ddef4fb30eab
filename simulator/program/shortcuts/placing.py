"""Where in a loop the shortcuts go."""

from collections.abc import Sequence

from hangsim.scenarios import Scenario, Step, walk
from hangsim.scenarios.steps import Loop, SetTimeout, has_random_durations

from ...time.arrays import Action
from ..durations import Durations
from ..faults import Faults
from ..interpreter import Label, Program
from ..pipeline import Replay, Stages
from ..watcher import Watcher
from .effort import Effort
from .lockstep import Crossing, Leg, Lockstep, can_cross
from .steady import Pacer
from .stretch import Stretch, is_stretch
from .wavefront import Wavefront, runs_one_way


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

    def stretch(self, step: Step, around: tuple[Loop, ...]) -> Stretch | None:
        """For a fixed loop in a random one, unless its timers differ from visit to visit."""
        if self._watcher.medians or self._scenario.monitors or not (around and is_stretch(step)):
            return None
        if any(isinstance(each, SetTimeout) for _, each in walk(around[:1])):
            return None
        is_needed = has_random_durations(around[:1])
        return Stretch(self._lockstep, self._program, self._faults) if is_needed else None

    def wavefront(self, loop: Loop) -> Wavefront | None:
        """A study's watcher could not be taken back in time."""
        if type(self._watcher) is not Watcher or not runs_one_way(loop, self._scenario):
            return None
        return Wavefront(loop, self._lockstep, self._program, self._faults)

    def replay(self, stages: Stages) -> Replay:
        lockstep = self._lockstep
        return Replay(
            stages, self._program, lockstep.distributed, self._faults, lambda: lockstep.is_quiet
        )

    def crossings(
        self, steps: Sequence[Step], ends: list[Label], loops: tuple[int, ...]
    ) -> dict[int, Action]:
        """For each random step of a loop's body, a shortcut over it and those after it."""
        if not loops or self._watcher.medians:
            return {}
        crossings: dict[int, Action] = {}
        legs: list[tuple[Leg, Label]] = []
        for index, step in reversed(list(enumerate(steps))):
            if not can_cross(step, self._scenario):
                legs = []
                continue
            legs = [(Leg(self._lockstep, step, loops), ends[index]), *legs]
            if has_random_durations([step]):
                crossings[index] = Crossing(self._lockstep, self._program, self._faults, legs)
        return crossings
