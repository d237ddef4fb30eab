"""Which nodes start their ranks in one attempt, and when."""

from dataclasses import dataclass

import numpy as np

from ..time.arrays import Ints
from ..time.clock import NEVER


@dataclass(frozen=True)
class Launch:
    """One attempt, as the launchers begin it.

    Under the static rendezvous each node restarts in its own time, so attempts overlap. They are
    still played one after another: an attempt's ranks can meet only each other.
    """

    number: int
    starts: Ints
    """For each node. NEVER if it has no part in this attempt."""
    counts: Ints
    """Each node's TORCHELASTIC_RESTART_COUNT."""
    store_closes_at: int = NEVER
    """When node 0's agent leaves, if that is settled by an earlier attempt."""

    @classmethod
    def first(cls, nodes: int) -> "Launch":
        return cls(0, np.zeros(nodes, np.int64), np.zeros(nodes, np.int64))
