"""Virtual time: SimPy's, in whole nanoseconds so that sums are exact in any order."""

import itertools
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np
import simpy
from simpy.events import EventPriority

from hangsim.scenarios import ScenarioError

from .arrays import NOBODY, Finder, Ints, Mask, are_few, least, rises, uniform, unique, writable
from .blocks import MANY, keep, read, write

NEVER = 2**62
END_OF_TIME = 100 * 366 * 86400 * 10**9
_MOST_BATCHES = 16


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
        self.aides: list[Any] = []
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

    def reschedule(self) -> None:
        """Call it when time has gone back."""
        self.env = simpy.Environment(self.now)
        for timer in self.timers:
            timer.reschedule()

    def forget(self, ranks: Ints, alive: Mask) -> None:
        """The processes of these ranks are gone, and with them their timers."""
        if self.last_thaw:
            self.frozen_until[~alive] = 0
        for timer in self.timers:
            if timer.is_armed:
                timer.forget(ranks, alive)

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
        self.due = uniform(size, NEVER)
        """Most timers are never set, so it takes memory only from the first time."""
        self._clock = clock
        self._on_expiry = on_expiry
        self.owners = owners
        # Within a phase, timers ring in the order in which they were made.
        self._priority = EventPriority(phase * 2**32 + next(clock.serial))
        self._once = False
        self._alarm_at = NEVER
        self._batches: tuple[tuple[int, Ints], ...] | None = ()
        """All that may be set, if it was set to a few times. That saves searching `due`."""
        self._most_batches = _MOST_BATCHES if size >= MANY else 1
        self._few: Ints | None = NOBODY
        """In order, all that may be set, as long as they are few. That saves a search too."""
        self._finder = None if owners is None else Finder(owners, clock.frozen_until.size)
        self._may_serve_the_dead = False
        """Whether a deadline has been set since those of the dead were last cleared."""
        clock.timers.append(self)

    @property
    def is_armed(self) -> bool:
        return self._alarm_at < NEVER

    @property
    def is_used(self) -> bool:
        return self.due.flags.writeable

    def set(self, which: Ints, due: int | Ints) -> None:
        if which.size:
            self._write(which, due)
            batches, self._batches = self._batches, None
            if batches is not None and len(batches) < self._most_batches and isinstance(due, int):
                self._batches = (*batches, (due, which))
            if (few := self._few) is not None:
                is_sparse = are_few(few.size + which.size, self.due.size)
                self._few = unique(np.concatenate((few, which))) if is_sparse else None
            self._may_serve_the_dead = True
            self._arm(due if isinstance(due, int) else least(due))

    def set_once(self, due: int) -> None:
        """Sets all the deadlines. The clock forgets the timer when they have passed."""
        self._once = True
        self.set(np.arange(self.due.size), due)

    def hasten(self, which: Ints, due: int | Ints) -> None:
        """Sets the deadlines, but for those that are earlier already."""
        self.set(which, np.minimum(self.due[which], due))

    def clear(self, which: Ints) -> None:
        if self.is_used and which.size:
            write(self.due, which, NEVER)

    def forget(self, ranks: Ints, alive: Mask) -> None:
        """Clears the deadlines of all owners that are gone, of which `ranks` are the latest."""
        if self.owners is None or self._finder is None:
            return
        if self._may_serve_the_dead:
            self._may_serve_the_dead = False
            self.clear((~alive).take(self.owners).nonzero()[0])
        else:
            self.clear(self._finder.places_of(ranks))

    def retire(self) -> None:
        """Frees its memory. Call it when no deadline is set."""
        self.due, self._alarm_at, self._batches = uniform(self.due.size, NEVER), NEVER, ()

    def rearm(self) -> None:
        """Call it after moving deadlines in `due`."""
        due = self.due
        if (few := self._few) is not None:
            self._few = few = few[due[few] < NEVER]
            due = due[few]
        earliest = least(due) if due.size else NEVER
        self._batches = None
        if earliest >= NEVER:
            self._batches, self._few = (), NOBODY
        self._arm(earliest)

    def reschedule(self) -> None:
        """Its alarm was lost with the clock's environment."""
        if self.is_armed:
            _Alarm(self._clock.env, self._alarm_at, self._priority, self._ring)

    def _write(self, which: Ints, due: int | Ints) -> None:
        self.due = writable(self.due)
        write(self.due, which, due)

    def _take_due(self, now: int) -> Ints:
        """In order, those whose time has come."""
        maybe = self._few
        if (batches := self._batches) is not None:
            self._batches = tuple(each for each in batches if each[0] > now)
            come = [which for due, which in batches if due <= now]
            is_plain = len(come) == 1 and rises(come[0])
            maybe = come[0] if is_plain else unique(np.concatenate((NOBODY, *come)))
        if maybe is None:
            return (self.due <= now).nonzero()[0]
        return keep(maybe, read(self.due, maybe) <= now)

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
        expired = self._take_due(now)
        if self.owners is not None and clock.last_thaw > now:
            self._batches = None
            thaw = clock.frozen_until[self.owners[expired]]
            self.due[expired] = thaw
            expired = expired[thaw <= now]
        if expired.size:
            if now > END_OF_TIME:
                raise ScenarioError("the job runs for over 100 years. Shorten it, or set horizon.")
            write(self.due, expired, NEVER)
            clock.now = now
            clock.firings += 1
            self._on_expiry(expired)
        if self._batches is None:
            self.rearm()
        elif self._batches:
            self._arm(min(due for due, _ in self._batches))
        else:
            self._few = NOBODY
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
