"""The agent of one rank: it makes the parts, and hands each the others that it uses."""

from __future__ import annotations

import atexit
import faulthandler
import functools
import json
import os
import signal
import sysconfig
import threading
from typing import Any

from ..protocol import link
from ..protocol.plan import Plan
from ..protocol.record import CallRing, JournalWriter
from . import effects
from .backend import CollectiveBackend, StockBackend
from .lifeline import Lifeline, StackSampler
from .schedule import Schedule
from .system.patching import Original, wrap
from .tracking.calls import CallTracker
from .tracking.damage import Damage, DeviceState
from .tracking.errors import ErrorReporter
from .tracking.groups import GroupTable
from .tracking.identity import Identity
from .tracking.sites import SitedRing
from .tracking.timeouts import TimeoutLog
from .worker import RANK_VARIABLE

#: As this process's frames spell it, so links are not followed. It tells them from the user's.
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class Rank:
    """A process that calls `init_process_group`, or that a launcher started to do so."""

    #: The agent of this process. None in a launcher, a DataLoader worker or any other child.
    current: Rank | None = None

    def __init__(self, plan: Plan, number: int, world_size: int) -> None:
        stem = f"{plan.host}-{os.getpid()}"
        attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        self.plan = plan
        self.identity = Identity(number, world_size, attempt, first_number=number)
        self.journal = journal = JournalWriter(plan.path("ranks", f"{stem}.jsonl"))
        self.errors = ErrorReporter(journal)
        ring_type = SitedRing if plan.is_recorded else CallRing
        ring = ring_type(plan.path("ranks", f"{stem}.calls"), journal)
        self.calls = CallTracker(ring, self.errors)
        self.groups = GroupTable(journal, self.identity)
        self.timeouts = TimeoutLog(journal, plan.cap_s)
        self.damage = Damage()
        self.device = DeviceState(is_emulated=plan.backend == "nccl-emulated")
        self.backend: CollectiveBackend = StockBackend(
            plan.gpus, self.identity, journal, self.calls, self.groups, self.device
        )
        self.schedule = self._schedule()
        self._idle_in: int | None = None
        self._sampler = StackSampler(ring, journal)
        self._stacks = plan.path("ranks", f"{stem}.stacks").open("w")
        link.write_forced_stacks_to(self._stacks)
        wrap(signal, "signal", _spare_stack_signal)
        # Linux hands it to the main thread. Reading the others as they run can crash the process,
        # which would then seem to have died by itself.
        faulthandler.register(signal.SIGTERM, self._stacks, all_threads=False, chain=True)
        self.journal.write(
            "start",
            host=plan.host,
            pid=os.getpid(),
            parent=os.getppid(),
            rank=number,
            world_size=world_size,
            main_thread=threading.main_thread().ident,
            stdlib=sysconfig.get_path("stdlib"),
            package=_PACKAGE,
            under_torchrun="TORCHELASTIC_RUN_ID" in os.environ,
        )
        self._lifeline = Lifeline(plan.keeper_socket, stem, journal, self._look_around)
        atexit.register(self.leave)
        Rank.current = self

    def identify(self, number: int, world_size: int) -> None:
        """Corrects the guess that was made from the environment."""
        identity = self.identity
        identity.number, identity.world_size = number, world_size
        if world_size <= identity.first_world_size:
            return
        if number != identity.first_number:
            identity.first_number = number
            self.schedule = self._schedule()
        self.journal.write("rank", rank=number, world_size=world_size)

    def reach(self, op: str, members: list[int] | None = None) -> bool:
        """A script is about to call `op`. False if a fault makes it leave the call out."""
        if self.plan.scripted:
            return True
        self.schedule.reach(op, members)
        return not self.damage.skips_step or self.takes_step()

    def takes_step(self) -> bool:
        return self.damage.takes_step()

    def leave(self) -> None:
        """The process is about to end of its own accord."""
        if Rank.current is not self or self._lifeline.is_closed:
            return
        self.journal.write("leaving")
        self.calls.sweep()
        self.backend.close()
        self._lifeline.close()

    def _schedule(self) -> Schedule:
        struck = effects.StruckRank(
            plan=self.plan,
            identity=self.identity,
            journal=self.journal,
            errors=self.errors,
            calls=self.calls,
            groups=self.groups,
            damage=self.damage,
            device=self.device,
        )
        strike = functools.partial(effects.apply, struck)
        os.environ[RANK_VARIABLE] = json.dumps(vars(self.identity))
        return Schedule(self.plan, self.identity, strike)

    def _look_around(self) -> None:
        self.calls.sweep()
        if self.plan.scripted:
            self._report_idleness()
        if self.plan.is_recorded:
            self._sampler.look()

    def _report_idleness(self) -> None:
        is_idle = self.calls.parked and not self.schedule.timers and self.backend.is_idle()
        call = self.calls.ring.latest if is_idle else None
        if call != self._idle_in:
            self._idle_in = call
            self.journal.write("idle", idle=call is not None)


def _spare_stack_signal(original: Original, signalnum: int, handler: Any) -> Any:
    """Lightning puts back every handler that Python knew of, and so would make this one fatal."""
    if signalnum == link.stack_signal() and handler == signal.SIG_DFL:
        return signal.SIG_DFL
    return original(signalnum, handler)
