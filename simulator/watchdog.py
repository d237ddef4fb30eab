"""ProcessGroupNCCL's other threads: the watchdog, and the monitor that watches the watchdog."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from .arrays import Ints, Mask, by_rank, unique
from .clock import Phase, ticks
from .journal import Error, Message, Text

if TYPE_CHECKING:
    from .group import Group
    from .job import Job

_BLOCKING_POLL_S = 0.01
_DUMP_POLL = ticks(1.0)


@dataclass(frozen=True)
class Work:
    """One call, pending on some ranks."""

    ranks: Ints
    where: str
    sequence: Ints
    queued: Ints
    text: Text


class Watchdog:
    def __init__(self, job: Job) -> None:
        size, settings = job.scenario.world_size, job.settings
        poll_s = _BLOCKING_POLL_S if not settings.watchdog.runs else settings.facts.watchdog_poll_s
        self.lag = ticks(poll_s / 2)
        """It polls, and so notices anything half a period late on average."""
        self.busy: Mask = np.zeros(size, np.bool_)
        """Whether the thread will not be joined: it is stuck, or about to end the process."""
        self._job = job
        self._settings = settings
        self._stalled: Mask = np.zeros(size, np.bool_)
        self._caught: dict[Group, Mask] = {}
        self._aborted: dict[Group, Mask] = {}
        self._dumped: Mask = np.zeros(size, np.bool_)
        self._dump_signalled = False

    def catch(self, group: Group, work: Work, error: Error) -> None:
        """A pending work has timed out or has an error."""
        job, settings = self._job, self._settings
        if not settings.watchdog.runs:
            if settings.facts.blocking_wait_raises:
                waiting = job.streams.syncing[work.ranks]
                job.ranks.throw(unique(work.ranks[waiting]), error)
                job.streams.defer(work.ranks[~waiting], error)
            return
        if settings.watchdog.mode == 0 and settings.facts.silent_when_unhandled:
            return
        caught = self._caught.setdefault(group, np.zeros_like(self.busy))
        ranks = unique(work.ranks)
        ranks = ranks[job.ranks.running[ranks] & ~caught[ranks] & ~self._stalled[ranks]]
        if not ranks.size:
            return
        caught[ranks] = True
        job.ranks.report(ranks, error)
        job.journal.note("error", ranks, f"logged {error.symptom} in {work.where}")
        job.journal.write(ranks, error.text, "logged")
        status = job.message(
            "work_status",
            prefix=self._prefix(group),
            seq=by_rank(work.ranks, work.sequence),
            enqueued=by_rank(work.ranks, work.sequence + work.queued - 1),
            completed=by_rank(work.ranks, np.where(work.sequence > 1, work.sequence - 1, -1)),
        )
        job.journal.write(ranks, status, "logged")
        self._signal_dump(ranks)
        if settings.watchdog.mode in (1, 3):
            self.busy[ranks] = True
            job.later(
                ranks,
                ticks(settings.watchdog.pause_s),
                lambda due: self._tear_down(group, due, error),
            )
        elif settings.watchdog.mode == 2:
            job.later(
                ranks, ticks(settings.watchdog.pause_s), lambda due: self._abort_comms(group, due)
            )

    def notice_device_fault(self, group: Group, ranks: Ints) -> None:
        """Querying a faulted device throws on the watchdog's thread, which skips the pause."""
        job = self._job
        error = job.message("cuda_error", error="an illegal memory access was encountered")
        text = job.message("watchdog_exit", prefix=self._prefix(group), error=error)
        job.fail_soon(ranks, Error("cuda_error", text, own=True), after=self.lag, abort=True)

    def refuse_aborted(self, group: Group, ranks: Ints) -> Ints:
        """In mode 2 the process lives on, and its next call on the communicator raises."""
        if group not in self._aborted:
            return ranks
        aborted = self._aborted[group][ranks]
        text = self._job.message("communicator_aborted", rank=group.index)
        self._job.ranks.throw(ranks[aborted], Error("collective_timeout", text))
        return ranks[~aborted]

    def join(self, ranks: Ints) -> Ints:
        """destroy_process_group, and the interpreter's exit, wait for the watchdog's thread."""
        busy = self.busy[ranks]
        self._job.ranks.held[ranks[busy]] = True
        return ranks[~busy]

    def stall(self, ranks: Ints) -> None:
        """The monitor looks once a period, and needs two looks to see that nothing has moved."""
        job, heartbeat = self._job, self._settings.watchdog.heartbeat
        self._stalled[ranks] = self.busy[ranks] = True
        if heartbeat is None or not self._settings.watchdog.runs:
            return
        period = ticks(heartbeat.value_s)
        prefix = self._prefix(job.groups[None])
        text = job.message("watchdog_stuck", prefix=prefix, seconds=round(heartbeat.value_s))

        def notice(stuck: Ints) -> None:
            job.ranks.report(stuck, Error("heartbeat_timeout", text, heartbeat, own=True))
            job.journal.write(stuck, text, "logged")
            job.journal.note("error", stuck, "logged heartbeat_timeout")
            self._abort_after_dump(stuck, "ProcessGroupNCCL watchdog hang")

        job.later(
            ranks, 2 * period - (job.clock.now - job.started_at) % period, notice, Phase.ERROR
        )

    def _tear_down(self, group: Group, ranks: Ints, error: Error) -> None:
        job = self._job
        text = job.message("watchdog_exit", prefix=self._prefix(group), error=error.text)
        for line in (job.message("operations_failed"), job.message("process_down"), text):
            job.journal.write(ranks, line, "logged")
        job.ranks.abort(ranks, job.message("terminate", error=text))

    def _abort_comms(self, group: Group, ranks: Ints) -> None:
        aborted = self._aborted.setdefault(group, np.zeros_like(self.busy))
        aborted[ranks] = True
        self._job.journal.write(ranks, self._job.message("operations_failed"), "logged")
        group.close(ranks)
        for channel in group.channels:
            channel.release(aborted)

    def _signal_dump(self, senders: Ints) -> None:
        """Every monitor that can read the signal dumps, and then ends its own process."""
        job = self._job
        if not (self._settings.watchdog.signals_dump and self._settings.watchdog.heartbeat):
            return
        job.later(senders, _DUMP_POLL, lambda own: self._dump(own, "this local rank"))
        heard = senders[~(job.store.lost | job.store.silent)[senders]]
        if heard.size and not self._dump_signalled:
            self._dump_signalled = True

            def poll(ranks: Ints) -> None:
                listening = job.groups[None].usable & ~job.store.lost & ~job.store.silent
                self._dump(ranks[listening[ranks]], f" rank {heard[0]}")

            job.later(np.delete(job.ranks.all, senders), _DUMP_POLL, poll)

    def _dump(self, ranks: Ints, sender: str) -> None:
        job = self._job
        ranks = ranks[~self._dumped[ranks]]
        self._dumped[ranks] = True
        world = job.groups[None]
        done, queued = np.zeros((2, len(self.busy)), np.int64)
        for channel in world.channels:
            if channel.members is world.members:
                done = channel.completed[0] + channel.lead[0]
                queued = channel.queued.copy()
        text = job.message(
            "dump_signal",
            prefix=self._prefix(world),
            sender=sender,
            enqueued=lambda rank: done[rank] + queued[rank] or -1,
            completed=lambda rank: done[rank] or -1,
        )
        job.journal.write(ranks, text, "logged")
        self._abort_after_dump(ranks, "collective timeout or exception")

    def _abort_after_dump(self, ranks: Ints, reason: str) -> None:
        job, heartbeat = self._job, self._settings.watchdog.heartbeat
        assert heartbeat is not None
        text = job.message("monitor_abort", prefix=self._prefix(job.groups[None]), reason=reason)

        def abort(due: Ints) -> None:
            job.ranks.report(due, Error(None, text))
            job.ranks.abort(due, text)

        job.later(ranks, ticks(heartbeat.value_s), abort)

    def _prefix(self, group: Group) -> Message:
        description = "" if group.name else "(default_pg)"
        return self._job.message(
            "prefix",
            rank=group.index,
            pg=group.number,
            pg_id=group.local_id,
            description=description,
            spaced_description=f" {description}".rstrip(),
        )
