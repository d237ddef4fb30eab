"""Virtual time: SimPy's, in whole nanoseconds so that sums are exact in any order."""

import itertools
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np
import simpy
from simpy.events import EventPriority

from hangsim.scenarios import ScenarioError

from .arrays import Ints, Mask

NEVER = 2**62
END_OF_TIME = 100 * 366 * 86400 * 10**9


def ticks(seconds: float) -> int:
    return round(seconds * 1e9)


def seconds(time: int | np.int64) -> float:
    return int(time) / 1e9


class Phase(IntEnum):
    """The order of things within one instant, whatever the order in which they were scheduled."""

    SKIP = 0
    TIMED_FAULT = 1
    TRANSFER = 2
    RUN = 3
    SETTLE = 4
    """What must not depend on which of the ranks running in this instant ran first."""
    ERROR = 5
    OBSERVE = 6
    CLOSE = 7
    LAUNCHER = 8


class Clock:
    """The time of one attempt at a job, and all that is set to happen in it."""

    def __init__(self, start: int, world_size: int, horizon: int) -> None:
        self.env = simpy.Environment(start)
        self.timers: list[Timer] = []
        self.parts: list[Any] = []
        """Every `state.Part`. With the timers, they are all the state that there is."""
        self.start = start
        self.horizon = horizon
        self.now = start
        """When something last happened."""
        self.frozen_until: Ints = np.zeros(world_size, np.int64)
        self.last_thaw = 0
        self.serial = itertools.count()
        self.firings = 0
        self.skips = 0

    def at(self, time: int, phase: Phase, action: Callable[[], None]) -> None:
        """Calls `action` once, at `time`."""
        Timer(self, 1, phase, lambda _: action()).set_once(time)

    def run(self) -> None:
        while self.env.peek() <= self.horizon:
            self.env.step()

    def forget(self, gone: Mask) -> None:
        """The processes of these ranks are gone, and with them their timers."""
        self.frozen_until[gone] = 0
        for timer in self.timers:
            if timer.owners is not None and timer.is_armed:
                timer.due[gone[timer.owners]] = NEVER

    def next_due(self) -> int:
        return min((int(timer.due.min()) for timer in self.timers if timer.is_armed), default=NEVER)


class Timer:
    """A deadline for each of many things, served by one SimPy event for the earliest.

    Those that fall due together are handed to `on_expiry` together. `owners` gives the rank
    whose process runs each deadline: it waits while that process is frozen.
    """

    def __init__(
        self,
        clock: Clock,
        size: int,
        phase: Phase,
        on_expiry: Callable[[Ints], None],
        owners: Ints | None = None,
    ) -> None:
        self.due: Ints = np.full(size, NEVER, np.int64)
        self._clock = clock
        self._on_expiry = on_expiry
        self.owners = owners
        # Within a phase, timers ring in the order in which they were made.
        self._priority = EventPriority(phase * 2**32 + next(clock.serial))
        self._once = False
        self._alarm_at = NEVER
        clock.timers.append(self)

    @property
    def is_armed(self) -> bool:
        return self._alarm_at < NEVER

    def set(self, which: Ints, due: int | Ints) -> None:
        if which.size:
            self.due[which] = due
            self._arm(due if isinstance(due, int) else int(due.min()))

    def set_once(self, due: int) -> None:
        """Sets all the deadlines. The clock forgets the timer when they have passed."""
        self._once = True
        self.set(np.arange(self.due.size), due)

    def hasten(self, which: Ints, due: int | Ints) -> None:
        """Sets the deadlines, but for those that are earlier already."""
        self.set(which, np.minimum(self.due[which], due))

    def clear(self, which: Ints) -> None:
        self.due[which] = NEVER

    def rearm(self) -> None:
        """Call it after writing to `due`."""
        self._arm(int(self.due.min(initial=NEVER)))

    def _arm(self, due: int) -> None:
        due = max(due, self._clock.now)
        if due < self._alarm_at:
            self._alarm_at = due
            _Alarm(self._clock.env, due, self._priority, self._ring)

    def _ring(self, _: simpy.Event) -> None:
        clock = self._clock
        now = int(clock.env.now)
        if now != self._alarm_at:
            return
        self._alarm_at = NEVER
        expired = (self.due <= now).nonzero()[0]
        if self.owners is not None and clock.last_thaw > now:
            thaw = clock.frozen_until[self.owners[expired]]
            self.due[expired] = thaw
            expired = expired[thaw <= now]
        if expired.size:
            if now > END_OF_TIME:
                raise ScenarioError("the job runs for over 100 years. Shorten it, or set horizon.")
            self.due[expired] = NEVER
            clock.now = now
            clock.firings += 1
            self._on_expiry(expired)
        self.rearm()
        if self._once and not self.is_armed:
            clock.timers.remove(self)


class _Alarm(simpy.Event):
    """SimPy's Timeout with a priority, which Timeout does not take."""

    def __init__(
        self,
        env: simpy.Environment,
        due: int,
        priority: EventPriority,
        callback: Callable[[simpy.Event], None],
    ) -> None:
        super().__init__(env)
        self._ok = True
        self._value = None
        self.callbacks.append(callback)
        env.schedule(self, priority, due - env.now)
