"""Faults of the rank's own process: it is late, stops, dies or leaves a step out."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time

from ...protocol import link
from ...protocol.plan import Strike
from .declaring import StruckRank, effect


class InjectedError(RuntimeError):
    """What the `error` fault raises."""

    __module__ = "builtins"

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # Whoever unpickles it, a launcher for one, may not have this class.
        return RuntimeError, self.args


@effect("delay", on_main_thread=True)
def delay(rank: StruckRank, strike: Strike, duration: float) -> None:
    with rank.calls.span("stall", rank.step(strike)):
        rank.damage.hold(duration)
        time.sleep(duration)


@effect("hang", on_main_thread=True)
def hang(rank: StruckRank, strike: Strike) -> None:
    with rank.calls.span("stall", rank.step(strike)), rank.calls.park():
        while True:
            time.sleep(3600)


@effect("freeze")
def freeze(rank: StruckRank, strike: Strike, duration: float | None) -> None:
    with rank.calls.span("stall", rank.step(strike)):
        # Beforehand, since at the thaw the main thread may run first.
        rank.damage.hold(duration or 0)
        link.ask(rank.plan.keeper_socket, "freeze", duration_s=duration)


@effect("kill")
def kill(rank: StruckRank, strike: Strike) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


@effect("exit", on_main_thread=True)
def exit_(rank: StruckRank, strike: Strike, code: int) -> None:
    rank.journal.write("quit", code=code)
    if threading.current_thread() is threading.main_thread():
        sys.exit(code)
    os._exit(code)


@effect("error", on_main_thread=True)
def error(rank: StruckRank, strike: Strike) -> None:
    injected = InjectedError(f"error injected by hangsim on rank {rank.identity.number}")
    rank.errors.report(injected)
    raise injected


@effect("skip")
def skip(rank: StruckRank, strike: Strike) -> None:
    rank.damage.skips_step = True
