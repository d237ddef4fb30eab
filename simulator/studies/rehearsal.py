"""Records who depends on whom in a healthy job, so that it can be timed again for any durations."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hangsim.scenarios import Scenario, Settings, Step, Timeout
from hangsim.scenarios.steps import Checkpoint, Communication, Loop, Spread, StoreCall, Work

from ..c10d.channel import Channel
from ..c10d.gate import Gate, after_first
from ..c10d.gloo.rounds import StarRounds
from ..c10d.keys import Key
from ..c10d.nccl.communicator import Kernel
from ..c10d.waits import Place, Waits
from ..cluster import routes
from ..program.interpreter import Program
from ..simulation import play
from ..time.arrays import Action, Floats, Ints, split
from .stopwatch import Patience

Times = NDArray[np.float32]
"""Seconds. The last axis is the trial."""
Stretch = tuple[tuple[int, int], ...]
"""Each loop whose middle iteration an operation is in: the loop, and how many it stands for."""


@dataclass(frozen=True)
class Works:
    """These ranks spend time on their own."""

    ranks: Ints
    takes: float | Spread
    stretch: Stretch


@dataclass(frozen=True)
class Joins:
    """These ranks come to a gate, or queue a call."""

    meeting: Hashable
    shape: tuple[int, ...]
    seats: Ints
    ranks: Ints


@dataclass(frozen=True)
class Leaves:
    """Their wait at that gate, or that call, ends."""

    meeting: Hashable
    seats: Ints
    ranks: Ints
    needs: Callable[[Times], Times]
    """From when each member of some groups came, to when all that it needs had come."""
    takes_s: Floats | float
    on_device: bool
    timeout: Timeout | None
    stretch: Stretch


@dataclass(frozen=True)
class Syncs:
    """These ranks wait for all that they have queued."""

    ranks: Ints
    stretch: Stretch


@dataclass(frozen=True)
class UsesKey:
    """These ranks set or get a key of the store."""

    key: str
    ranks: Ints
    timeout: Timeout | None
    """None for a set."""
    stretch: Stretch


Operation = Works | Joins | Leaves | Syncs | UsesKey


def rehearse(scenario: Scenario, stands_for: Mapping[int, int]) -> list[Operation]:
    """The operations of a job in an order in which each follows those that it depends on.

    `stands_for` gives, by the id of a shortened loop, how many iterations its second stands for.
    """
    recorder = _Recorder(Settings(scenario.stack, scenario.timeouts).store, stands_for)
    play(scenario, recorder)
    return recorder.operations


def weight(stretch: Stretch) -> int:
    return math.prod(count for _, count in stretch)


class _Recorder(Patience):
    """Writes down every operation of a job as it is played."""

    sees_every_iteration = True

    def __init__(self, store_timeout: Timeout, stands_for: Mapping[int, int]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self._store_timeout = store_timeout
        self._stands_for = stands_for

    def attach(self, program: Program, waits: Waits) -> None:
        self._program = program
        waits.on_join.add(self._joined)
        waits.on_release.add(self._released)

    def after(self, step: Step) -> list[Action]:
        make: Callable[..., Operation]
        if isinstance(step, Work | Checkpoint):
            make = partial(Works, takes=step.takes)
        elif isinstance(step, StoreCall):
            timeout = self._store_timeout if step.op == "store_get" else None
            make = partial(UsesKey, key=step.key, timeout=timeout)
        elif isinstance(step, Loop) or (isinstance(step, Communication) and not step.wait):
            return []
        else:
            make = Syncs

        def record(ranks: Ints) -> Ints:
            for stretch, which in self._by_stretch(ranks):
                self.operations.append(make(ranks=ranks[which], stretch=stretch))
            return ranks

        return [record]

    def _joined(self, place: Place, seats: Ints) -> None:
        if isinstance(place, Key):
            return
        ahead = place.queued[seats] if isinstance(place, Channel) else 0
        for number, same in split(seats, self._done(place, seats) + ahead):
            joins = Joins((id(place), number), place.members.shape, same, place.rank_of[same])
            self.operations.append(joins)

    def _released(self, place: Place, seats: Ints) -> None:
        if isinstance(place, Key):
            return
        for number, in_meeting in split(seats, self._done(place, seats)):
            for stretch, which in self._by_stretch(place.rank_of[in_meeting]):
                self._leave(place, (id(place), number), in_meeting[which], stretch)

    def _leave(self, place: Place, meeting: Hashable, seats: Ints, stretch: Stretch) -> None:
        leaves = partial(Leaves, meeting, stretch=stretch, on_device=isinstance(place, Channel))
        if isinstance(place, Gate):
            needs = partial(_centre, 0, False) if place.rule is after_first else _everyone
            timeout = place.timeout or place.charged_to(int(place.rank_of[seats[0]]))
            self.operations.append(leaves(seats, place.rank_of[seats], needs, 0.0, timeout=timeout))
            return
        assert isinstance(place, Channel)
        width = place.members.shape[1]
        # A roll call's first member has a timeout of its own.
        for _, same in split(seats, place.running.ravel()[seats] * 2 + (seats % width == 0)):
            call = place.calls[place.running.flat[same[0]] - 1]
            takes_s = call.cost.unhindered[same // width, None] / 1e9
            timeout = place.limit(int(same[0]))
            ranks = place.rank_of[same]
            self.operations.append(
                leaves(same, ranks, _needs(call.shape), takes_s, timeout=timeout)
            )

    def _done(self, place: Place, seats: Ints) -> Ints:
        if not isinstance(place, Channel):
            return np.zeros_like(seats)
        done: Ints = place.completed[seats // place.members.shape[1]] + place.lead.ravel()[seats]
        return done

    def _by_stretch(self, ranks: Ints) -> list[tuple[Stretch, Ints]]:
        iterations = self._program.iterations[:, ranks]
        key = self._program.ranks.position[ranks]
        for iteration in iterations:
            key = key * 2 + (iteration == 1)
        found = []
        for _, which in split(np.arange(ranks.size), key):
            loops = self._program.ranks.instruction_of(ranks[which[0]]).loops
            middle = (
                id(loop)
                for loop, iteration in zip(loops, iterations[:, which[0]], strict=False)
                if iteration == 1
            )
            stretch = tuple(
                (loop, self._stands_for[loop]) for loop in middle if loop in self._stands_for
            )
            found.append((stretch, which))
        return found


def _needs(shape: object) -> Callable[[Times], Times]:
    """Everyone, but where a route plainly lets members go without each other."""
    buffered = isinstance(shape, Kernel) and shape.slots > 0
    route = shape.route if isinstance(shape, Kernel) else shape
    if isinstance(route, routes.Chain) and buffered:
        return partial(_upstream, route.first)
    if isinstance(route, routes.Star | StarRounds):
        if buffered and route.inward:
            return partial(_only_centre_waits, route.root)
        return partial(_centre, route.root, not buffered)
    return _everyone


def _everyone(came: Times) -> Times:
    return np.broadcast_to(came.max(axis=1, keepdims=True), came.shape)


def _upstream(first: int, came: Times) -> Times:
    return np.roll(np.maximum.accumulate(np.roll(came, -first, axis=1), axis=1), first, axis=1)


def _only_centre_waits(centre: int, came: Times) -> Times:
    ready = came.copy()
    ready[:, centre] = came.max(axis=1)
    return ready


def _centre(centre: int, centre_waits: bool, came: Times) -> Times:
    ready = np.maximum(came, came[:, centre, None])
    return _only_centre_waits(centre, ready) if centre_waits else ready
