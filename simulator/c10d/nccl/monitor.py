"""ProcessGroupNCCL's heartbeat monitor: it watches the watchdog, and the store for a signal."""

from collections.abc import Iterator, Mapping

import numpy as np

from hangsim.diagnosis.reasons import reason
from hangsim.scenarios.pytorch.nccl import WatchdogRules

from ...processes.messages import Message, Trouble
from ...processes.ranks import Ranks
from ...time.arrays import Ints, Mask, uniform
from ...time.clock import NEVER, Phase, ticks
from ...time.state import Part
from ..backend import Backend
from ..gloo.context import Context
from ..group import Group
from ..store import Store
from ..waits import Edges


def prefix(group: Group) -> Message:
    """What ProcessGroupNCCL's log lines begin with."""
    description = "" if group.name else "(default_pg)"
    return group.waits.ranks.journal.message(
        "prefix",
        rank=group.index,
        pg=group.number,
        pg_id=group.local_id,
        description=description,
        spaced_description=f" {description}".rstrip(),
    )


class Monitor(Part):
    """The default group's monitor thread, on every rank. It acts as `WatchdogRules` says."""

    def __init__(
        self,
        rules: WatchdogRules,
        ranks: Ranks,
        store: Store,
        backends: Mapping[str | None, Backend],
    ) -> None:
        super().__init__(ranks.clock)
        self._rules = rules
        self._ranks = ranks
        self._journal = ranks.journal
        self._store = store
        self._backends = backends
        self._poll = ticks(rules.dump_poll_s)
        self._listening: Mask = np.zeros(ranks.size, np.bool_)
        """Whether it asks the store for the signal to dump."""
        self._sleeps_until: Ints = np.zeros(ranks.size, np.int64)
        self._has_signalled = False

    def waits_for_store(self, ranks: Ints) -> Mask:
        return self._listening[ranks] & self._store.stuck_for(ranks, self._poll)

    def start(self, ranks: Ints) -> Ints:
        """The action at the end of init."""
        if self._rules.runs and self._rules.signals_dump:
            self._listening[ranks] = True
            if (signalled_at := self._store.old_dump_signal_at) < NEVER:
                after = max(0, signalled_at - self.clock.now) + self._poll
                self._ranks.later(ranks, after, self._hear_old_signal)
        return ranks

    def stop(self, ranks: Ints) -> Ints:
        """The action in destroy. A thread that waits for the store does not hear of it."""
        self._listening[ranks] = self.waits_for_store(ranks)
        return ranks

    def ends_at(self, ranks: Ints) -> Ints:
        """When the thread can be joined, as things stand."""
        return np.where(self.waits_for_store(ranks), NEVER, self._sleeps_until[ranks])

    def edges(self) -> Iterator[Edges]:
        """The processes that cannot exit for want of an answer from the store."""
        lingering = np.flatnonzero(self._ranks.lingering)
        waiters = lingering[self.waits_for_store(lingering)]
        if waiters.size:
            since = self._ranks.left_at(waiters)
            yield self._store.edges(waiters, since, reason("monitor_needs_store"))

    def signal_dump(self, senders: Ints) -> None:
        """Every monitor that can read the signal dumps, and then ends its own process."""
        if not (self._rules.signals_dump and senders.size):
            return
        store = self._store
        self._ranks.later(senders, self._poll, self._dump_as_sender)
        heard = senders[~(store.lost | store.silent)[senders]]
        if heard.size and not self._has_signalled:
            self._has_signalled = True
            others = np.delete(self._ranks.all, senders)
            self._ranks.later(others, self._poll, lambda due: self._hear(due, f" rank {heard[0]}"))

    def find_watchdog_stuck(self, ranks: Ints, until: int = NEVER) -> None:
        """It looks once a period, and needs two looks to see that nothing has moved."""
        heartbeat = self._rules.heartbeat
        if heartbeat is None or not self._rules.runs:
            return
        period = ticks(heartbeat.value_s)
        text = self._message("watchdog_stuck", seconds=round(heartbeat.value_s))

        def notice(stuck: Ints) -> None:
            self._ranks.report(stuck, Trouble("heartbeat_timeout", text, heartbeat, own=True))
            self._journal.write(stuck, text, "logged")
            self._journal.note("error", stuck, "logged heartbeat_timeout")
            self._abort_after_dump(stuck, "ProcessGroupNCCL watchdog hang")

        after = 2 * period - (self.clock.now - self.clock.start) % period
        if self.clock.now + after < until:
            self._ranks.later(ranks, after, notice, Phase.ERROR)

    def _hear_old_signal(self, ranks: Ints) -> None:
        self._journal.note("error", ranks, "found an earlier attempt's signal to dump")
        self._hear(ranks, " rank 0")

    def _hear(self, ranks: Ints, sender: str) -> None:
        self._dump(ranks[~(self._store.lost | self._store.silent)[ranks]], sender)

    def _dump_as_sender(self, ranks: Ints) -> None:
        # A watchdog takes seconds to set the key, so one that its launcher ends at once never does.
        self._store.dump_signal_at = min(self._store.dump_signal_at, self.clock.now)
        self._dump(ranks, "this local rank")

    def _dump(self, ranks: Ints, sender: str) -> None:
        ranks = ranks[self._listening[ranks]]
        self._listening[ranks] = False
        world = self._backends[None]
        completed, lead = 0, uniform(self._ranks.size, 0)
        queued = lead
        for channel in world.channels:
            # monitored_barrier and DETAIL's checks have the same members, but run on gloo.
            if channel.members is world.group.members and not isinstance(channel, Context):
                completed = int(channel.completed[0])
                lead, queued = channel.lead[0].copy(), channel.queued.copy()
        text = self._message(
            "dump_signal",
            sender=sender,
            enqueued=lambda rank: completed + int(lead[rank] + queued[rank]) or -1,
            completed=lambda rank: completed + int(lead[rank]) or -1,
        )
        self._journal.write(ranks, text, "logged")
        self._abort_after_dump(ranks, "collective timeout or exception")

    def _abort_after_dump(self, ranks: Ints, why: str) -> None:
        rules, world = self._rules, self._backends[None].group
        assert rules.heartbeat is not None
        period = ticks(rules.heartbeat.value_s)
        wakes_at = self.clock.now + period

        def fall_asleep(due: Ints) -> None:
            self._sleeps_until[due[world.usable[due]]] = wakes_at

        def wake(due: Ints) -> None:
            due = due[world.usable[due]]
            if not rules.monitor_aborts:
                self._journal.write(due, self._message("monitor_disabled", reason=why), "logged")
                return
            text = self._message("monitor_abort", reason=why)
            self._ranks.report(due, Trouble(None, text))
            self._ranks.abort(due, text)

        self._ranks.later(ranks, min(ticks(rules.dump_s), period), fall_asleep)
        self._ranks.later(ranks, period, wake)

    def _message(self, name: str, **fields: object) -> Message:
        return self._journal.message(name, prefix=prefix(self._backends[None].group), **fields)
