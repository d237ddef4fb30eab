"""Decides when a rank's faults strike."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from ..protocol.plan import Plan, Strike
from .effects import EFFECTS


class Schedule:
    """One rank's faults, with the counts of calls and the timers that trigger them."""

    def __init__(self, plan: Plan, rank: int, strike: Callable[[Strike], None]) -> None:
        self._plan = plan
        self._rank = rank
        self._strike = strike
        self._mine = [each for each in plan.strikes if each.ranks is None or rank in each.ranks]
        self._by_step: dict[str, list[Strike]] = {}
        for each in self._mine:
            if each.at is not None:
                self._by_step.setdefault(each.at, []).append(each)
        self._seen = {each.index: 0 for each in self._mine}
        self._optimizer_steps = 0
        self._started = False
        self._due: list[Strike] = []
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
        for each in timed:
            self.timers += 1
            timer = threading.Timer(origin + (each.after_s or 0) - time.time(), self._ring, [each])
            timer.daemon = True
            timer.start()
        for each in self._mine:
            if each.from_start:
                self._fire(each)

    def reach(self, name: str, group: list[int] | None = None) -> None:
        """The rank is about to take a step of this name."""
        if self._due:
            self._on_interrupt()
        for each in self._by_step.get(name, ()):
            if each.group is None or each.group == sorted(group or ()):
                self._seen[each.index] = seen = self._seen[each.index] + 1
                if seen == each.nth or (each.repeat and seen > each.nth):
                    self._fire(each)

    def count_optimizer_step(self) -> None:
        self._optimizer_steps = done = self._optimizer_steps + 1
        for each in self._mine:
            due = each.optimizer_step
            if due and (due == done or (each.repeat and due < done)):
                self._fire(each)

    def _ring(self, strike: Strike) -> None:
        if not EFFECTS[strike.kind].on_main_thread:
            self._fire(strike)
        else:
            # The handler runs between two lines of Python: it cuts a sleep short, but lets a
            # call into torch return first.
            self._due.append(strike)
            if signal.getsignal(_interrupt()) == self._on_interrupt:
                signal.pthread_kill(threading.main_thread().ident or 0, _interrupt())
        self.timers -= 1

    def _on_interrupt(self, *_: Any) -> None:
        while self._due:
            self._fire(self._due.pop(0))

    def _fire(self, strike: Strike) -> None:
        if strike.repeat or self._plan.claim("struck", f"{strike.index}-{self._rank}"):
            self._strike(strike)


def _interrupt() -> int:
    return signal.SIGRTMIN + 5


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
