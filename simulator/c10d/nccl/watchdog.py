"""ProcessGroupNCCL's watchdog thread: it finds the work that has failed, and ends the process."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hangsim.diagnosis.catalogue.messages import CUDA_ERRORS
from hangsim.diagnosis.reasons import reason, why_watchdog_ends_nothing
from hangsim.scenarios.pytorch.nccl import WatchdogRules

from ...processes.messages import Text, Trouble
from ...processes.ranks import Ranks
from ...time.arrays import Ints, Mask, by_rank, uniform, unique, writable
from ...time.clock import NEVER, ticks
from ...time.state import Part
from ..backend import Backend
from ..group import Group
from ..streams import Streams
from .monitor import Monitor, prefix

_SLOWEST_STACK_TRACE = ticks(20)
"""Before its pause the watchdog prints the call's stack. That took 1 to 20 s, by the load."""


@dataclass(frozen=True)
class PendingWork:
    """c10d's Work: one call, pending on some ranks."""

    ranks: Ints
    where: str
    sequence: Ints
    queued: Ints
    queued_at: int
    """On the last of the ranks."""
    text: Text
    is_waited_for: bool
    """Whether `work.wait()` is called for it. A plain collective only orders CUDA's streams."""


class Watchdog(Part):
    """The watchdog thread of every rank. It acts as `WatchdogRules` says."""

    def __init__(
        self,
        rules: WatchdogRules,
        ranks: Ranks,
        streams: Streams,
        monitor: Monitor,
        backends: Mapping[str | None, Backend],
    ) -> None:
        super().__init__(ranks.clock)
        size = ranks.size
        self.lag = ticks(rules.poll_s / 2)
        """It polls, and so notices anything half a period late on average."""
        self.looks_only_in_wait = not (rules.runs or rules.raises_in_wait)
        self.came_just_too_late = False
        """Whether a rank found its peers aborted, where real ones might still have been there."""
        self.busy: Mask = np.zeros(size, np.bool_)
        """Whether the thread will not be joined: it is stuck, or about to end the process."""
        self._rules = rules
        self._ranks = ranks
        self._journal = ranks.journal
        self._message = ranks.journal.message
        self._streams = streams
        self._monitor = monitor
        self._backends = backends
        self._stalled: Mask = np.zeros(size, np.bool_)
        self._gil_held_until = uniform(size, 0)
        self._caught: dict[Group, Mask] = {}
        self._aborted: dict[Group, Mask] = {}
        self._held_up: list[tuple[Group, Ints, Trouble]] = []
        """The failures whose signal to dump waits for the store."""
        self._last_abort = -NEVER

    def why_it_ends_nothing(self, is_waited_for: bool) -> str | None:
        if self._held_up:
            return reason("watchdog_needs_store")
        if is_waited_for and not self._rules.runs:
            return None
        return why_watchdog_ends_nothing(self._rules)

    def catch(self, group: Group, work: PendingWork, error: Trouble) -> None:
        """A pending work has timed out or has an error."""
        rules = self._rules
        if not rules.runs:
            waiting = self._streams.syncing[work.ranks]
            if rules.raises_in_wait or work.is_waited_for:
                self._ranks.throw(unique(work.ranks[waiting]), error)
            if rules.raises_in_wait:
                self._streams.defer(work.ranks[~waiting], error)
            return
        if not rules.logs:
            return
        caught = self._caught.setdefault(group, np.zeros_like(self.busy))
        ranks = unique(work.ranks)
        ranks = ranks[self._ranks.running[ranks] & ~caught[ranks] & ~self._stalled[ranks]]
        if not ranks.size:
            return
        caught[ranks] = True
        self._ranks.report(ranks, error)
        self._journal.note("error", ranks, f"logged {error.symptom} in {work.where}")
        self._journal.write(ranks, error.text, "logged")
        status = self._message(
            "work_status",
            prefix=prefix(group),
            seq=by_rank(work.ranks, work.sequence),
            enqueued=by_rank(work.ranks, work.sequence + work.queued - 1),
            completed=by_rank(work.ranks, np.where(work.sequence > 1, work.sequence - 1, -1)),
        )
        self._journal.write(ranks, status, "logged")
        self.busy[ranks] |= rules.ends == "process"
        self.came_just_too_late |= (
            work.queued_at > self._last_abort > self.clock.now - _SLOWEST_STACK_TRACE
        )
        self._print_stack(group, ranks, error)

    def try_the_store_again(self) -> None:
        held_up, self._held_up = self._held_up, []
        for group, ranks, error in held_up:
            self._signal_and_pause(group, ranks[self._ranks.running[ranks]], error)

    def notice_device_fault(self, group: Group, ranks: Ints) -> None:
        """Querying a faulted device throws on the watchdog's thread, which skips the pause."""
        error = self._message("cuda_error", error=CUDA_ERRORS["illegal_access"])
        text = self._message("watchdog_exit", prefix=prefix(group), error=error)
        self._ranks.fail_soon(
            ranks, Trouble("cuda_error", text, own=True), after=self.lag, abort=True
        )

    def refuse_aborted(self, group: Group, ranks: Ints) -> Ints:
        """In mode 2 the process lives on, and its next call on the communicator raises."""
        if group not in self._aborted:
            return ranks
        aborted = self._aborted[group][ranks]
        text = self._message("communicator_aborted", rank=group.index)
        self._ranks.throw(ranks[aborted], Trouble("collective_timeout", text))
        return ranks[~aborted]

    def follow(self, group: Group, ranks: Ints) -> Ints:
        """Takes the work of a call that is launched. One that is ending the process never does.

        It holds the lock on the group's list of works from its finding a failure to the abort.
        """
        if group not in self._caught:
            return ranks
        locked = (self._caught[group] & self.busy)[ranks]
        self._ranks.held[ranks[locked]] = True
        return ranks[~locked]

    def join(self, ranks: Ints) -> Ints:
        """destroy_process_group, and the interpreter's exit, wait for the watchdog's thread."""
        busy = self.busy[ranks]
        self._ranks.held[ranks[busy]] = True
        return ranks[~busy]

    def stall(self, ranks: Ints) -> None:
        self._stalled[ranks] = self.busy[ranks] = True
        self._monitor.find_watchdog_stuck(ranks)

    def hold_gil(self, ranks: Ints, until: int) -> None:
        if self._rules.needs_gil:
            self._gil_held_until = writable(self._gil_held_until)
            self._gil_held_until[ranks] = until

    def _print_stack(self, group: Group, ranks: Ints, error: Trouble) -> None:
        now, free_at = self.clock.now, self._gil_held_until[ranks]
        for until in map(int, np.unique(free_at[free_at > now])):
            stuck = ranks[free_at == until]
            self._monitor.find_watchdog_stuck(stuck, until)
            if until < NEVER:
                self._ranks.later(
                    stuck, until - now, lambda due: self._signal_and_pause(group, due, error)
                )
        self._signal_and_pause(group, ranks[free_at <= now], error)

    def _signal_and_pause(self, group: Group, ranks: Ints, error: Trouble) -> None:
        # The monitor's question holds the lock on the store's one connection.
        held_up = self._monitor.waits_for_store(ranks)
        if held_up.any():
            self._held_up.append((group, ranks[held_up], error))
        ranks, pause = ranks[~held_up], ticks(self._rules.pause_s)
        self._monitor.signal_dump(ranks)
        if self._rules.ends == "process":
            self._ranks.later(ranks, pause, lambda due: self._tear_down(group, due, error))
        elif self._rules.ends == "communicator":
            self._ranks.later(ranks, pause, lambda due: self._abort_comms(group, due))

    def _tear_down(self, group: Group, ranks: Ints, error: Trouble) -> None:
        text = self._message("watchdog_exit", prefix=prefix(group), error=error.text)
        for line in (self._message("operations_failed"), self._message("process_down"), text):
            self._journal.write(ranks, line, "logged")
        self._ranks.abort(ranks, self._message("terminate", error=text))
        if error.timeout:
            self._last_abort = self.clock.now

    def _abort_comms(self, group: Group, ranks: Ints) -> None:
        aborted = self._aborted.setdefault(group, np.zeros_like(self.busy))
        aborted[ranks] = True
        self._journal.write(ranks, self._message("operations_failed"), "logged")
        group.close(ranks)
        for channel in self._backends[group.name].channels:
            channel.release(aborted)
