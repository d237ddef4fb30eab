"""Skips the iterations of a pipeline that only runs one way.

Its first stage is far on before its last has begun, so the job as a whole repeats itself only after
as many iterations as it has stages. But no iteration depends on a later one. So each can be played
by itself: ranks are held at its end, time is turned back, and each goes on from when it came there.
Seen like that, the loop repeats at once. If anything happens that could tell the difference, the
job goes back to the loop's start, and plays it all.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hangsim.scenarios import Scenario
from hangsim.scenarios.faults import Delay, Hang
from hangsim.scenarios.steps import Collective, Loop, Transfer, Work, has_random_durations

from ...c10d.channel import Channel
from ...c10d.nccl.communicator import slots_for
from ...time.arrays import NOBODY, Ints
from ...time.clock import END_OF_TIME, NEVER, Phase, Timer
from ...time.savepoint import Savepoint
from ...time.snapshot import Snapshot
from ...time.state import Aide
from ..faults import Faults
from ..interpreter import Label, Program
from .lockstep import Lockstep

_MOST_PLAYED = 5
_ONE = np.zeros(1, np.int64)


def runs_one_way(loop: Loop, scenario: Scenario) -> bool:
    """Whether each iteration passes one message down a line, and a fault can only hold a rank."""
    transfers = [step for step in loop.body if isinstance(step, Transfer)]
    calls = [step for step in loop.body if isinstance(step, Collective | Transfer)]
    return (
        sorted((step.op, str(step.peer)) for step in transfers)
        in ([("recv", "previous"), ("send", "next")], [("recv", "next"), ("send", "previous")])
        and all(isinstance(step, Work | Collective | Transfer) for step in loop.body)
        and all(step.wait and scenario.stack_of(step.group).transport == "nccl" for step in calls)
        and all(step.group for step in calls if isinstance(step, Collective))
        and loop.times > _MOST_PLAYED
        and not (has_random_durations([loop]) or scenario.monitors)
        and all(isinstance(fault, Hang | Delay) for fault in scenario.faults)
    )


class Wavefront(Aide):
    """The instructions in front of such a loop, and at the end of its body."""

    def __init__(self, loop: Loop, lockstep: Lockstep, program: Program, faults: Faults) -> None:
        super().__init__(program.clock)
        self.goes_on = Label()
        """Past the loop's pacer, which must not see ranks that were held."""
        self._recv = next(s for s in loop.body if isinstance(s, Transfer) and s.op == "recv")
        self._lockstep = lockstep
        self._program = program
        self._faults = faults
        self._ranks = program.ranks
        self._attempt = Timer(self.clock, 1, Phase.SKIP, self._try)
        self._has_failed = False
        self._yet_to_hold = 0
        self._held_since: Ints = np.full(self._ranks.size, NEVER)

    def enter(self, ranks: Ints) -> Ints:
        if ranks.size < self._ranks.size or self._has_failed:
            return ranks
        self._attempt.set(_ONE, self.clock.now)
        return NOBODY

    def hold(self, ranks: Ints) -> Ints:
        if not self._yet_to_hold:
            return ranks
        self._yet_to_hold -= ranks.size
        self._held_since[ranks] = self.clock.now
        return NOBODY

    def let_go(self, ranks: Ints) -> Ints:
        was_held = self._held_since[ranks] < NEVER
        if (held := ranks[was_held]).size:
            self._held_since[held] = NEVER
            self._has_failed |= self._were_sent_too_much(held)
            self._program.goto(held, self.goes_on.position)
        return ranks[~was_held]

    def _try(self, _: Ints) -> None:
        saved = Savepoint(self.clock, *self._faults.histories)
        if not self._skips():
            saved.restore()
            self._has_failed = True
            self._ranks.resume(self._ranks.all)

    def _skips(self) -> bool:
        clock, wake = self.clock, self._ranks.wake
        news = min(clock.horizon, clock.next_due(), END_OF_TIME)
        earlier = None
        for _ in self._iterations(news):
            if repetition := earlier and earlier.repetition():
                times = (news - 1 - int(wake.due.max())) // repetition.period
                replace(repetition, times=min(times, repetition.times)).skip(clock)
                last = int(wake.due.max())
                while clock.env.peek() <= last and not self._is_spoilt:
                    clock.env.step()
                return not self._is_spoilt and bool((self._held_since == NEVER).all())
            earlier = Snapshot(clock)
        return False

    def _iterations(self, news: int) -> Iterator[None]:
        """Plays one at a time, and turns back to when the first rank was through it."""
        clock, ranks, strikes = self.clock, self._ranks, self._faults.strikes
        starts = np.full(ranks.size, clock.now)
        ranks.resume(ranks.all)
        for _ in range(_MOST_PLAYED):
            self._yet_to_hold = ranks.size
            while self._yet_to_hold and clock.env.peek() < news and not self._is_spoilt:
                clock.env.step()
            ends = self._held_since.copy()
            senders, receivers = self._line.members[self._rows(ranks.all)].T
            if (
                self._yet_to_hold
                or self._faults.strikes != strikes
                or not self._lockstep.is_quiet
                or any(channel.lead.any() for channel in self._lockstep.distributed.channels)
                or (starts[receivers] > ends[senders]).any()
            ):
                return
            starts, clock.now = ends, int(ends.min())
            clock.reschedule()
            ranks.wake.set(ranks.all, ends)
            yield

    def _were_sent_too_much(self, receivers: Ints) -> bool:
        """Each lags by one message at most. While it was held, that took no room in its buffer."""
        if not slots_for(self._recv):
            return False
        slots = min(call.shape.slots for call in self._line.calls if call.shape.slots)
        return bool((self._line.lead[self._rows(receivers), 0] + 1 >= slots).any())

    def _rows(self, receivers: Ints) -> Ints:
        seats = self._line.group.seating.pair_seats(self._recv)[receivers]
        return seats[seats >= 0] // 2

    @cached_property
    def _line(self) -> Channel[Any]:
        channels = self._lockstep.distributed.channels
        return next(each for each in channels if any(c.step is self._recv for c in each.calls))

    @property
    def _is_spoilt(self) -> bool:
        return self._has_failed or self._ranks.journal.has_trouble
