"""What joins the members of a communicator, and so whether and when NCCL reports a lost peer."""

from __future__ import annotations

import time
from collections.abc import Iterable

from ....protocol.profile import Profile
from ...tracking.damage import Damage

#: When NCCL will report a broken link, and the name of the warning that it gives.
Breakage = tuple[float, str]


class Interconnect:
    """NCCL's transports from one member to the others: NVLink, shm, sockets or InfiniBand."""

    def __init__(self, profile: Profile, nodes: list[int], index: int, damage: Damage) -> None:
        """`nodes` has the node of each member, and `index` says which of them this is."""
        self.size, self.index = len(nodes), index
        self.node_count = len(set(nodes))
        #: With only a socket between them, NCCL takes two ranks for two hosts.
        self.host_count = self.size if profile.intra_node == "socket" else self.node_count
        self.has_only_sockets = self.host_count == self.size and (
            self.node_count == 1 or profile.inter_node == "socket"
        )
        self._profile = profile
        self._nodes = nodes
        self._damage = damage

    def breakage(self, peers: Iterable[int], is_recv: bool) -> Breakage | None:
        """A socket reports a dead peer at once, InfiniBand after its retries, and NVLink never."""
        links = {self._link_to(index) for index in peers}
        if "socket" in links:
            return time.monotonic(), "socket_closed"
        if "infiniband" in links and self._profile.ib_retry_s and not is_recv:
            return time.monotonic() + self._profile.ib_retry_s, "ib_completion"
        return None

    def lost_transmission(self, started: float) -> Breakage | None:
        """InfiniBand gives up on a peer that it cannot reach. A socket goes on trying."""
        since, until = self._damage.cut_off
        retry_s = self._profile.ib_retry_s
        if self._profile.inter_node != "infiniband" or self.node_count < 2 or not retry_s:
            return None
        due = max(since, started) + retry_s
        return (due, "ib_completion") if due < until else None

    def _link_to(self, index: int) -> str:
        """Within a node, only its first member in the ring or tree faces the other nodes."""
        nodes = self._nodes
        is_first = index == 0 or nodes[index - 1] != nodes[index]
        is_remote = nodes[index] != nodes[self.index] and (is_first or len(nodes) == 2)
        return self._profile.inter_node if is_remote else self._profile.intra_node
