"""Crosses work of random duration, and the collectives that follow it, in one event.

Ranks with random durations arrive at hundreds of distinct times, each an event. But work only adds
to a rank's time, and a collective ends a fixed while after its last member comes. So from a moment
when all ranks are together, the next such moment can be worked out with a few sums and maxima. If
nothing else happens in between, the job goes straight there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from hangsim.scenarios import Scenario, Step
from hangsim.scenarios.steps import Checkpoint, Collective, Loop, Work, saves_in_background

from ...c10d.channel import Channel
from ...c10d.distributed import Distributed
from ...cluster.timing import Cost
from ...processes.reach import Reach
from ...time.arrays import NOBODY, Ints, Mask, mask_of
from ...time.clock import END_OF_TIME
from ..checkpoints import Checkpoints
from ..durations import Durations
from ..faults import Faults
from ..interpreter import Label, Program
from ..watcher import Watcher

_MOST_STEPS = 10_000
"""Of an inner loop, unrolled. A longer one is left to be played, or refused, step by step."""


def can_cross(step: Step, scenario: Scenario) -> bool:
    if isinstance(step, Checkpoint):
        return not saves_in_background(scenario.program)
    # Each pass of an inner loop would have to reset the monitors.
    return _is_plain(step) and not (isinstance(step, Loop) and scenario.monitors)


def _is_plain(step: Step) -> bool:
    if isinstance(step, Loop):
        is_for_all = step.ranks is None and step.group is None
        return is_for_all and _length(step) <= _MOST_STEPS and all(map(_is_plain, step.body))
    is_meeting = isinstance(step, Collective) and step.wait and step.ranks is None
    return is_meeting or isinstance(step, Work)


def _length(step: Step) -> int:
    return 1 + step.times * sum(map(_length, step.body)) if isinstance(step, Loop) else 1


@dataclass(frozen=True)
class Lockstep:
    """What it takes to time a step without playing it."""

    scenario: Scenario
    distributed: Distributed
    reach: Reach
    durations: Durations
    checkpoints: Checkpoints
    watcher: Watcher

    @property
    def is_quiet(self) -> bool:
        """Whether nothing is broken, and no call is outstanding."""
        return not (self.reach.disturbed or self.distributed.streams.queued.any())


@dataclass(eq=False)
class Leg:
    """A step that can be crossed. `loops` are the lengths of those around it."""

    lockstep: Lockstep
    step: Step
    loops: tuple[int, ...]

    @cached_property
    def body(self) -> list[Leg]:
        if not isinstance(self.step, Loop):
            return []
        return [Leg(self.lockstep, each, (*self.loops, self.step.times)) for each in self.step.body]

    @cached_property
    def runners(self) -> Mask:
        scenario = self.lockstep.scenario
        return mask_of(scenario.ranks_of(self.step), scenario.world_size)

    @cached_property
    def calls(self) -> list[tuple[Channel[Any], Cost]]:
        """More than one under TORCH_DISTRIBUTED_DEBUG=DETAIL."""
        channels = self.lockstep.distributed.channels
        made = ((channel, call) for channel in channels for call in channel.calls)
        return [(channel, call.cost) for channel, call in made if call.step is self.step]

    def unrolled(self, iterations: tuple[int, ...]) -> Iterator[tuple[Leg, tuple[int, ...]]]:
        yield self, iterations
        for iteration in range(self.step.times if isinstance(self.step, Loop) else 0):
            for leg in self.body:
                yield from leg.unrolled((*iterations, iteration))

    def take(self, times: Ints, iterations: tuple[int, ...]) -> bool:
        """Moves each rank's time past the step. False if it might not simply go through."""
        if isinstance(self.step, Work | Checkpoint):
            lengths = self.lockstep.durations.for_all(self.step, self.loops, iterations)
            np.add(times, lengths, out=times, where=self.runners)
        for channel, cost in self.calls:
            arrivals = times[channel.members]
            over = arrivals.max(axis=1) + cost.durations(self.lockstep.reach.network.bandwidth_cap)
            longest_wait = (over - arrivals.min(axis=1)).max()
            if channel.lead.any() or longest_wait >= channel.group.shortest_timeout:
                return False
            times[channel.members] = over[:, None]
        return True


@dataclass
class Crossing:
    """The instruction in front of some legs. Each has the label of what follows it."""

    lockstep: Lockstep
    program: Program
    faults: Faults
    legs: Sequence[tuple[Leg, Label]]
    _strikes_at_last_visit: int | None = field(default=None, init=False)
    _has_been_played: bool = field(default=False, init=False)

    def __call__(self, ranks: Ints) -> Ints:
        program, faults, watcher = self.program, self.faults, self.lockstep.watcher
        if ranks.size < program.ranks.size or not self.lockstep.is_quiet:
            return ranks
        # A first use builds communicators and connects links, and a fault may have skipped it.
        self._has_been_played |= self._strikes_at_last_visit == faults.strikes
        self._strikes_at_last_visit = faults.strikes
        iterations = program.iterations[: len(self.legs[0][0].loops)]
        if not (self._has_been_played and (iterations == iterations[:, :1]).all()):
            return ranks
        taken, landing = self._look_ahead(tuple(iterations[:, 0].tolist()))
        counts = Counter(leg for leg, _ in taken)
        visits = [(leg.step, leg.runners, count) for leg, count in counts.items()]
        if landing is None or not faults.count_quietly(visits):
            return ranks
        for leg, count in counts.items():
            for channel, _ in leg.calls:
                channel.completed += count
            if isinstance(leg.step, Checkpoint):
                self.lockstep.checkpoints.save(leg.step, np.flatnonzero(leg.runners))
        for leg, starts in taken if watcher.followed.size else ():
            watcher.crossed(leg.step, leg.runners, starts)
        label, time = landing
        program.clock.firings += len(taken) // 2
        program.ranks.position[:] = label.position - 1
        program.ranks.wake.set(ranks, time)
        return NOBODY

    def _look_ahead(
        self, iterations: tuple[int, ...]
    ) -> tuple[list[tuple[Leg, Ints]], tuple[Label, int] | None]:
        """The steps up to the last place where all ranks are together again, and that place.

        Each step comes with the times at which the watcher's ranks begin it.
        """
        clock, watcher = self.program.clock, self.lockstep.watcher
        next_news = min(clock.horizon, clock.next_due(), END_OF_TIME)
        times: Ints = np.full(self.program.ranks.size, clock.now)
        taken: list[tuple[Leg, Ints]] = []
        kept, landing = 0, None
        for outermost, following in self.legs:
            for leg, inner in outermost.unrolled(iterations):
                taken.append((leg, times[watcher.followed]))
                if not leg.take(times, inner) or times.max() >= next_news:
                    return taken[:kept], landing
            if times.min() == times.max():
                kept, landing = len(taken), (following, int(times[0]))
        return taken[:kept], landing
