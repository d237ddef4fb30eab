"""What each fault does to a rank. A new fault is a function here and a line in `_EFFECTS`."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..protocol.plan import Strike
from .backend import Impossible
from .system import shm, sockets

if TYPE_CHECKING:
    from .rank import Rank


class InjectedError(RuntimeError):
    """What the `error` fault raises."""

    __module__ = "builtins"

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # Whoever unpickles it, a launcher for one, may not have this class.
        return RuntimeError, self.args


def apply(rank: Rank, strike: Strike) -> None:
    rank.calls.sweep()
    rank.journal.write("fault", index=strike.index, label=_step(rank, strike), stack=rank.stack())
    try:
        _EFFECTS[strike.kind](rank, strike)
    except Impossible as reason:
        rank.journal.write("impossible", index=strike.index, reason=str(reason))


def _step(rank: Rank, strike: Strike) -> str:
    """What the rank was about to do."""
    return rank.calls.label or strike.at or ""


def _delay(rank: Rank, strike: Strike) -> None:
    with rank.calls.span("stall", _step(rank, strike)):
        time.sleep(strike.duration_s or 0)


def _hang(rank: Rank, strike: Strike) -> None:
    with rank.calls.span("stall", _step(rank, strike)), rank.park():
        while True:
            time.sleep(3600)


def _freeze(rank: Rank, strike: Strike) -> None:
    with rank.calls.span("stall", _step(rank, strike)):
        rank.ask_keeper("freeze", duration_s=strike.duration_s)


def _kill(rank: Rank, strike: Strike) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def _exit(rank: Rank, strike: Strike) -> None:
    rank.journal.write("quit", code=strike.code)
    if threading.current_thread() is threading.main_thread():
        sys.exit(strike.code)
    os._exit(strike.code)


def _error(rank: Rank, strike: Strike) -> None:
    error = InjectedError(f"error injected by hangsim on rank {rank.number}")
    rank.report(error)
    raise error


def _skip(rank: Rank, strike: Strike) -> None:
    rank.skipping = True


def _device(rank: Rank, strike: Strike) -> None:
    try:
        rank.backend.strike(strike)
    except RuntimeError as error:
        rank.report(error)
        raise


def _shm_quota(rank: Rank, strike: Strike) -> None:
    node = rank.plan.node_of(rank.first_number)
    if rank.plan.private_shm:
        rank.ask_keeper("resize_shm", node=node, size_bytes=strike.size_bytes)
    else:
        shm.set_quota(rank.plan, node, strike.size_bytes)


def _cut(rank: Rank, strike: Strike, store_port: int | None = None) -> None:
    if strike.kind == "partition":
        rank.cut_off = (time.monotonic(), time.monotonic() + (strike.duration_s or float("inf")))
    if store_port is None:
        rank.journal.write("severed", store_only=False, duration_s=strike.duration_s)
    reply = rank.ask_keeper(
        "cut",
        index=strike.index,
        duration_s=strike.duration_s,
        bytes_per_s=strike.bytes_per_s,
        port=store_port,
    )
    if "error" in reply:
        raise Impossible(reply["error"])
    rank.store_detour = (reply["address"], None)


def _store_loss(rank: Rank, strike: Strike) -> None:
    port = _store_port(rank)
    rank.journal.write("severed", store_only=True, duration_s=None)
    if not port:
        rank.store_detour = ("127.0.0.1", sockets.closed_port())
    elif not rank.plan.private_network or "error" in rank.ask_keeper("reset", port=port):
        rank.note("store_loss was done in-process, by shutting the rank's store connections.")
        sockets.shut(port)


def _store_stall(rank: Rank, strike: Strike) -> None:
    port = _store_port(rank)
    rank.journal.write("severed", store_only=True, duration_s=strike.duration_s)
    if rank.plan.private_network:
        _cut(rank, strike, port)
        return
    rank.note("store_stall was done in-process, by a relay in the rank's store connections.")
    if port:
        sockets.stall(port, strike.duration_s)
    else:
        # There is no connection yet: the rank waits as it would for a first answer.
        (_hang if strike.duration_s is None else _delay)(rank, strike)


def _store_port(rank: Rank) -> int:
    """0 before the rank has a store."""
    if rank.store_port is None and rank.groups:
        raise Impossible("the job's store is not a TCPStore, so it has no connection to break")
    return rank.store_port or 0


_EFFECTS: dict[str, Callable[[Rank, Strike], None]] = {
    "delay": _delay,
    "hang": _hang,
    "freeze": _freeze,
    "kill": _kill,
    "exit": _exit,
    "error": _error,
    "skip": _skip,
    "oom": _device,
    "cuda_error": _device,
    "kernel_hang": _device,
    "watchdog_stall": _device,
    "shm_quota": _shm_quota,
    "partition": _cut,
    "slow_link": _cut,
    "store_loss": _store_loss,
    "store_stall": _store_stall,
}
