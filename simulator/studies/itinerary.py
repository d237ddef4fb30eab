"""Where a healthy job spends its time, and when a few ranks come to each step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from hangsim.scenarios import RankSet, Scenario, Step
from hangsim.scenarios.errors import Path
from hangsim.scenarios.steps import Checkpoint, Loop, Transfer

from ..c10d.waits import Waits
from ..program.interpreter import Program
from ..simulation import play
from ..time.arrays import Action, Ints
from ..time.clock import Clock, seconds
from ..time.state import Counts, Moments, Part
from .stopwatch import Patience

_VISITS_NOTED = 2
"""The first builds communicators. The second stands for all the rest."""


@dataclass(eq=False)
class Stop:
    """One step of the program, other than a loop."""

    path: Path
    step: Step
    visits: int
    """By each rank that runs it."""
    runners: RankSet
    ends: list[int]
    """The lowest and the highest of them."""
    arrivals: dict[int, list[int]] = field(default_factory=dict)
    """When those, and the followed ranks, came to it the first times."""
    departures: dict[int, int] = field(default_factory=dict)
    """When each followed rank went on from the last of those visits."""
    spent_s: dict[int, float] = field(default_factory=dict)
    """By each followed rank, in all its visits, waits included."""


class Itinerary(Patience):
    """A job played at its medians with no timeout in force.

    It follows rank 0, the last rank, and the one that is `writer` of the first checkpoint.
    """

    def __init__(self, scenario: Scenario) -> None:
        super().__init__()
        self.stops = list(_stops(scenario, scenario.program, ("program",), scenario.world, 1))
        saves = (stop for stop in self.stops if isinstance(stop.step, Checkpoint) and stop.ends)
        last = scenario.world_size - 1
        self.writer = next((stop.ends[-1] for stop in saves), last)
        self._followed = sorted({0, last, self.writer})
        self.longest_until_trained = self.longest
        """The longest waits but for those after the last loop."""
        self.run = play(scenario, self)
        for stop, spent in zip(self.stops, self._diary.spent.T, strict=False):
            stop.spent_s = dict(zip(self._followed, map(seconds, spent), strict=True))
        del self._diary

    def attach(self, program: Program, waits: Waits) -> None:
        self._diary = _Diary(program.clock, self.stops, self._followed)
        self._numbers = {id(stop.step): number for number, stop in enumerate(self.stops)}
        program.ranks.on_leave.add(self._diary.leave)

    def before(self, step: Step) -> list[Action]:
        if isinstance(step, Loop):
            return []
        return [partial(self._arrive, self._numbers[id(step)])]

    def _arrive(self, number: int, cohort: Ints) -> Ints:
        if self.stops[number].visits > 1:
            self.longest_until_trained = self.longest.copy()
        return self._diary.arrive(number, cohort)


class _Diary(Part):
    """It is part of the job's state, so that its totals count through skipped iterations."""

    def __init__(self, clock: Clock, stops: list[Stop], followed: list[int]) -> None:
        super().__init__(clock)
        self.spent: Ints = np.zeros((len(followed), len(stops) + 1), np.int64)
        self._stops = tuple(stops)
        self._followed = tuple(followed)
        self._at: Ints = np.full(len(followed), -1)
        self._since: Ints = np.zeros(len(followed), np.int64)
        self._notes = 0
        """It keeps a visit that is yet to be noted from being skipped."""

    def moving(self) -> list[Moments | Counts]:
        return [Counts(self.spent), Moments(self._since)]

    def arrive(self, number: int, cohort: Ints) -> Ints:
        stop = self._stops[number]
        for rank in _among({*stop.ends, *self._followed}, cohort):
            if rank in self._followed:
                self._move(rank, number)
            if len(times := stop.arrivals.setdefault(rank, [])) < _VISITS_NOTED:
                times.append(self.clock.now)
                stop.departures.pop(rank, None)
                self._notes += 1
        return cohort

    def leave(self, ranks: Ints) -> None:
        for rank in self._followed:
            if rank in ranks:
                self._move(rank, -1)

    def _move(self, rank: int, number: int) -> None:
        row, now = self._followed.index(rank), self.clock.now
        self.spent[row, self._at[row]] += now - self._since[row]
        if self._at[row] >= 0:
            self._stops[self._at[row]].departures.setdefault(rank, now)
        self._at[row], self._since[row] = number, now


def _among(ranks: set[int], cohort: Ints) -> Iterator[int]:
    lowest, highest = int(cohort[0]), int(cohort[-1])
    for rank in ranks:
        if lowest <= rank <= highest and cohort[cohort.searchsorted(rank)] == rank:
            yield rank


def _stops(
    scenario: Scenario, steps: Sequence[Step], path: Path, reaching: RankSet, visits: int
) -> Iterator[Stop]:
    for index, step in enumerate(steps):
        here, runners = (*path, index), reaching & scenario.ranks_of(step)
        if isinstance(step, Loop):
            yield from _stops(scenario, step.body, (*here, "body"), runners, visits * step.times)
        else:
            yield Stop(here, step, visits, runners, _ends(scenario, step, runners) * bool(visits))


def _ends(scenario: Scenario, step: Step, runners: RankSet) -> list[int]:
    layout = scenario.layout(step.group)

    def runs(rank: int) -> bool:
        if not isinstance(step, Transfer) or isinstance(step.peer, int):
            return True
        place = rank // layout.stride % layout.size if layout.is_family else layout.index(rank)
        return place != (layout.size - 1 if step.peer == "next" else 0)

    backwards = (rank for start, stop in runners.runs[::-1] for rank in range(start, stop)[::-1])
    ends = (next(filter(runs, ranks), None) for ranks in (runners, backwards))
    return sorted({rank for rank in ends if rank is not None})
