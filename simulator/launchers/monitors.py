"""Heartbeat monitors: timers outside c10d, which every pass of a loop resets."""

from functools import partial

import numpy as np

from hangsim.scenarios import Scenario, Timeout, format_duration
from hangsim.scenarios.scenario import ProgressMonitor

from ..c10d.waits import Allowance, Waits
from ..processes.messages import Trouble
from ..processes.ranks import SIGKILL
from ..time.arrays import Action, Ints, uniform, writable
from ..time.clock import Phase, Timer, ticks
from ..time.state import Part

RESTARTS_WITHOUT_PROGRESS = 3
"""How often in a row a monitor restarts a job that saves no new checkpoint, as ft_launcher does."""
MOST_RESTARTS = 1000


class Heartbeats(Part):
    """The monitors of every rank. Each runs from the start of the script."""

    def __init__(self, scenario: Scenario, waits: Waits) -> None:
        super().__init__(waits.ranks.clock)
        self.asks_for_restart = False
        self._ranks = waits.ranks
        self._gil_held_until = uniform(self._ranks.size, 0)
        self._timers = tuple(
            (self._timer(monitor, timeout, waits), ticks(timeout.value_s))
            for timeout, monitor in scenario.monitor_timeouts.items()
        )

    @property
    def resets(self) -> list[Action]:
        """The actions at the start of the script, and at the end of every pass."""
        return [self._reset] if self._timers else []

    def hold_gil(self, ranks: Ints, until: int) -> None:
        self._gil_held_until = writable(self._gil_held_until)
        self._gil_held_until[ranks] = until

    def _timer(self, monitor: ProgressMonitor, timeout: Timeout, waits: Waits) -> Timer:
        ranks, is_thread = self._ranks, monitor.scope == "thread"
        allowance = Allowance(timeout, "", None, ticks(timeout.value_s))
        timer = waits.make_deadlines(
            self.clock,
            ranks.size,
            ranks.all if is_thread else None,
            lambda expired: self._expire(monitor, timeout, timer, expired),
            lambda _: allowance,
        )
        (ranks.on_leave if is_thread else ranks.on_exit).add(timer.clear)
        return timer

    def _reset(self, ranks: Ints) -> Ints:
        for timer, length in self._timers:
            timer.set(ranks, self.clock.now + length)
        return ranks

    def _expire(self, monitor: ProgressMonitor, timeout: Timeout, timer: Timer, due: Ints) -> None:
        ranks, journal = self._ranks, self._ranks.journal
        due = due[ranks.remaining[due]]
        if monitor.scope == "thread":
            is_stopped = self._gil_held_until[due] > self.clock.now
            timer.set(due[is_stopped], self._gil_held_until[due[is_stopped]])
            due = due[~is_stopped]
        if not due.size:
            return
        line = f"{monitor.name}: no heartbeat for {format_duration(monitor.timeout)}"
        error = Trouble("heartbeat_timeout", lambda rank: f"{line} from rank {rank}", timeout)
        ranks.report(due, error)
        journal.write(due, error.text, "plain")
        journal.note("error", due, f"missed the heartbeat of {monitor.name}")
        # Later in this instant, so that the culprits are found among ranks that still live.
        self.clock.at(self.clock.now, Phase.CLOSE, partial(self._end, monitor, due))

    def _end(self, monitor: ProgressMonitor, silent: Ints) -> None:
        ranks = self._ranks
        if monitor.scope == "thread" and monitor.then == "exit":
            ranks.end(silent, "exited", 1)
            return
        self.asks_for_restart |= monitor.then == "restart"
        doomed = np.flatnonzero(ranks.remaining) if monitor.then == "restart" else silent
        ranks.journal.note("launcher", doomed, f"was ended by {monitor.name}")
        ranks.end(doomed, "terminated", SIGKILL)
