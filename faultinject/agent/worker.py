"""The agent of a process that a rank has started: a DataLoader's worker, or a checkpoint's."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from typing import Any

from ..protocol import link
from ..protocol.plan import Plan
from ..protocol.record import CallRing, JournalWriter
from . import effects
from .schedule import Schedule
from .tracking.calls import CallTracker
from .tracking.damage import Damage, DeviceState
from .tracking.errors import ErrorReporter
from .tracking.groups import GroupTable
from .tracking.identity import Identity

#: The `Identity` of the rank that this process descends from.
RANK_VARIABLE = "HANGSIM_RANK"


class Worker:
    """Takes those of its rank's faults whose moment comes in this process."""

    #: None in any process that a rank did not start with multiprocessing.
    current: Worker | None = None

    def __init__(self, plan: Plan, identity: Identity) -> None:
        self.plan = plan
        self.damage = Damage()
        self._identity = identity
        self._stem = f"{plan.host}-{identity.pid}"
        self._journal = _FaultJournal(plan.path("ranks", f"{self._stem}.jsonl"))
        self.errors = ErrorReporter(self._journal)
        self.schedule = Schedule(plan, identity, lambda *given: effects.apply(self._struck, *given))

    @classmethod
    @contextlib.contextmanager
    def life(cls, plan: Plan | None) -> Iterator[None]:
        """Around all that a child of multiprocessing does."""
        if plan is None or RANK_VARIABLE not in os.environ:
            yield
            return
        cls.current = worker = cls(plan, Identity(**json.loads(os.environ[RANK_VARIABLE])))
        draft = plan.path("workers", worker._stem, f"{os.getpid()}.draft")
        stacks = draft.open("a")
        link.write_forced_stacks_to(stacks)
        # By this name the keeper knows whom it may signal, and that the pid is still ours.
        path = draft.rename(draft.with_suffix(f".{stacks.fileno()}"))
        try:
            yield
        finally:
            path.unlink(missing_ok=True)

    def reach(self, name: str) -> bool:
        """As for a rank."""
        self.schedule.reach(name)
        return self.damage.takes_step()

    @functools.cached_property
    def _struck(self) -> effects.StruckRank:
        ring = CallRing(self.plan.path("workers", f"{os.getpid()}.calls"), self._journal)
        return effects.StruckRank(
            plan=self.plan,
            identity=self._identity,
            journal=self._journal,
            errors=self.errors,
            calls=CallTracker(ring, self.errors),
            groups=GroupTable(self._journal, self._identity),
            damage=self.damage,
            device=DeviceState(),
        )


class _FaultJournal(JournalWriter):
    """A rank's journal in its worker's hands. The worker's errors and end are not the rank's."""

    def write(self, event: str, **fields: Any) -> None:
        if event in ("fault", "impossible", "note"):
            super().write(event, **fields, in_worker=True)
