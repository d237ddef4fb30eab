"""The clock that a fast-forwarded job shares: the real one, plus an offset in a mapped file.

The keeper raises the offset. The job's processes read it through `keeper/clock/preload.c`, which
states the same layout. The keeper and the supervisor stay on real time, and read it here.
"""

from __future__ import annotations

import enum
import mmap
import time
from math import inf
from pathlib import Path

#: The path of the file. A process that starts with it joins the clock.
CLOCK_VARIABLE = "HANGSIM_CLOCK"
SECOND = 1_000_000_000
NEVER = 4 * SECOND * SECOND

SLOTS, SLOT_WORDS = 8192, 8
JUMPS, JUMP_WORDS = 1 << 22, 2


class Word(enum.IntEnum):
    """The file's first words. Times are nanoseconds on the job's monotonic clock."""

    OFFSET = 0
    #: When the threads that only watch are next woken.
    NEXT_ROUND = 1
    SLOTS_USED = 2
    JUMPS_MADE = 3
    #: Changes whenever a rank makes a call.
    CALLS = 4
    #: How often the keeper has asked the supervisor to look at the job, and the latest answered.
    ASKED = 5
    ANSWERED = 6
    #: The supervisor's next deadline, which no jump passes.
    SUPERVISOR_ALARM = 7


FIRST_SLOT = len(Word)
FIRST_JUMP = FIRST_SLOT + SLOTS * SLOT_WORDS


def create(path: Path) -> None:
    """Only the pages that are written take any room."""
    with path.open("xb") as file:
        file.truncate(8 * (FIRST_JUMP + JUMPS * JUMP_WORDS))


def words_of(path: str | None) -> memoryview:
    """Without a file, those of a clock that never jumps."""
    if path is None:
        return memoryview(bytearray(8 * FIRST_SLOT)).cast("q")
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


class JobClock:
    """The job's `time.time()`, for a process that acts on the job from outside."""

    def __init__(self, path: str | None = None) -> None:
        self.words = words_of(path)
        self._alarm = inf

    @property
    def skipped_s(self) -> float:
        return self.words[Word.OFFSET] / SECOND

    def time(self) -> float:
        return time.time() + self.skipped_s

    def is_past(self, deadline: float) -> bool:
        """A deadline must be tested in this way, so that no jump goes beyond it."""
        if self.time() >= deadline:
            return True
        self._alarm = min(self._alarm, deadline)
        return False

    def take_alarm(self) -> int:
        """The nearest deadline that was tested since the last time, on the monotonic clock."""
        alarm, self._alarm = self._alarm, inf
        left_s = min(alarm - time.time(), NEVER / SECOND)
        return time.monotonic_ns() + round((left_s + 0.001) * SECOND)
