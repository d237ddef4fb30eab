"""The keeper's side of the shared file: the waits that threads publish, and the jumps."""

import ctypes
import os
import signal
import time
from typing import NamedTuple

from ...protocol.clock import FIRST_JUMP, FIRST_SLOT, JUMP_WORDS, JUMPS, SLOT_WORDS, Word

_TID, _PID, _DEADLINE, _SIGNAL = 0, 1, 2, 6


class TimedWait(NamedTuple):
    """One slot: a thread's wait with a timeout, or a process's alarm. Times are nanoseconds."""

    at: int
    tid: int
    pid: int
    deadline: int
    length: int
    #: When it ends if it is left alone, on the real monotonic clock.
    wakes_at: int
    #: Until then its thread only watches for what others do, so it may end late. 0 if not.
    watches_until: int
    #: What an alarm sends, and how often. 0 for a thread's wait.
    signal: int
    interval: int


class Deadlines:
    """Reads the job's waits, ends them, and moves the clock that they are on."""

    def __init__(self, words: memoryview, stamp_path: str) -> None:
        """`stamp_path` is a file to ask the kernel for the time that it gives to files."""
        self._words = words
        self._stamp = os.open(stamp_path, os.O_CREAT | os.O_WRONLY, 0o600)
        self._tgkill = ctypes.CDLL(None).tgkill

    def now(self) -> int:
        return time.monotonic_ns() + self._words[Word.OFFSET]

    def waits(self) -> list[TimedWait]:
        end = FIRST_SLOT + self._words[Word.SLOTS_USED] * SLOT_WORDS
        words = self._words[FIRST_SLOT:end].tolist()
        return [
            TimedWait(FIRST_SLOT + at, *words[at : at + SLOT_WORDS])
            for at in range(0, len(words), SLOT_WORDS)
            if words[at + _DEADLINE]
        ]

    def end(self, wait: TimedWait) -> None:
        if not wait.signal:
            number = signal.SIGRTMAX - 2
        elif self._words[wait.at + _DEADLINE] == wait.deadline:
            number = wait.signal
            self._words[wait.at + _DEADLINE] = wait.interval and self.now() + wait.interval
        else:
            return
        if self._tgkill(wait.pid, wait.tid, number):
            self._release(wait.at)

    def release_dead(self) -> None:
        """A process that ends does not give its slots back."""
        words = self._words
        for at in range(FIRST_SLOT, FIRST_SLOT + words[Word.SLOTS_USED] * SLOT_WORDS, SLOT_WORDS):
            pid, tid = words[at + _PID], words[at + _TID]
            if pid and self._tgkill(pid, tid, 0) and words[at + _TID] == tid:
                self._release(at)

    def file_time(self) -> int:
        """From Linux 6.13, reading a file's time makes the next one exact, for all files."""
        os.fstat(self._stamp)
        os.utime(self._stamp)
        return os.fstat(self._stamp).st_mtime_ns

    def jump(self, by: int, file_time: int) -> None:
        """Files that the kernel stamps from `file_time` on get the new offset."""
        words = self._words
        made, offset = words[Word.JUMPS_MADE], words[Word.OFFSET] + by
        at = FIRST_JUMP + min(made, JUMPS - 1) * JUMP_WORDS
        words[at], words[at + 1] = file_time, offset
        words[Word.JUMPS_MADE] = min(made + 1, JUMPS)
        words[Word.OFFSET] = offset

    def _release(self, at: int) -> None:
        # The thread's id goes last, since a slot without one is free.
        for word in (_DEADLINE, _SIGNAL, _PID, _TID):
            self._words[at + word] = 0
