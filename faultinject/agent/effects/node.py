"""What a scheduler, or a failing machine, does to a rank and to those on its node."""

from __future__ import annotations

import signal
from typing import Any

from ...protocol import link
from ...protocol.plan import Strike
from .declaring import Impossible, StruckRank, effect


def _preemption(strike: Strike) -> dict[str, Any]:
    asked = strike.parameters
    return {
        "do": "preempt",
        "index": strike.index,
        "number": signal.Signals[f"SIG{asked['name']}"],
        "grace_s": asked["grace"],
        "to": asked["to"],
    }


def _loss(strike: Strike) -> dict[str, Any]:
    return {"do": "lose_node"}


@effect("signal", in_workers=True, errand=_preemption)
def signal_(rank: StruckRank, strike: Strike, name: str, grace: float | None, to: str) -> None:
    _ask(rank, _preemption(strike))


@effect("node_loss", in_workers=True, errand=_loss)
def node_loss(rank: StruckRank, strike: Strike) -> None:
    _ask(rank, _loss(strike))


def _ask(rank: StruckRank, errand: dict[str, Any]) -> None:
    reply = link.ask(rank.plan.keeper_socket, pid=rank.identity.pid, **errand)
    if "error" in reply:
        raise Impossible(reply["error"])
