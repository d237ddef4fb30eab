"""Faults of the rank's own process: it is late, stops, dies or leaves a step out."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import struct
import sys
import threading
import time

from ...protocol import link
from ...protocol.plan import Strike
from ..system import gil
from .declaring import StruckRank, effect


class InjectedError(RuntimeError):
    """What the `error` fault raises."""

    __module__ = "builtins"

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # Whoever unpickles it, a launcher for one, may not have this class.
        return RuntimeError, self.args


@effect("delay", on_main_thread=True, in_workers=True)
def delay(rank: StruckRank, strike: Strike, duration: float) -> None:
    with rank.calls.span("stall", rank.step(strike)):
        rank.damage.hold(duration)
        time.sleep(duration)


@effect("hang", on_main_thread=True, in_workers=True)
def hang(rank: StruckRank, strike: Strike) -> None:
    with rank.calls.span("stall", rank.step(strike)), rank.calls.park():
        while True:
            signal.pause()


@effect("hold_gil", on_main_thread=True, in_workers=True, stops_timers=True)
def hold_gil(rank: StruckRank, strike: Strike, duration: float | None) -> None:
    with rank.calls.span("stall", rank.step(strike)), contextlib.ExitStack() as hold:
        if duration is None:
            hold.enter_context(rank.calls.park())
        else:
            rank.damage.hold(duration)
        if gil.can_stop_threads():
            hold.enter_context(gil.held())
            _wait_in_c(ctypes.CDLL(None), duration)
        else:
            rank.journal.write("gil_held", duration_s=duration)
            _wait_in_c(ctypes.PyDLL(None), duration)  # Calls through a PyDLL keep the GIL.


def _wait_in_c(libc: ctypes.CDLL, duration_s: float | None) -> None:
    """On a condition that nobody signals: unlike a sleep, that outlasts handled signals."""
    condition, mutex = ctypes.create_string_buffer(128), ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(mutex)
    while duration_s is None:
        libc.pthread_cond_wait(condition, mutex)
    until = struct.pack("2l", *divmod(time.time_ns() + int(duration_s * 1e9), 10**9))
    while not libc.pthread_cond_timedwait(condition, mutex, ctypes.create_string_buffer(until)):
        pass


@effect("freeze", in_workers=True, stops_timers=True)
def freeze(rank: StruckRank, strike: Strike, duration: float | None) -> None:
    with rank.calls.span("stall", rank.step(strike)):
        # Beforehand, since at the thaw the main thread may run first.
        rank.damage.hold(duration or 0)
        link.ask(rank.plan.keeper_socket, "freeze", duration_s=duration)


@effect("kill", in_workers=True, errand=lambda strike: {"do": "kill"})
def kill(rank: StruckRank, strike: Strike) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


@effect("exit", on_main_thread=True, in_workers=True)
def exit_(rank: StruckRank, strike: Strike, code: int) -> None:
    rank.journal.write("quit", code=code)
    if threading.current_thread() is threading.main_thread():
        sys.exit(code)
    os._exit(code)


@effect("error", on_main_thread=True, in_workers=True)
def error(rank: StruckRank, strike: Strike) -> None:
    # A worker sends its rank the error's class, which must be one that pickle can find.
    kind = RuntimeError if rank.identity.is_worker else InjectedError
    injected = kind(f"error injected by hangsim on rank {rank.identity.number}")
    rank.errors.report(injected)
    raise injected


@effect("skip", in_workers=True)
def skip(rank: StruckRank, strike: Strike) -> None:
    rank.damage.skips_step = True
