"""Decides when a rank's faults strike."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from ..protocol import link
from ..protocol.plan import Plan, Strike
from .effects import EFFECTS
from .effects.declaring import Subject
from .tracking.identity import Identity
from .tracking.survey import survey

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class Schedule:
    """One rank's faults, with the counts of calls and the timers that trigger them."""

    def __init__(
        self, plan: Plan, identity: Identity, strike: Callable[[Strike, Any], None]
    ) -> None:
        self._plan = plan
        self._rank = rank = identity.first_number
        self._stem = f"{plan.host}-{identity.pid}"
        self._strike = strike
        self._mine = [each for each in plan.strikes if each.ranks is None or rank in each.ranks]
        if any(each.attempt for each in self._mine):
            attempt = _attempt(plan, identity)
            self._mine = [each for each in self._mine if each.attempt in (None, attempt)]
        self._by_step: dict[str, list[Strike]] = {}
        for each in self._mine:
            if each.at is not None:
                self._by_step.setdefault(each.at, []).append(each)
        self._seen = {each.index: 0 for each in self._mine}
        self._optimizer_steps = 0
        self._started = False
        self._due: list[Strike] = []
        #: The faults that the keeper could do as well, with when each is due, until one of us has.
        self._errands: dict[int, float] = {}
        self._counters: dict[int, int] = {}
        #: The faults whose trigger has come, and that wait for something to strike.
        self.waiting: dict[Subject, list[Strike]] = {"write": [], "tensor": []}
        #: How many faults still wait for their time.
        self.timers = 0

    def start(self, origin: float) -> None:
        """Starts the clock of `after`, and strikes with the faults that have no trigger."""
        if self._started:
            return
        self._started = True
        timed = [each for each in self._mine if each.after_s is not None]
        if any(EFFECTS[each.kind].on_main_thread for each in timed) and _on_main_thread():
            signal.signal(_interrupt(), self._on_interrupt)
        due = {each.index: origin + (each.after_s or 0) for each in timed}
        self._errands = {each.index: due[each.index] for each in timed if EFFECTS[each.kind].errand}
        for each in timed:
            self.timers += 1
            timer = threading.Timer(due[each.index] - time.time(), self._ring, [each])
            timer.name, timer.daemon = "hangsim-timer", True
            timer.start()
        for each in self._mine:
            if each.from_start:
                self.fire(each)

    def reach(self, name: str, group: list[int] | None = None) -> None:
        """The rank is about to take a step of this name."""
        if self._due or name in self._by_step or survey.folder:
            for each in self.count(name, group):
                self.fire(each)

    def count(self, name: str, group: list[int] | None = None) -> list[Strike]:
        """Counts such a step, and returns the faults that are due at it."""
        if survey.folder:
            survey.visit(name)
        self._fire_due()
        return [
            each
            for each in self._by_step.get(name, ())
            if each.group is None or each.group == sorted(group or ())
            if (seen := self._count(each)) == each.nth or (each.repeat and seen > each.nth)
        ]

    def fire(self, strike: Strike) -> None:
        subject = EFFECTS[strike.kind].awaits
        if subject is None:
            self._strike_once(strike, None)
        elif strike not in self.waiting[subject]:
            self.waiting[subject].append(strike)

    def offer(self, kind: Subject, subject: Any) -> None:
        """The rank has come to a thing that faults may be waiting for."""
        for each in self.hand_over(kind):
            self._strike_once(self._plan.strikes[each], subject)

    def hand_over(self, kind: Subject) -> list[int]:
        """Gives up the faults that wait for such a thing, since a worker will come to it."""
        waiting, self.waiting[kind] = self.waiting[kind], []
        return [each.index for each in waiting]

    def take_over(self, indexes: Iterable[int]) -> None:
        for index in indexes:
            self.fire(self._plan.strikes[index])

    def count_optimizer_step(self) -> None:
        if survey.folder:
            survey.visit("optimizer_step")
        self._optimizer_steps = done = self._optimizer_steps + 1
        for each in self._mine:
            due = each.optimizer_step
            if due and (due == done or (each.repeat and due < done)):
                self.fire(each)

    def _count(self, strike: Strike) -> int:
        if strike.names_function and not self._plan.scripted:
            # A rank and its workers count together, in the length of a file.
            if strike.index not in self._counters:
                path = self._plan.path("counts", f"{self._stem}.{strike.index}")
                self._counters[strike.index] = os.open(path, _APPEND, 0o644)
            os.write(self._counters[strike.index], b".")
            return os.lseek(self._counters[strike.index], 0, os.SEEK_CUR)
        self._seen[strike.index] = seen = self._seen[strike.index] + 1
        return seen

    def _ring(self, strike: Strike) -> None:
        if not EFFECTS[strike.kind].on_main_thread:
            is_still_ours = self._errands.pop(strike.index, None) is not None
            if is_still_ours or not EFFECTS[strike.kind].errand:
                self.fire(strike)
        else:
            # The handler runs between two lines of Python: it cuts a sleep short, but lets a
            # call into torch return first.
            self._due.append(strike)
            if signal.getsignal(_interrupt()) == self._on_interrupt:
                signal.pthread_kill(threading.main_thread().ident or 0, _interrupt())
        self.timers -= 1

    def _on_interrupt(self, *_: Any) -> None:
        # The call that it waited for has raised. To strike now would hide that error.
        if not isinstance(sys.exc_info()[1], RuntimeError):
            self._fire_due()

    def _fire_due(self) -> None:
        while self._due:
            self.fire(self._due.pop(0))

    def _strike_once(self, strike: Strike, subject: Any) -> None:
        if strike.repeat or self._plan.claim(*self._token(strike)):
            if EFFECTS[strike.kind].stops_timers:
                self._leave_errands()
            self._strike(strike, subject)

    def _leave_errands(self) -> None:
        """A process that stands still can be signalled or killed all the same."""
        for each in self._mine:
            errand, due = EFFECTS[each.kind].errand, self._errands.pop(each.index, None)
            if errand and due:
                token = None if each.repeat else self._token(each)
                fields = {"due": due, "index": each.index, "token": token, "request": errand(each)}
                link.ask(self._plan.keeper_socket, "defer", **fields)

    def _token(self, strike: Strike) -> tuple[str, str]:
        """Whoever claims it strikes."""
        return "struck", f"{strike.index}-{self._rank}"


def _attempt(plan: Plan, identity: Identity) -> int:
    """torchrun's own count starts again when a scheduler reruns it, and not every job has one."""
    own = plan.path("lives", f"{plan.host}-{identity.first_number}", str(identity.pid))
    own.touch()
    return 1 + sum(not os.path.exists(f"/proc/{pid}") for pid in os.listdir(own.parent))


def _interrupt() -> int:
    return signal.SIGRTMIN + 5


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
