"""How long a call takes once all that it needs are there.

As NCCL's tuner does, this takes latency + bytes / bandwidth for each algorithm and protocol, and
chooses the lowest.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hangsim.scenarios.steps import DTYPE_BYTES, Collective, Rooted, Transfer

from ..time.arrays import Floats, Ints, distinct, uniform
from ..time.clock import END_OF_TIME
from .network import Network
from .presets import Fabric


class NcclProtocol(NamedTuple):
    """LL, LL128 or Simple: how much longer a hop takes, and how much of a link it uses."""

    local_hop: float
    network_hop: float
    efficiency: float


PROTOCOLS = (NcclProtocol(1, 1, 0.043), NcclProtocol(2.1, 2, 0.42), NcclProtocol(11, 5.4, 1))
"""In the manner of LL, LL128 and Simple; fitted together with the presets."""

_TREE_EFFICIENCY = 0.92
_TREE_HOP = 5 / 2.7
"""NCCL's tuner takes a tree's network hop to be this much slower than a ring's."""
_GLOO = Fabric(50e-6, 50e-6, 2e9, 0, 50e-6, 2e9)


@dataclass(frozen=True)
class Cost:
    """How long one call takes in each group of a family, once all members are in it."""

    algorithm: str
    members: Ints
    unhindered: Ints
    """For each group."""
    traffic_bytes: float
    """What passes through one member's link."""

    def durations(self, bandwidth_cap: Floats | None) -> Ints:
        if bandwidth_cap is None:
            return self.unhindered
        slowest = bandwidth_cap[self.members].min(axis=1)
        return np.maximum(self.unhindered, _ticks(self.traffic_bytes / slowest))


def payload_bytes(step: Collective | Rooted | Transfer) -> int:
    return 4 if step.op == "barrier" else step.numel * DTYPE_BYTES[step.dtype]


def nccl_cost(
    network: Network, members: Ints, step: Collective | Rooted | Transfer, forced: str | None
) -> Cost:
    """`forced` is the algorithm, where that does not follow from the cost."""
    size = payload_bytes(step)
    spans = _nodes_spanned(network, members)
    nodes = distinct(spans) or [1]
    ranks = members.shape[1]
    times = {"ring": [ring_s(network.fabric, step.op, size, ranks, count) for count in nodes]}
    if step.op in ("all_reduce", "barrier"):
        times["tree"] = [
            tree_s(network.fabric, size, ranks, count, bool(forced)) for count in nodes
        ]
    # All groups of a family get the algorithm of the most spread out, so that they share links.
    algorithm = forced if forced in times else min(times, key=lambda name: times[name][-1])
    assert algorithm is not None
    lengths = _ticks(np.array(times[algorithm]))
    unhindered = (
        lengths[np.searchsorted(nodes, spans)]
        if len(nodes) > 1
        else uniform(len(members), int(lengths[0]))
    )
    return Cost(algorithm, members, unhindered, size * _traffic(step.op, ranks))


def gloo_cost(members: Ints, op: str, size: int) -> Cost:
    ranks = members.shape[1]
    hops = (ranks - 1).bit_length() if op in ("barrier", "broadcast") else _hops(op, ranks)
    traffic = size * _traffic(op, ranks)
    time = _GLOO.launch_s + hops * _GLOO.network_hop_s + traffic / _GLOO.network_bandwidth
    return Cost("ring", members, _ticks(np.full(len(members), time)), traffic)


def ring_s(fabric: Fabric, op: str, size: int, ranks: int, nodes: int) -> float:
    hops = _hops(op, ranks)
    network_hops = 0 if nodes == 1 else min(hops, nodes * max(1, round(hops / ranks)))
    bandwidth = fabric.local_bandwidth
    if nodes > 1:
        # A ring leaves a node through the network cards of all the group's ranks there.
        cards = 1 if op == "all_to_all" else ranks / nodes
        bandwidth = min(bandwidth, fabric.network_bandwidth * cards)
    transfer_s = size * _traffic(op, ranks) / bandwidth
    return _fastest(fabric, hops - network_hops, network_hops, transfer_s)


def tree_s(fabric: Fabric, size: int, ranks: int, nodes: int, plain: bool) -> float:
    """An all-reduce. Unless it is `plain`, a full node's NVSwitch does that node's part."""
    local = ranks / nodes
    in_switch = 0.0 if plain or local < 8 else fabric.switch_bandwidth
    bandwidth = max(in_switch, _TREE_EFFICIENCY * fabric.local_bandwidth / 2)
    if nodes > 1:
        # Between two nodes the data crosses once each way; an inner node passes it on as well.
        crossings = 1 if nodes == 2 else 2 / _TREE_EFFICIENCY
        bandwidth = min(bandwidth, fabric.network_bandwidth * local / crossings)
    network_hops = 2 * (nodes.bit_length() - 1) * _TREE_HOP
    return _fastest(fabric, 2 * (local - 1), network_hops, size / bandwidth)


def _fastest(fabric: Fabric, local_hops: float, network_hops: float, transfer_s: float) -> float:
    return fabric.launch_s + min(
        local_hops * fabric.local_hop_s * protocol.local_hop
        + network_hops * fabric.network_hop_s * protocol.network_hop
        + transfer_s / protocol.efficiency
        for protocol in PROTOCOLS
    )


def _hops(op: str, ranks: int) -> int:
    if op in ("all_reduce", "barrier"):
        return 2 * (ranks - 1)
    return min(1, ranks - 1) if op in ("all_to_all", "gather", "scatter") else ranks - 1


def _traffic(op: str, ranks: int) -> float:
    """How many times its own tensor goes through the busiest member's link."""
    if op in ("all_gather", "gather", "scatter"):
        return ranks - 1
    share = (ranks - 1) / ranks
    if op in ("all_reduce", "barrier"):
        return 2 * share
    return share if op in ("reduce_scatter", "all_to_all") else min(1, ranks - 1)


def _nodes_spanned(network: Network, members: Ints) -> Ints:
    nodes = members // network.cluster.ranks_per_node
    # einsum sums many short rows far sooner than sum does.
    spans: Ints = 1 + np.einsum("ij->i", nodes[:, 1:] != nodes[:, :-1], dtype=np.int64)
    return spans


def _ticks(seconds: Floats) -> Ints:
    return np.clip(np.rint(seconds * 1e9), 1, END_OF_TIME).astype(np.int64)
