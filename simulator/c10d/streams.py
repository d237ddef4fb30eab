"""What each rank has queued over all its channels, and the main thread's wait for it."""

import numpy as np

from ..processes.messages import Trouble
from ..processes.ranks import Ranks
from ..time.arrays import Ints, Mask, rises
from ..time.blocks import keep, read, write
from ..time.hooks import Hook
from ..time.state import Part

LAUNCH_QUEUE = 1024
"""About how many kernels CUDA lets a process queue before the call blocks."""


class Streams(Part):
    """Each rank's CUDA streams, or on gloo its unfinished works, taken as one."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks.clock)
        size = ranks.size
        self.queued = np.zeros(size, np.int32)
        self.syncing: Mask = np.zeros(size, np.bool_)
        self.hung: Mask = np.zeros(size, np.bool_)
        """Whether the device runs nothing more that is queued."""
        self.doomed: Mask = np.zeros(size, np.bool_)
        """Whether its next kernel faults."""
        self.on_synchronize: Hook[[Ints]] = Hook()
        """These main threads have begun to wait for all that they have queued."""
        self._ranks = ranks
        self._deferred: list[tuple[Mask, Trouble]] = []

    def synchronize(self, ranks: Ints) -> Ints:
        ranks = self.raise_deferred(ranks)
        busy = read(self.queued, ranks) > 0
        write(self.syncing, ranks, busy)
        self.on_synchronize(keep(ranks, busy))
        return ranks[~busy]

    def make_room(self, ranks: Ints) -> Ints:
        """Lets a rank that queues without ever waiting run ahead only as far as a real one."""
        full = self.queued[ranks] >= LAUNCH_QUEUE
        if full.any():
            self.synchronize(ranks[full])
        return ranks[~full]

    def add(self, ranks: Ints) -> None:
        """Each of these ranks has queued a call."""
        write(self.queued, ranks, read(self.queued, ranks) + 1)

    def retire(self, ranks: Ints) -> None:
        """A call of each of these ranks is over. A rank may be named more than once."""
        if rises(ranks):
            write(self.queued, ranks, left := read(self.queued, ranks) - 1)
        else:
            np.subtract.at(self.queued, ranks, np.int32(1))
            left = self.queued[ranks]
        idle = keep(ranks, read(self.syncing, ranks) & (left == 0))
        write(self.syncing, idle, False)
        self._ranks.resume(idle)

    def defer(self, ranks: Ints, error: Trouble) -> None:
        """A queued call has failed. Its rank learns so when it next waits."""
        if ranks.size:
            failed = np.zeros_like(self.syncing)
            failed[ranks] = True
            self._deferred.append((failed, error))
            self._ranks.journal.foresee(ranks)

    def raise_deferred(self, ranks: Ints) -> Ints:
        for failed, error in self._deferred:
            self._ranks.throw(ranks[failed[ranks]], error)
            ranks = ranks[~failed[ranks]]
        return ranks
