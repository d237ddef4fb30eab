"""A rank that has raised still calls destroy_process_group on its way out, and can stall there."""

import numpy as np

from hangsim.scenarios import Scenario
from hangsim.scenarios.checks import strikes_teardown

from ..c10d.group import Group
from ..processes.ranks import Ranks
from ..time.arrays import Ints, uniform, writable
from ..time.clock import NEVER, ticks
from ..time.state import Part
from .triggers import FaultHistory


class Teardown(Part):
    """What a script's exit handler does, as far as a fault makes it take any time."""

    def __init__(
        self, scenario: Scenario, histories: list[FaultHistory], ranks: Ranks, world: Group
    ) -> None:
        super().__init__(ranks.clock)
        self.ends_at = uniform(ranks.size, 0)
        self._histories = [each for each in histories if strikes_teardown(each.fault, scenario)]
        self._ranks = ranks
        self._world = world
        if self._histories:
            self.ends_at = writable(self.ends_at)
            ranks.on_leave.add(self._begin)

    def _begin(self, leaving: Ints) -> None:
        ranks = self._ranks
        raised = leaving[(ranks.have("raised") & self._world.usable)[leaving]]
        self.ends_at[raised] = now = ranks.clock.now
        for each in self._histories:
            hit = raised[(each.targets & (~each.struck | each.fault.repeat))[raised]]
            if not hit.size:
                continue
            each.struck[hit] = ranks.threads_run[hit] = True
            each.fired_at = now if each.fired_at is None else each.fired_at
            duration = getattr(each.fault, "duration", None)
            stall = NEVER if duration is None else ticks(duration)
            self.ends_at[hit] += np.minimum(stall, NEVER - self.ends_at[hit])
            ranks.journal.note("end", hit, "stalled in destroy, on the way out")
