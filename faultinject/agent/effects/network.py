"""Faults of a rank's connections: to its peers, or only to the store."""

from __future__ import annotations

import time

from ...protocol import link
from ...protocol.plan import Strike
from ..system import sockets
from .declaring import Impossible, StruckRank, effect
from .process import delay, hang


@effect("partition", private_network="needs", trips="ib_retry")
def partition(rank: StruckRank, strike: Strike, duration: float | None) -> None:
    now = time.monotonic()
    rank.damage.cut_off = (now, float("inf") if duration is None else now + duration)
    rank.journal.write("severed", store_only=False, duration_s=duration)
    _cut(rank, strike, duration_s=duration)


@effect("slow_link", private_network="needs", slows_transfers=True)
def slow_link(rank: StruckRank, strike: Strike, bandwidth: float) -> None:
    rank.journal.write("severed", store_only=False, duration_s=None)
    _cut(rank, strike, bytes_per_s=bandwidth)


@effect("store_loss", private_network="prefers")
def store_loss(rank: StruckRank, strike: Strike) -> None:
    plan, port = rank.plan, _store_port(rank)
    rank.journal.write("severed", store_only=True, duration_s=None)
    if not port:
        rank.damage.store_detour = ("127.0.0.1", sockets.closed_port())
    elif not plan.private_network or "error" in link.ask(plan.keeper_socket, "reset", port=port):
        rank.journal.note(
            "store_loss was done in-process, by shutting the rank's store connections."
        )
        sockets.shut(port)


@effect("store_stall", private_network="prefers")
def store_stall(rank: StruckRank, strike: Strike, duration: float | None) -> None:
    port = _store_port(rank)
    rank.journal.write("severed", store_only=True, duration_s=duration)
    if rank.plan.private_network:
        _cut(rank, strike, duration_s=duration, port=port)
        return
    rank.journal.note(
        "store_stall was done in-process, by a relay in the rank's store connections."
    )
    if port:
        sockets.stall(port, duration)
    # There is no connection yet: the rank waits as it would for a first answer.
    elif duration is None:
        hang(rank, strike)
    else:
        delay(rank, strike, duration)


def _cut(
    rank: StruckRank,
    strike: Strike,
    *,
    duration_s: float | None = None,
    bytes_per_s: float = 0,
    port: int | None = None,
) -> None:
    """Has the keeper drop the rank's packets, or with a rate throttle them."""
    reply = link.ask(
        rank.plan.keeper_socket,
        "cut",
        index=strike.index,
        duration_s=duration_s,
        bytes_per_s=bytes_per_s,
        port=port,
    )
    if "error" in reply:
        raise Impossible(reply["error"])
    rank.damage.store_detour = (reply["address"], None)


def _store_port(rank: StruckRank) -> int:
    """0 before the rank has a store."""
    if rank.groups.store_port is None and rank.groups:
        raise Impossible("the job's store is not a TCPStore, so it has no connection to break")
    return rank.groups.store_port or 0
