"""Which node each rank is on, what links them, and what has happened to the links."""

import numpy as np

from hangsim.scenarios import Cluster

from ..time.arrays import Floats, Ints, Mask, any_in_row, constant, is_uniform, uniform, writable
from ..time.clock import Clock
from ..time.hooks import Hook
from ..time.state import Part
from .presets import fabric


class Network(Part):
    """The nodes of the cluster, and the NVLink, InfiniBand or sockets between their ranks."""

    def __init__(self, clock: Clock, cluster: Cluster) -> None:
        super().__init__(clock)
        size = cluster.nodes * cluster.ranks_per_node
        self.cluster = cluster
        self.fabric = fabric(cluster)
        self.node = constant(np.arange(size) // cluster.ranks_per_node)
        self.bandwidth_cap: Floats | None = None
        """Each rank's bytes a second, once any rank is throttled."""
        self.cut_at = uniform(size, 0)
        self.on_partition: Hook[[Ints, int]] = Hook()
        self._island = uniform(size, 0)
        self._cut_until = uniform(size, 0)

    @property
    def island(self) -> Ints:
        """Ranks reach only those of their own island. 0 is the mainland."""
        if is_uniform(self._island):
            return self._island
        return np.where(self._cut_until > self.clock.now, self._island, 0)

    def cut_off(self, members: Ints) -> Mask:
        """In each row of ranks, those that a partition keeps from the rest."""
        if is_uniform(self._island):
            return np.zeros(members.shape, np.bool_)
        island = self.island[members]
        divided = any_in_row(island != island[:, :1])
        return np.where(divided[:, None], island != 0, False)

    def partition(self, ranks: Ints, island: int | Ints, until: int) -> None:
        self._island, self._cut_until, self.cut_at = map(
            writable, (self._island, self._cut_until, self.cut_at)
        )
        self._island[ranks] = island
        self._cut_until[ranks] = until
        self.cut_at[ranks] = self.clock.now
        self.on_partition(ranks, until)

    def throttle(self, ranks: Ints, bandwidth: float) -> None:
        if self.bandwidth_cap is None:
            self.bandwidth_cap = np.full(len(self.node), np.inf)
        self.bandwidth_cap[ranks] = np.minimum(self.bandwidth_cap[ranks], bandwidth)

    def is_link(self, kind: str, one: Ints, other: Ints) -> Mask:
        """For each pair of ranks, whether they talk over a link of this kind."""
        local = self.node[one] == self.node[other]
        return np.where(local, self.cluster.intra_node == kind, self.cluster.inter_node == kind)

    def has_only_sockets(self, members: Ints) -> bool:
        """Whether, in each row of ranks, every link is one."""
        return bool(self.is_link("socket", members[:, :-1], members[:, 1:]).all())

    def hosts(self, ranks: Ints) -> Ints:
        """What NCCL takes for each rank's host. With only a socket between them, two are two."""
        return ranks if self.cluster.intra_node == "socket" else self.node[ranks]

    def host(self, rank: int) -> str:
        return f"node-{self.node[rank]}"

    def port(self, rank: int) -> int:
        return 40000 + rank % self.cluster.ranks_per_node % 20000
