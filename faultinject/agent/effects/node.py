"""What a scheduler, or a failing machine, does to a rank and to those on its node."""

from __future__ import annotations

import signal
from typing import Any

from ...protocol import link
from ...protocol.plan import Strike
from .declaring import Impossible, StruckRank, effect


@effect("signal", in_workers=True)
def signal_(rank: StruckRank, strike: Strike, name: str, grace: float | None, to: str) -> None:
    number = signal.Signals[f"SIG{name}"]
    _ask(rank, "preempt", index=strike.index, number=number, grace_s=grace, to=to)


@effect("node_loss", in_workers=True)
def node_loss(rank: StruckRank, strike: Strike) -> None:
    _ask(rank, "lose_node")


def _ask(rank: StruckRank, do: str, **fields: Any) -> None:
    reply = link.ask(rank.plan.keeper_socket, do, pid=rank.identity.pid, **fields)
    if "error" in reply:
        raise Impossible(reply["error"])
