"""Which ranks the others can hear."""

import numpy as np

from ..cluster.network import Network
from ..time.arrays import Ints, Mask
from ..time.clock import NEVER, Phase
from ..time.hooks import Hook
from ..time.state import Part
from .ranks import Ranks


class Reach(Part):
    """A peer answers unless it is dead, frozen or cut off from the network."""

    def __init__(self, ranks: Ranks, network: Network) -> None:
        super().__init__(ranks.clock)
        self.network = network
        self.disturbed = False
        """Until something breaks, nobody need check whether a peer can be reached."""
        self.on_change: Hook[[Mask]] = Hook()
        self._ranks = ranks
        ranks.on_freeze.add(self.disturb)
        network.on_partition.add(self.disturb)

    def unreachable(self, members: Ints) -> Mask:
        """In each row of ranks, those that the others cannot hear."""
        if not self.disturbed:
            return np.zeros(members.shape, np.bool_)
        is_down = ~self._ranks.alive
        if self.clock.last_thaw > self.clock.now:
            is_down |= self._ranks.frozen
        return is_down.take(members) | self.network.cut_off(members)

    def disturb(self, ranks: Ints, until: int = NEVER) -> None:
        """Whether these ranks can be reached has changed, and changes back at `until`."""
        self.disturbed = True
        changed = np.zeros(self._ranks.size, np.bool_)
        changed[ranks] = True
        self.on_change(changed)
        if until < NEVER:
            self.clock.at(until, Phase.TIMED_FAULT, lambda: self.disturb(ranks))
