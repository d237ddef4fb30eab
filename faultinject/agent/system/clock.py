"""A process's side of fast-forward. Without it, nothing here has any effect."""

from __future__ import annotations

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator
from math import inf
from typing import Any

from ...protocol.clock import CLOCK_VARIABLE, NEVER, SECOND

_library: Any = None


def join() -> None:
    """A process that was started afresh is on the clock already, and a warm fork is not."""
    global _library
    # PyDLL keeps the GIL, which these brief calls have no reason to give up.
    libc = ctypes.PyDLL(None)
    if CLOCK_VARIABLE in os.environ and hasattr(libc, "hangsim_join"):
        libc.hangsim_join(os.fsencode(os.environ[CLOCK_VARIABLE]))
        libc.hangsim_watch.argtypes, libc.hangsim_watch.restype = [ctypes.c_int64], ctypes.c_int64
        libc.hangsim_alarm.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
        libc.hangsim_alarm.restype = ctypes.c_bool
        _library = libc


@contextlib.contextmanager
def watching(until: float = inf) -> Iterator[None]:
    """Within it, this thread's short waits are only between looks at what others do.

    So while nothing stirs they may end late, though not after `until`, on the monotonic clock.
    """
    if _library is None:
        yield
        return
    earlier = _library.hangsim_watch(round(min(until * SECOND, NEVER)))
    try:
        yield
    finally:
        _library.hangsim_watch(earlier)


def pause(seconds: float, until: float = inf) -> None:
    """A `time.sleep` of a loop that is `watching`."""
    with watching(until):
        time.sleep(seconds)


def set_alarm(number: int, seconds: float) -> bool:
    """Has that signal sent after so long, or with 0 not at all. False if time is real."""
    length = round(min(seconds * SECOND, NEVER))
    return _library is not None and bool(_library.hangsim_alarm(number, length, 0))
