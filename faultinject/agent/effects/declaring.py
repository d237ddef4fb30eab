"""How an effect is declared, what it is given, and how it is applied."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from ...protocol.plan import BackendName, Plan, Strike
from ...protocol.record import JournalWriter
from ..tracking import frames
from ..tracking.calls import CallTracker
from ..tracking.damage import Damage, DeviceState
from ..tracking.errors import ErrorReporter
from ..tracking.groups import GroupTable
from ..tracking.identity import Identity

#: Takes the `StruckRank`, the `Strike`, and by name each of the fault's own fields.
Act = Callable[..., None]
#: From a strike, what to ask the keeper for: its `do`, and that request's fields.
Errand = Callable[[Strike], dict[str, Any]]
#: What a fault may have to wait for, once its trigger has come.
Subject = Literal["write", "tensor"]


class Impossible(Exception):
    """This job turns out to be unable to have the fault. The text says why."""


@dataclass(frozen=True)
class StruckRank:
    """What a fault can touch of a rank: its state and its record, but no backend and no hook."""

    plan: Plan
    identity: Identity
    journal: JournalWriter
    errors: ErrorReporter
    calls: CallTracker
    groups: GroupTable
    damage: Damage
    device: DeviceState
    #: For a fault that `awaits` one: the `FileWrite` or the `Operand`.
    subject: Any = None

    def step(self, strike: Strike) -> str:
        """What the rank was about to do."""
        at = self.subject.step if self.subject else strike.at
        return self.calls.label or at or ""


@dataclass(frozen=True)
class FaultEffect:
    """A fault's real counterpart, and all that the rest of `faultinject` has to know of it."""

    act: Act
    #: It happens to the code that the rank is running, so a timer must interrupt that thread.
    on_main_thread: bool
    #: It can be done in a rank's worker. Any other needs the rank's own connections or device.
    in_workers: bool
    awaits: Subject | None
    #: The only backends that can have it, and what to tell whoever asks for another.
    backends: tuple[BackendName, ...] | None
    refusal: str
    #: One that `needs` it holds up packets. One that `prefers` it can do without, in-process.
    private_network: Literal["needs", "prefers"] | None
    #: Its `size` is a quota on /dev/shm.
    limits_shm: bool
    #: Ranks that seem idle under it may still be getting on, so the job is never called deadlocked.
    slows_transfers: bool
    #: A timer that only this fault makes expire, which a time scale must then keep apart too.
    trips: Literal["heartbeat", "ib_retry"] | None
    #: While it lasts, the rank's other timed faults cannot fire from within.
    stops_timers: bool
    #: How the keeper does it to such a rank, if it comes from outside the process.
    errand: Errand | None


#: By the fault's name in the scenario language.
EFFECTS: dict[str, FaultEffect] = {}


def effect(
    kind: str,
    *,
    on_main_thread: bool = False,
    in_workers: bool = False,
    awaits: Subject | None = None,
    backends: tuple[BackendName, ...] | None = None,
    refusal: str = "",
    private_network: Literal["needs", "prefers"] | None = None,
    limits_shm: bool = False,
    slows_transfers: bool = False,
    trips: Literal["heartbeat", "ib_retry"] | None = None,
    stops_timers: bool = False,
    errand: Errand | None = None,
) -> Callable[[Act], Act]:
    """Makes a function the effect of a fault. The options are the fields of `FaultEffect`."""

    def declare(act: Act) -> Act:
        EFFECTS[kind] = FaultEffect(
            act=act,
            on_main_thread=on_main_thread,
            in_workers=in_workers,
            awaits=awaits,
            backends=backends,
            refusal=refusal,
            private_network=private_network,
            limits_shm=limits_shm,
            slows_transfers=slows_transfers,
            trips=trips,
            stops_timers=stops_timers,
            errand=errand,
        )
        return act

    return declare


def apply(rank: StruckRank, strike: Strike, subject: Any = None) -> None:
    rank = replace(rank, subject=subject)
    rank.calls.sweep()
    stack, own = frames.of_main_thread(), frames.describe(frames.trail(sys._getframe()))
    chosen = EFFECTS[strike.kind]
    rank.journal.write("fault", index=strike.index, label=rank.step(strike), stack=stack, own=own)
    try:
        if rank.identity.is_worker and not chosen.in_workers:
            raise Impossible(
                "the function ran in a worker, and this fault strikes only a rank itself. "
                "Use at=dataloader"
            )
        chosen.act(rank, strike, **strike.parameters)
    except Impossible as reason:
        rank.journal.write("impossible", index=strike.index, reason=str(reason))
