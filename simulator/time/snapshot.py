"""Finds out whether the whole job is as it was a while ago, and if so moves it on."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Ints, Mask, is_uniform
from .clock import END_OF_TIME, NEVER, Clock
from .state import Counts, Moments

_LARGE = 4096

Copy = bytes | tuple[int, Any]
"""An array's contents: its bytes, or its size and its one value."""
Rise = Ints | Mask
"""Of counts. Of times, only which of them move, to save memory: those move by the period."""


@dataclass(frozen=True)
class Repetition:
    """The job will go through the same `period` so many more `times`."""

    period: int
    times: int
    rises: list[tuple[Ints, Rise]]
    """Each array that moves on, and by how much in one period."""

    def rise_of(self, values: Ints) -> Rise:
        return next(rise for moving, rise in self.rises if moving is values)

    def skip(self, clock: Clock) -> None:
        """The clock itself stays: the next timer to ring is the first after the skipped time."""
        for values, rise in self.rises:
            unit = self.period if rise.dtype == np.bool_ else 1
            np.add(values, rise * (self.times * unit), out=values)
        moved = {id(values) for values, _ in self.rises}
        for timer in clock.timers:
            if id(timer.due) in moved:
                timer.rearm()
        clock.skips += 1


class Snapshot:
    """All the state of a job at one instant."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._at = clock.now
        self._timers = list(clock.timers)
        moving = list(self._moving())
        self._moving_copies = [_copy(each.values) for each in moving]
        self._fixed_copies = list(self._fixed(moving))

    def repetition(self) -> Repetition | None:
        """How the job repeats what it has done since, up to the next thing that is new."""
        clock = self._clock
        if clock.timers != self._timers:
            return None
        period, times = clock.now - self._at, NEVER
        moving, rises = [], {}
        for each, old in zip(self._moving(), self._moving_copies, strict=True):
            moving.append(each)
            periods_left = each.periods_left if isinstance(each, Counts) else None
            if not periods_left and _copy(each.values) == old:
                continue
            rise = _rise(each.values, old)
            if rise is None:
                return None
            if isinstance(each, Moments) and not ((rise == 0) | (rise == period)).all():
                return None
            if periods_left:
                times = min(times, periods_left(rise))
            rises[id(each.values)] = each.values, rise != 0 if isinstance(each, Moments) else rise
        if period:
            times = min(times, (self._next_news(rises, period) - clock.now - 1) // period)
        if times < 1 or not all(map(_same, zip_longest(self._fixed(moving), self._fixed_copies))):
            return None
        return Repetition(period, times, list(rises.values()))

    def _next_news(self, rises: dict[int, tuple[Ints, Rise]], period: int) -> int:
        """When the first deadline that has stood still falls due."""
        news = min(self._clock.horizon, END_OF_TIME + period)
        for timer in self._clock.timers:
            if timer.is_armed:
                _, rise = rises.get(id(timer.due), (None, None))
                still = timer.due if rise is None else timer.due[rise == 0]
                news = min(news, int(still.min(initial=NEVER)))
        return news

    def _moving(self) -> Iterator[Moments | Counts]:
        for timer in self._clock.timers:
            yield Moments(timer.due)
        for part in self._clock.parts:
            yield from part.moving()

    def _fixed(self, moving: list[Moments | Counts]) -> Iterator[object]:
        """What must come back to the same values."""
        excepted = {id(each.values) for each in moving}
        for part in self._clock.parts:
            yield from _contents(vars(part), excepted)


def _contents(holder: dict[Any, Any], excepted: set[int]) -> Iterator[object]:
    yield len(holder)
    for value in holder.values():
        if isinstance(value, np.ndarray):
            if value.flags.writeable and id(value) not in excepted:
                yield _copy(value)
        elif isinstance(value, dict):
            yield from _contents(value, excepted)
        else:
            yield len(value) if isinstance(value, list | set) else value


def _copy(values: NDArray[Any]) -> Copy:
    # Most facts are the same for every rank, and copies of them would double a large job's memory.
    if values.size > _LARGE and (is_uniform(values) or (values == values.flat[0]).all()):
        return values.size, values.flat[0].item()
    return values.tobytes()


def _rise(values: Ints, old: Copy) -> Ints | None:
    """None if the array has grown."""
    size, before = (len(old) // 8, np.frombuffer(old, np.int64)) if isinstance(old, bytes) else old
    return (values.ravel() - before).reshape(values.shape) if size == values.size else None


def _same(pair: tuple[object, object]) -> bool:
    now, old = pair
    return now is old or (isinstance(now, int | float | str | bytes | tuple) and now == old)
