"""ProcessGroupNCCL's other threads: the watchdog, and the monitor that watches the watchdog."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hangsim.diagnosis.catalogue.messages import CUDA_ERRORS
from hangsim.diagnosis.reasons import why_watchdog_ends_nothing
from hangsim.scenarios.pytorch.nccl import WatchdogRules

from ...processes.messages import Message, Text, Trouble
from ...processes.ranks import Ranks
from ...time.arrays import Ints, Mask, by_rank, unique
from ...time.clock import Phase, ticks
from ...time.state import Part
from ..backend import Backend
from ..group import Group
from ..store import Store
from ..streams import Streams


@dataclass(frozen=True)
class PendingWork:
    """c10d's Work: one call, pending on some ranks."""

    ranks: Ints
    where: str
    sequence: Ints
    queued: Ints
    text: Text


class Watchdog(Part):
    """The watchdog and monitor threads of every rank. They act as `WatchdogRules` says."""

    def __init__(
        self,
        rules: WatchdogRules,
        ranks: Ranks,
        streams: Streams,
        store: Store,
        backends: Mapping[str | None, Backend],
    ) -> None:
        super().__init__(ranks.clock)
        size = ranks.size
        self.lag = ticks(rules.poll_s / 2)
        """It polls, and so notices anything half a period late on average."""
        self.why_it_ends_nothing = why_watchdog_ends_nothing(rules)
        self.busy: Mask = np.zeros(size, np.bool_)
        """Whether the thread will not be joined: it is stuck, or about to end the process."""
        self._rules = rules
        self._ranks = ranks
        self._journal = ranks.journal
        self._message = ranks.journal.message
        self._streams = streams
        self._store = store
        self._backends = backends
        self._stalled: Mask = np.zeros(size, np.bool_)
        self._caught: dict[Group, Mask] = {}
        self._aborted: dict[Group, Mask] = {}
        self._dumped: Mask = np.zeros(size, np.bool_)
        self._dump_signalled = False

    def catch(self, group: Group, work: PendingWork, error: Trouble) -> None:
        """A pending work has timed out or has an error."""
        rules = self._rules
        if not rules.runs:
            if rules.raises_in_wait:
                waiting = self._streams.syncing[work.ranks]
                self._ranks.throw(unique(work.ranks[waiting]), error)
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
            prefix=self._prefix(group),
            seq=by_rank(work.ranks, work.sequence),
            enqueued=by_rank(work.ranks, work.sequence + work.queued - 1),
            completed=by_rank(work.ranks, np.where(work.sequence > 1, work.sequence - 1, -1)),
        )
        self._journal.write(ranks, status, "logged")
        self._signal_dump(ranks)
        pause = ticks(rules.pause_s)
        if rules.ends == "process":
            self.busy[ranks] = True
            self._ranks.later(ranks, pause, lambda due: self._tear_down(group, due, error))
        elif rules.ends == "communicator":
            self._ranks.later(ranks, pause, lambda due: self._abort_comms(group, due))

    def notice_device_fault(self, group: Group, ranks: Ints) -> None:
        """Querying a faulted device throws on the watchdog's thread, which skips the pause."""
        error = self._message("cuda_error", error=CUDA_ERRORS["illegal_access"])
        text = self._message("watchdog_exit", prefix=self._prefix(group), error=error)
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

    def join(self, ranks: Ints) -> Ints:
        """destroy_process_group, and the interpreter's exit, wait for the watchdog's thread."""
        busy = self.busy[ranks]
        self._ranks.held[ranks[busy]] = True
        return ranks[~busy]

    def stall(self, ranks: Ints) -> None:
        """The monitor looks once a period, and needs two looks to see that nothing has moved."""
        heartbeat = self._rules.heartbeat
        self._stalled[ranks] = self.busy[ranks] = True
        if heartbeat is None or not self._rules.runs:
            return
        period = ticks(heartbeat.value_s)
        prefix = self._prefix(self._backends[None].group)
        text = self._message("watchdog_stuck", prefix=prefix, seconds=round(heartbeat.value_s))

        def notice(stuck: Ints) -> None:
            self._ranks.report(stuck, Trouble("heartbeat_timeout", text, heartbeat, own=True))
            self._journal.write(stuck, text, "logged")
            self._journal.note("error", stuck, "logged heartbeat_timeout")
            self._abort_after_dump(stuck, "ProcessGroupNCCL watchdog hang")

        self._ranks.later(
            ranks, 2 * period - (self.clock.now - self.clock.start) % period, notice, Phase.ERROR
        )

    def _tear_down(self, group: Group, ranks: Ints, error: Trouble) -> None:
        text = self._message("watchdog_exit", prefix=self._prefix(group), error=error.text)
        for line in (self._message("operations_failed"), self._message("process_down"), text):
            self._journal.write(ranks, line, "logged")
        self._ranks.abort(ranks, self._message("terminate", error=text))

    def _abort_comms(self, group: Group, ranks: Ints) -> None:
        aborted = self._aborted.setdefault(group, np.zeros_like(self.busy))
        aborted[ranks] = True
        self._journal.write(ranks, self._message("operations_failed"), "logged")
        group.close(ranks)
        for channel in self._backends[group.name].channels:
            channel.release(aborted)

    def _signal_dump(self, senders: Ints) -> None:
        """Every monitor that can read the signal dumps, and then ends its own process."""
        if not self._rules.signals_dump:
            return
        self._ranks.later(
            senders, ticks(self._rules.dump_poll_s), lambda own: self._dump(own, "this local rank")
        )
        heard = senders[~(self._store.lost | self._store.silent)[senders]]
        if heard.size and not self._dump_signalled:
            self._dump_signalled = True

            def poll(ranks: Ints) -> None:
                listening = (
                    self._backends[None].group.usable & ~self._store.lost & ~self._store.silent
                )
                self._dump(ranks[listening[ranks]], f" rank {heard[0]}")

            self._ranks.later(
                np.delete(self._ranks.all, senders), ticks(self._rules.dump_poll_s), poll
            )

    def _dump(self, ranks: Ints, sender: str) -> None:
        ranks = ranks[~self._dumped[ranks]]
        self._dumped[ranks] = True
        world = self._backends[None].group
        done, queued = np.zeros((2, len(self.busy)), np.int64)
        for channel in self._backends[None].channels:
            if channel.members is world.members:
                done = channel.completed[0] + channel.lead[0]
                queued = channel.queued.copy()
        text = self._message(
            "dump_signal",
            prefix=self._prefix(world),
            sender=sender,
            enqueued=lambda rank: done[rank] + queued[rank] or -1,
            completed=lambda rank: done[rank] or -1,
        )
        self._journal.write(ranks, text, "logged")
        self._abort_after_dump(ranks, "collective timeout or exception")

    def _abort_after_dump(self, ranks: Ints, reason: str) -> None:
        heartbeat = self._rules.heartbeat
        assert heartbeat is not None
        text = self._message(
            "monitor_abort", prefix=self._prefix(self._backends[None].group), reason=reason
        )

        def abort(due: Ints) -> None:
            self._ranks.report(due, Trouble(None, text))
            self._ranks.abort(due, text)

        self._ranks.later(ranks, ticks(heartbeat.value_s), abort)

    def _prefix(self, group: Group) -> Message:
        description = "" if group.name else "(default_pg)"
        return self._message(
            "prefix",
            rank=group.index,
            pg=group.number,
            pg_id=group.local_id,
            description=description,
            spaced_description=f" {description}".rstrip(),
        )
