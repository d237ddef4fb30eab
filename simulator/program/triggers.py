"""Counts the visits to steps that faults wait for."""

from collections.abc import Iterator, Sequence

import numpy as np

from hangsim.scenarios import Fault, Scenario
from hangsim.scenarios.pytorch.launchers import LAUNCHERS

from ..time.arrays import Ints, Mask, constant, mask_of, split
from ..time.clock import NEVER, Clock
from ..time.state import Counts, Part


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

    def armed(self, ranks: Ints) -> Ints:
        """Those of these ranks that it can still strike."""
        return ranks[self.targets[ranks] & (~self.struck[ranks] | self.fault.repeat)]


class Trigger(Part):
    """The faults that have one `at` and `group`. They share a count, however many they are."""

    def __init__(self, clock: Clock, histories: Sequence[FaultHistory], world: Ints) -> None:
        super().__init__(clock)
        self.fault = histories[0].fault
        """Any of them: all match the same steps."""
        self._histories = tuple(sorted(histories, key=lambda each: each.fault.nth))
        self._repeating = tuple(each for each in self._histories if each.fault.repeat)
        self._nths = constant(np.array([*(each.fault.nth for each in self._histories), NEVER]))
        watched = np.zeros(world.size, np.bool_)
        for each in histories:
            watched[each.armed(world)] = True
        self._watched = constant(watched)
        self._ranks = constant(np.flatnonzero(watched))
        self._counts: Ints = np.zeros_like(self._ranks)
        self._nths_reached = 0

    def moving(self) -> list[Counts]:
        def periods_left(rise: Ints) -> int:
            return int((self._to_go()[rise > 0] // rise[rise > 0]).min(initial=NEVER))

        return [Counts(self._counts, periods_left)]

    def count(self, ranks: Ints) -> None:
        self._counts[self._ranks.searchsorted(ranks[self._watched[ranks]])] += 1

    def due(self, ranks: Ints) -> Iterator[tuple[FaultHistory, Ints]]:
        """The faults that strike at the step which these ranks have just counted, and whom."""
        ranks = ranks[self._watched[ranks]]
        for count, alike in split(ranks, self._counts[self._ranks.searchsorted(ranks)]):
            first, end = self._nths.searchsorted((count, count + 1)).tolist()
            self._nths_reached += end > first
            earlier = (each for each in self._repeating if each.fault.nth < count)
            for each in (*self._histories[first:end], *earlier):
                if (hit := each.armed(alike)).size:
                    yield each, hit

    def rise(self, visits: Sequence[tuple[Mask, int]]) -> Ints | None:
        """What so many visits by these ranks add to the counts. None if a fault might strike."""
        rise = np.zeros_like(self._counts)
        for ranks, times in visits:
            rise += ranks[self._ranks] * times
        repeats_from = self._repeating[0].fault.nth if self._repeating else NEVER
        strikes = (rise > self._to_go()) | ((rise > 0) & (self._counts >= repeats_from))
        return None if strikes.any() else rise

    def add(self, rise: Ints) -> None:
        self._counts += rise

    @property
    def visits_left(self) -> int:
        """Until the rank that is furthest on comes to an `nth`."""
        count = int(self._counts.max(initial=0))
        return int(self._nths[self._nths.searchsorted(count, "right")]) - count if count else NEVER

    def _to_go(self) -> Ints:
        """How many more visits each rank can make before one that is some fault's `nth`."""
        to_go: Ints = self._nths[self._nths.searchsorted(self._counts, "right")] - 1 - self._counts
        return to_go
