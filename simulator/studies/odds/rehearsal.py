"""Records who depends on whom in a healthy job, so that it can be timed again for any durations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from hangsim.scenarios import Scenario, Settings, Step, Timeout, walk
from hangsim.scenarios.steps import (
    Checkpoint,
    Communication,
    Destroy,
    Spread,
    StoreCall,
    Sync,
    Work,
    calls_wait,
)

from ...c10d.channel import Channel
from ...c10d.gate import Gate
from ...c10d.gloo.context import Pairs
from ...c10d.keys import Key
from ...c10d.nccl.communicator import Communicator
from ...c10d.waits import Place, Waits
from ...program.interpreter import Program
from ...simulation import play
from ...time.arrays import Action, Floats, Ints, greatest, split
from ...time.clock import seconds
from ..stopwatch import Patience
from . import patterns
from .patterns import Pattern

Visit = tuple[int, ...]
"""One iteration of one step: each loop's place in `walk` and its iteration, then the step's place.

Visits sort in the order of the program.
"""
Occasion = tuple[int, int]
"""One meeting: the number of a gate or a channel, and the call's sequence number on it."""


@dataclass(frozen=True, eq=False)
class Move:
    """Something that these ranks do, in one visit to a step."""

    visit: Visit
    ranks: Ints


@dataclass(frozen=True, eq=False)
class Works(Move):
    """They spend time on their own."""

    takes: float | Spread


@dataclass(frozen=True, eq=False)
class Joins(Move):
    """They come to a gate, or queue a call."""

    occasion: Occasion
    members: Ints
    seats: Ints


@dataclass(frozen=True, eq=False)
class Leaves(Move):
    """Their wait at that gate, or that call, ends."""

    occasion: Occasion
    seats: Ints
    pattern: Pattern
    takes_s: Floats
    """For each group."""
    blocks: bool
    """Whether the main thread waits for it. If not, its next `Syncs` does."""
    timeout: Timeout | None
    patience: float = 1.0
    """How many times its timeout the wait may last."""
    charged_s: float = 0.0
    """What counts against the timeout beyond the wait: the call that follows a connection."""
    is_watched: bool = True
    """Whether the timeout runs all through the wait."""


@dataclass(frozen=True, eq=False)
class Syncs(Move):
    """They wait for all that they have queued."""


@dataclass(frozen=True, eq=False)
class UsesKey(Move):
    """They set or get a key of the store."""

    key: str
    timeout: Timeout | None
    """None for a set."""


def drains(step: Step, settings: Settings) -> bool:
    """Whether a step waits for all that its rank has queued."""
    on_nccl = settings.uses_nccl and not (step.op == "barrier" and settings.barrier_on_gloo)
    is_waited = isinstance(step, Communication) and step.wait
    return isinstance(step, Sync | Destroy) or (on_nccl and is_waited)


