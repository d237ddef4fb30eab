"""When each fault strikes, and whom."""

from functools import partial

import numpy as np

from hangsim.scenarios import Fault, Scenario, Step, matches
from hangsim.scenarios.faults import Skip
from hangsim.scenarios.pytorch.launchers import LAUNCHERS

from ..processes.ranks import Ranks
from ..time.arrays import NOBODY, Action, Ints, Mask, joined, mask_of
from ..time.clock import NEVER, Phase, ticks
from ..time.state import Counts, Part
from .effects import Effects, outlasts_restart


class FaultHistory:
    """One fault over all attempts: whom it is for, and whom it has struck."""

    def __init__(self, fault: Fault, scenario: Scenario) -> None:
        self.fault = fault
        self.targets = mask_of(fault.ranks or scenario.world, scenario.world_size)
        if fault.at_op == "rendezvous" and LAUNCHERS[scenario.stack.launcher].has_agents:
            # It is the node's agent that joins, so its ranks come or stay away together.
            nodes = self.targets.reshape(scenario.cluster.nodes, -1).any(axis=1)
            self.targets = np.repeat(nodes, scenario.cluster.ranks_per_node)
        self.struck: Mask = np.zeros_like(self.targets)
        self.fired_at: int | None = None


class Faults(Part):
    """The triggers of a scenario's faults, in one attempt."""

    def __init__(self, histories: list[FaultHistory], ranks: Ranks, effects: Effects) -> None:
        super().__init__(ranks.clock)
        self._histories = histories
        self._ranks = ranks
        self._effects = effects
        self._strikes: Ints = np.zeros(1, np.int64)
        self._armed = {
            each: each.targets & (~each.struck | each.fault.repeat) for each in histories
        }
        self._counts = {each: np.zeros_like(self._ranks.all) for each in histories if each.fault.at}
        self._pending = {
            each: np.zeros_like(each.targets)
            for each in histories
            if each.fault.at is None and self._effects.needs_main_thread(each.fault)
        }

    @property
    def strikes(self) -> int:
        return int(self._strikes[0])

    def start(self) -> None:
        for each in self._histories:
            if outlasts_restart(each.fault) and each.struck.any():
                self._effect(each, np.flatnonzero(each.struck), None)
            if each.fault.at is None:
                since = self.clock.start if each.fault.repeat else 0
                due = max(self.clock.start, since + ticks(each.fault.after or 0))
                self.clock.at(due, Phase.TIMED_FAULT, partial(self._time_has_come, each))

    def at_rendezvous(self) -> list[Action]:
        histories = [each for each in self._counts if each.fault.at_op == "rendezvous"]
        return [partial(self._count, each, None) for each in histories]

    def before(self, step: Step, skip: Action) -> list[Action]:
        """The triggers in front of a step. Skips come last, so that the others count the step."""
        histories = [
            each for each in self._histories if each in self._pending or matches(each.fault, step)
        ]
        histories.sort(key=lambda each: isinstance(each.fault, Skip))
        return [
            partial(self._count if each in self._counts else self._catch_up, each, skip)
            for each in histories
            if each in self._counts or each in self._pending
        ]

    def count_quietly(self, visits: list[tuple[Step, Mask, int]]) -> bool:
        """Counts each step so many times on its ranks, unless a fault would strike at one."""
        if any(pending.any() for pending in self._pending.values()):
            return False
        rises = {}
        for each, counts in self._counts.items():
            matching = (ranks * times for step, ranks, times in visits if matches(each.fault, step))
            rises[each] = rise = sum(matching) * self._armed[each]
            if ((rise > 0) & (counts + rise >= each.fault.nth)).any():
                return False
        for each, rise in rises.items():
            self._counts[each] += rise
        return True

    def iterations_to_next(self) -> int:
        """At most how many iterations of the running loop are left before an `nth` is reached."""
        counts = (
            (each, int(n[self._armed[each]].max(initial=0))) for each, n in self._counts.items()
        )
        left = (each.fault.nth - count for each, count in counts if 0 < count < each.fault.nth)
        return min(left, default=NEVER)

    @property
    def next_timed(self) -> int:
        waiting = (each.fault.after for each in self._histories if each.fired_at is None)
        return min((ticks(after) for after in waiting if after), default=NEVER)

    def moving(self) -> list[Counts]:
        def periods_left(each: FaultHistory, rise: Ints) -> int:
            to_go = each.fault.nth - 1 - self._counts[each][rise > 0]
            return int((to_go // rise[rise > 0]).min(initial=NEVER))

        counters = (Counts(n, partial(periods_left, each)) for each, n in self._counts.items())
        return [*counters, Counts(self._strikes)]

    def _count(self, each: FaultHistory, skip: Action | None, ranks: Ints) -> Ints:
        counts, nth = self._counts[each], each.fault.nth
        watched = ranks[self._armed[each][ranks]]
        counts[watched] = np.minimum(counts[watched] + 1, nth)
        return self._strike_among(ranks, each, watched[counts[watched] == nth], skip)

    def _catch_up(self, each: FaultHistory, skip: Action, ranks: Ints) -> Ints:
        due = ranks[self._pending[each][ranks]]
        self._pending[each][due] = False
        return self._strike_among(ranks, each, due, skip)

    def _strike_among(
        self, cohort: Ints, each: FaultHistory, hit: Ints, skip: Action | None
    ) -> Ints:
        if not hit.size:
            return cohort
        return joined(np.delete(cohort, cohort.searchsorted(hit)), self._strike(each, hit, skip))

    def _time_has_come(self, each: FaultHistory) -> None:
        """A main thread can be struck at once only in its own work, not inside a call."""
        targets = self._armed[each] & self._ranks.running
        if each in self._pending:
            at_once = self._ranks.at_work & (not isinstance(each.fault, Skip))
            self._pending[each][:] = targets & ~at_once
            targets &= at_once
        if targets.any():
            self._strike(each, np.flatnonzero(targets), None)

    def _strike(self, each: FaultHistory, ranks: Ints, skip: Action | None) -> Ints:
        self._strikes += 1
        if each.fired_at is None:
            each.fired_at = self.clock.now
        each.struck[ranks] = True
        self._armed[each][ranks] = each.fault.repeat
        self._ranks.journal.note("fault", ranks, f"was struck by {_summary(each.fault)}")
        if each.fault.at is None or self._effects.needs_main_thread(each.fault):
            return self._effect(each, ranks, skip)
        # Others feel it too, so all who run in this instant first get as far as they would.
        self._ranks.later(
            ranks, 0, lambda due: self._ranks.resume(self._effect(each, due, None)), Phase.SETTLE
        )
        return NOBODY

    def _effect(self, each: FaultHistory, ranks: Ints, skip: Action | None) -> Ints:
        # Ranks cut off together still reach each other, unless that would cut nothing.
        island = -1 - ranks if each.targets.all() else 1 + self._histories.index(each)
        return self._effects.apply(each.fault, ranks, island, skip)


def _summary(fault: Fault) -> str:
    return str(fault.model_copy(update={"ranks": None}))
