"""What torch's C++ threads do past Python: write to the log, and abort the process."""

from __future__ import annotations

import ctypes
import datetime
import os
import resource
import signal
import struct
import time
from typing import Any, NoReturn

from . import clock


def log(rank: int, line: int, text: str) -> None:
    """An error of ProcessGroupNCCL's. `line` is that of torch's source, which its log names."""
    if text:
        stamp = f"{datetime.datetime.now():E%m%d %H:%M:%S.%f}000"
        os.write(2, f"[rank{rank}]:[{stamp} ProcessGroupNCCL.cpp:{line}] {text}\n".encode())


def abort(last_words: str) -> NoReturn:
    os.write(2, f"{last_words}\n".encode())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


class AbortTimer:
    """A POSIX timer that raises SIGABRT, or under fast-forward one on the job's clock."""

    def __init__(self) -> None:
        self._libc: Any = ctypes.CDLL(None)
        if not hasattr(self._libc, "timer_create"):
            self._libc = ctypes.CDLL("librt.so.1")
        self._id = ctypes.c_void_p()
        event = struct.pack("Pii", 0, signal.SIGABRT, 0).ljust(64, b"\0")
        self._exists = (
            self._libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._id)) == 0
        )

    def set(self, seconds: float) -> None:
        """0 disarms it."""
        if not clock.set_alarm(signal.SIGABRT, seconds) and self._exists:
            once = struct.pack("4l", 0, 0, int(seconds), int(seconds % 1 * 1e9))
            self._libc.timer_settime(self._id, 0, once, None)