class Rehearsal(Patience):
    """Plays a job at its medians, and writes down all that its ranks do."""

    sees_every_iteration = True

    def __init__(self, scenario: Scenario) -> None:
        super().__init__()
        self.moves: list[Move] = []
        """Each follows those that it depends on."""
        self.lags_s: dict[Timeout, float] = {}
        """How long after a timeout a wait is found to be over it."""
        steps = [step for _, step in walk(scenario.program)]
        self._numbers = {id(step): number for number, step in enumerate(steps)}
        self._queues = any(isinstance(step, Communication) and not step.wait for step in steps)
        self._settings = Settings(scenario.stack, scenario.timeouts)
        self._visits: list[Visit] = []
        self._joined_in: dict[Occasion, Ints] = {}
        """Each seat's place in `_visits`."""
        self._places: dict[int, int] = {}
        play(scenario, self)
        self._joined_in.clear()

    def attach(self, program: Program, waits: Waits) -> None:
        self._program = program
        self._waits = waits
        waits.on_join.add(self._joined)
        waits.on_release.add(self._released)

    def before(self, step: Step) -> list[Action]:
        if isinstance(step, StoreCall) and step.op == "store_set":
            return [self._noting(partial(UsesKey, key=step.key, timeout=None))]
        return []

    def after(self, step: Step) -> list[Action]:
        if isinstance(step, Work | Checkpoint):
            takes = 0.0 if isinstance(step, Checkpoint) and step.is_async else step.takes
            fixed = takes.median if isinstance(takes, Spread) and not takes.sigma else takes
            return [self._noting(partial(Works, takes=fixed))]
        if isinstance(step, StoreCall) and step.op == "store_get":
            return [self._noting(partial(UsesKey, key=step.key, timeout=self._settings.store))]
        if self._queues and drains(step, self._settings):
            return [self._noting(Syncs)]
        return []

    def _noting(self, make: Callable[[Visit, Ints], Move]) -> Action:
        def note(ranks: Ints) -> Ints:
            self.moves += (make(visit, ranks[which]) for visit, which in self._by_visit(ranks))
            return ranks

        return note

    def _joined(self, place: Place, seats: Ints) -> None:
        if isinstance(place, Key):
            return
        ahead = place.queued[seats] if isinstance(place, Channel) else 0
        for number, in_meeting in split(seats, _done(place, seats) + ahead):
            occasion = (self._places.setdefault(id(place), len(self._places)), number)
            if occasion not in self._joined_in:
                self._joined_in[occasion] = np.zeros(place.members.size, np.int32)
            for visit, which in self._by_visit(place.rank_of[in_meeting]):
                same = in_meeting[which]
                if self._visits[-1:] != [visit]:
                    self._visits.append(visit)
                self._joined_in[occasion][same] = len(self._visits) - 1
                self.moves.append(Joins(visit, place.rank_of[same], occasion, place.members, same))

    def _released(self, place: Place, seats: Ints) -> None:
        if isinstance(place, Key):
            return
        for number, in_meeting in split(seats, _done(place, seats)):
            occasion = (self._places[id(place)], number)
            by_visit: dict[Visit, list[Ints]] = {}
            for index, same in split(in_meeting, self._joined_in[occasion][in_meeting]):
                by_visit.setdefault(self._visits[index], []).append(same)
            for visit, parts in by_visit.items():
                self.moves += self._leaving(place, visit, occasion, np.concatenate(parts))

    def _leaving(
        self, place: Place, visit: Visit, occasion: Occasion, seats: Ints
    ) -> Iterator[Leaves]:
        rows, width = place.members.shape
        if isinstance(place, Gate):
            ranks, pattern = place.rank_of[seats], patterns.of_gate(place.rule, width)
            leaves = partial(Leaves, visit, ranks, occasion, seats, pattern, np.zeros(rows), True)
            if place.timeout and place.wait_ticks:
                yield leaves(place.timeout, seconds(place.wait_ticks) / place.timeout.value_s)
            else:
                charged = place.charged_to(int(ranks[0])) if place.charged_to else None
                yield leaves(charged, charged_s=self._call_s(visit))
            return
        assert isinstance(place, Channel)
        in_force = place.group.timeout_in_force[place.rank_of[seats]]
        kinds = place.running.ravel()[seats].astype(np.int64) * len(place.group.timeouts) + in_force
        is_nccl, rules = isinstance(place, Communicator), self._settings.watchdog
        # A roll call's first member has a timeout of its own.
        for _, same in split(seats, kinds if is_nccl else 2 * kinds + (seats % width == 0)):
            call = place.calls[place.running.flat[same[0]] - 1]
            is_waited = not isinstance(call.step, Communication) or call.step.wait
            timeout = place.limit(int(same[0]))
            is_watched = is_waited or not isinstance(place, Pairs)
            if is_nccl and not (rules.runs or rules.raises_in_wait):
                is_watched = is_waited and calls_wait(call.step)
            if place.lag:
                self.lags_s[timeout] = seconds(place.lag)
            yield Leaves(
                visit,
                place.rank_of[same],
                occasion,
                same,
                patterns.of_call(call.shape),
                call.cost.unhindered / 1e9,
                blocks=is_waited,
                timeout=timeout,
                is_watched=is_watched,
            )

    def _call_s(self, visit: Visit) -> float:
        channels = (place for place in self._waits.places if isinstance(place, Communicator))
        calls = (call for channel in channels for call in channel.calls)
        made = (call for call in calls if self._numbers.get(id(call.step)) == visit[-1])
        return max((seconds(int(call.cost.unhindered.max())) for call in made), default=0.0)

    def _by_visit(self, ranks: Ints) -> Iterator[tuple[Visit, Ints]]:
        """Each visit that some of these ranks are in, with their places in `ranks`."""
        if not ranks.size:
            return
        program = self._program
        iterations = program.iterations.take(ranks, axis=1)
        key = program.ranks.position[ranks].astype(np.int64)
        for iteration in iterations:
            key = key * (greatest(iteration) + 1) + iteration
        for _, which in split(np.arange(ranks.size), key):
            at = program.ranks.instruction_of(ranks[which[0]])
            around = zip(at.loops, iterations[:, which[0]].tolist(), strict=False)
            visit = [n for loop, done in around for n in (self._numbers[id(loop)], done)]
            yield (*visit, self._numbers[id(at.step)] if at.step else -1), which


def _done(place: Place, seats: Ints) -> Ints:
    if not isinstance(place, Channel):
        return np.zeros_like(seats)
    done: Ints = place.completed[seats // place.members.shape[1]] + place.lead.ravel()[seats]
    return done
