"""Keeps count of what has held the clock to real speed, for the Run to say."""

import contextlib
import time
from collections import Counter
from pathlib import Path
from typing import Any

from ...protocol.clock import SECOND, JobClock
from .idleness import Hold
from .threads import JobThread

#: A thread that has used more CPU than this, in ticks of 10 ms, has done more than wake up.
_WORK_TICKS = 1
#: A shorter spell is not worth a word.
_NOTABLE = SECOND
_MOST_SPELLS = 1000

#: The kind, the process, the thread and the detail of a `Hold`.
_Key = tuple[str, int, int, str]


class HoldLog:
    """A *spell* lasts until the job is next idle, or makes a call."""

    def __init__(self, clock: JobClock) -> None:
        self._clock = clock
        self._past: list[tuple[Any, ...]] = []
        self._spell: Counter[_Key] = Counter()
        #: Of the threads that are worth a word. They may be gone by the end of the spell.
        self._names: dict[_Key, str] = {}
        self._ticks: dict[JobThread, int] = {}
        #: When each wait of this spell was first seen.
        self._first_seen: dict[_Key, int] = {}
        self._began = self._noted = time.monotonic_ns()

    def note(self, hold: Hold) -> bool:
        """True if its thread is at work."""
        thread, now = hold.thread, time.monotonic_ns()
        ids = (thread.pid, thread.tid) if thread else (0, 0)
        if hold.kind != "change":
            key = (hold.kind, *ids, hold.detail)
            self._spell[key] += now - self._noted
            if hold.kind in ("outside", "timer"):
                # It went on during the looks that first found some other thread running.
                self._spell[key] = now - self._first_seen.setdefault(key, self._noted)
            self._noted = now
            if self._spell[key] >= _NOTABLE and key not in self._names:
                self._names[key] = _thread_name(*ids)
        if thread is None or hold.kind != "running":
            return False
        return thread.cpu_ticks - self._ticks.setdefault(thread, thread.cpu_ticks) > _WORK_TICKS

    def end(self) -> None:
        if self._spell:
            self._past += self._notable(is_current=False)
            del self._past[:-_MOST_SPELLS]
            self._spell.clear()
            self._names.clear()
            self._ticks.clear()
            self._first_seen.clear()
        self._began = self._noted = time.monotonic_ns()

    def rows(self) -> list[tuple[Any, ...]]:
        """As the evidence's `ClockHold` reads them."""
        return self._past + self._notable(is_current=True)

    def _notable(self, is_current: bool) -> list[tuple[Any, ...]]:
        since = self._clock.time() - (self._noted - self._began) / SECOND
        return [
            (*key, name, since, self._spell[key] / SECOND, is_current)
            for key, name in self._names.items()
        ]


def _thread_name(pid: int, tid: int) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/task/{tid}/comm").read_text(errors="replace").strip()
    return ""
