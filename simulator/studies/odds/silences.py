"""The chance that a healthy rank is silent for longer than a monitor allows.

A silence lasts from the end of one pass of a loop to the end of the next. It is at least one
random duration and the fixed work around it, and at most what it is at the medians plus what each
random step's slowest rank adds. With one random step the two nearly meet.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hangsim.scenarios import RankSet, Scenario, Step, Timeout, walk
from hangsim.scenarios.steps import Checkpoint, Loop, Spread, Transfer, Work

from ..itinerary import Itinerary, Stop
from .hazards import CERTAIN, NO_HAZARD, Hazard, When
from .laws import hazard_above

_WIDEST_SCORE = 38.0

Visits = list[tuple[Stop, int]]


@dataclass(frozen=True)
class Silence:
    """The steps between two heartbeats, each with how often it comes there."""

    scenario: Scenario
    visits: Visits
    count: int
    """How often a run has it."""
    is_first: bool = False

    @cached_property
    def median_s(self) -> float:
        ranks = self.visits[0][0].spent_s
        lengths = (sum(s.spent_s[r] / s.visits * n for s, n in self.visits) for r in ranks)
        return max(lengths)

    @property
    def when(self) -> When:
        saves_only = all(isinstance(stop.step, Checkpoint) for stop, _, _ in self._random)
        return "start" if self.is_first else "checkpoint" if saves_only else "training"

    def hazard(self, value_s: float) -> Hazard:
        if not self._random:
            return Hazard(*[CERTAIN * (self.median_s > value_s)] * 3).times(self.count)
        left_s = value_s - self._fixed_s
        low = sum(len(s.runners) * n * above(takes, left_s) for s, n, takes in self._random)
        draws = sum(len(stop.runners) * n for stop, n, _ in self._random)
        high = max(low, draws * float(hazard_above(np.array([self._score(value_s)]))[0]))
        low, high = min(low, CERTAIN), min(high, CERTAIN)
        return Hazard(low, (low + high) / 2, high).times(self.count)

    @cached_property
    def _random(self) -> list[tuple[Stop, int, Spread]]:
        takes = ((stop, n, _takes(stop.step)) for stop, n in self.visits)
        return [(stop, n, each) for stop, n, each in takes if isinstance(each, Spread)]

    @cached_property
    def _fixed_s(self) -> float:
        takes = ((_takes(s.step), n) for s, n in self.visits if s.runners == self.scenario.world)
        return sum(each * n for each, n in takes if isinstance(each, float))

    def _score(self, value_s: float) -> float:
        """The normal score at which all its random durations together make it last so long."""
        stops = [stop for stop, _ in self.visits]
        transfers = [stop for stop in stops if isinstance(stop.step, Transfer)]
        # Down a pipeline, the delay of a step that follows a transfer adds up stage after stage.
        stages = sum(self.scenario.layout(name).size for name in {s.step.group for s in transfers})
        in_line = stops[stops.index(transfers[0]) :] if transfers else []
        terms = [(n * t.median, t.sigma, stages if s in in_line else 1) for s, n, t in self._random]
        low, high = -_WIDEST_SCORE, _WIDEST_SCORE
        while high - low > 1e-4:
            score = (low + high) / 2
            more_s = sum(
                median_s * math.expm1(sigma * score) * (depth if score > 0 else 1)
                for median_s, sigma, depth in terms
            )
            is_over = self.median_s + more_s > value_s
            low, high = (low, score) if is_over else (score, high)
        return low


class Silences:
    """All that a job has, and its background writes, for which a rank may have to wait."""

    def __init__(self, scenario: Scenario, itinerary: Itinerary) -> None:
        self._scenario = scenario
        self._itinerary = itinerary
        self._stops = {id(stop.step): stop for stop in itinerary.stops}
        self._monitors = scenario.monitor_timeouts
        self._all: list[Silence] = []
        if self._monitors:
            self._close(self._follow(scenario.program, [], 1), 1)

    @property
    def longest_s(self) -> float:
        """At the medians."""
        waits = self._itinerary.longest
        return max((waits[each].seconds for each in self._monitors if each in waits), default=0.0)

    @property
    def slowest_step(self) -> Step | None:
        """Of the longest."""
        longest = max(self._all, key=lambda silence: silence.median_s, default=None)
        if longest is None:
            return None
        works = [each for each in longest.visits if _takes(each[0].step)] or longest.visits
        return max(works, key=lambda v: max(v[0].spent_s.values()) / v[0].visits * v[1])[0].step

    def hazards(self, values_s: Mapping[Timeout, float]) -> Iterator[tuple[When, Hazard]]:
        if values := [value_s for each, value_s in values_s.items() if each in self._monitors]:
            yield from ((silence.when, silence.hazard(min(values))) for silence in self._all)
        if values := [value_s for each, value_s in values_s.items() if self._may_be_held(each)]:
            yield "checkpoint", self._overrun(min(values))

    def _may_be_held(self, timeout: Timeout) -> bool:
        return timeout in self._monitors or timeout.name in (
            "process_group",
            *self._scenario.all_groups,
        )

    def _overrun(self, value_s: float) -> Hazard:
        """At most: that a background write is not done a whole timeout after the next is due."""
        total = NO_HAZARD
        for stop in self._itinerary.stops:
            step = stop.step
            if isinstance(step, Checkpoint) and step.is_async and isinstance(step.takes, Spread):
                held_s = stop.spent_s[self._itinerary.writer]
                interval_s = (self._itinerary.run.ended_at_s - held_s) / max(1, stop.visits)
                high = stop.visits * len(stop.runners) * above(step.takes, interval_s + value_s)
                total = total.plus(Hazard(0.0, high / 2, high))
        return total

    def _follow(self, steps: Sequence[Step], so_far: Visits, count: int) -> Visits:
        for step in steps:
            if not isinstance(step, Loop):
                so_far = [*so_far, (self._stops[id(step)], 1)]
                continue
            inner = [self._stops[id(s)] for _, s in walk(step.body) if not isinstance(s, Loop)]
            if RankSet.union(stop.runners for stop in inner) != self._scenario.world:
                # The other ranks send no heartbeat while they wait for it.
                so_far = [*so_far, *((s, max(1, s.visits // count)) for s in inner)]
            elif step.times:
                self._close(self._follow(step.body, so_far, count), count)
                if later := count * (step.times - 1):
                    self._close(self._follow(step.body, [], later), later)
                so_far = []
        return so_far

    def _close(self, visits: Visits, count: int) -> None:
        if visits := [(stop, n) for stop, n in visits if stop.visits]:
            self._all.append(Silence(self._scenario, visits, count, is_first=not self._all))


def above(takes: Spread, length_s: float) -> float:
    """The hazard that one random duration is longer."""
    if length_s <= 0 or not takes.sigma:
        return CERTAIN * (takes.median > length_s)
    return float(hazard_above(np.array([math.log(length_s / takes.median) / takes.sigma]))[0])


def _takes(step: Step) -> float | Spread:
    """What holds up the main thread."""
    is_work = isinstance(step, Work) or (isinstance(step, Checkpoint) and not step.is_async)
    return step.takes if is_work and isinstance(step, Work | Checkpoint) else 0.0
