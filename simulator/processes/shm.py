"""/dev/shm: a budget for each node that communicators draw on."""

import hashlib

import numpy as np

from hangsim.scenarios import Scenario

from ..time.arrays import NOBODY, Action, Ints, split, uniform, writable
from ..time.clock import NEVER, Phase, Timer
from ..time.state import Part
from .messages import Trouble
from .ranks import Ranks

_HEADER_BYTES = 4


class SharedMemory(Part):
    """Each node's /dev/shm, and the segments that NCCL's communicators hold in it."""

    def __init__(self, ranks: Ranks, scenario: Scenario) -> None:
        super().__init__(ranks.clock)
        limit = scenario.cluster.shm
        self.is_limited = limit is not None or any(f.fault == "shm_quota" for f in scenario.faults)
        self._ranks = ranks
        self._capacity: Ints = np.full(scenario.cluster.nodes, NEVER if limit is None else limit)
        self._held: dict[str | None, Ints] = {}
        self._wanted = uniform(scenario.world_size, 0)
        self._requests = Timer(self.clock, scenario.world_size, Phase.SETTLE, self._serve)

    def limit(self, ranks: Ints, size: int) -> None:
        self._capacity[ranks // (self._ranks.size // len(self._capacity))] = size

    def reservation(self, group: str | None, size: int) -> Action:
        """The action of making a segment for a communicator of `group`."""
        self._wanted = writable(self._wanted)
        held = self._held.setdefault(group, np.zeros_like(self._wanted))

        def reserve(ranks: Ints) -> Ints:
            self._wanted[ranks] = size
            held[ranks] += size + _HEADER_BYTES
            self._requests.set(ranks, self.clock.now)
            return NOBODY

        return reserve

    def free(self, ranks: Ints, group: str | None) -> None:
        if group in self._held:
            self._held[group][ranks] = 0

    def _serve(self, ranks: Ints) -> None:
        """Real ranks race for what is left; here the lower rank wins."""
        message = self._ranks.journal.message
        nodes = len(self._capacity)
        wanted = np.zeros_like(self._wanted)
        wanted[ranks] = self._wanted[ranks] + _HEADER_BYTES
        in_use = (sum(self._held.values()) - wanted).reshape(nodes, -1).sum(axis=1)
        after = in_use[:, None] + wanted.reshape(nodes, -1).cumsum(axis=1)
        fits = (after <= self._capacity[:, None]).ravel()[ranks]
        self._ranks.resume(ranks[fits])
        losers = ranks[~fits]
        for size, same in split(losers, self._wanted[losers]):
            warning = message("shm_full", segment=_segment_name, size=size)
            error = message("system_error", warning=warning)
            text = message("call_failed", source="ProcessGroupNCCL.cpp:3780", error=error)
            self._ranks.throw(same, Trouble("shm_exhausted", text, own=True))


def _segment_name(rank: int) -> str:
    return hashlib.sha256(str(rank).encode()).hexdigest()[:6]
