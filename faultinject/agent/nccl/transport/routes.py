"""Which links a collective takes, and whom it needs to connect them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ....protocol.profile import AlgorithmProfile
from ...backend import OperatorCall
from .interconnect import Interconnect

#: The links of an all_to_all: every pair's, both ways.
MESH = "mesh"
#: NCCL's tuning prefers the tree's fewer hops up to about this size, across nodes.
_LARGEST_FOR_TREE_BYTES = 1 << 20
_BARRIER_BYTES = 4


@dataclass(frozen=True)
class LinkSet:
    """A set of links, as one member sees it. The numbers are places in the communicator."""

    links: str
    #: Each member connects to its peers in turn, so one that is missing holds up them all.
    awaited: Sequence[int]
    #: The far ends of this member's own links.
    dialled: Sequence[int]
    #: Those that can fill a buffer of this member's before it makes its call.
    senders: Sequence[int] = ()


def runs_as(call: OperatorCall) -> str:
    return "all_reduce" if call.name == "barrier" else call.name


def tuned(call: OperatorCall, interconnect: Interconnect, rules: AlgorithmProfile) -> str:
    """The algorithm that NCCL chooses, when it is free to."""
    op, size = runs_as(call), interconnect.size
    size_bytes = _BARRIER_BYTES if call.name == "barrier" else call.size_bytes
    if interconnect.has_only_sockets and size <= rules.most_tuned_hosts:
        for tuned_op, hosts, least, below, algorithm in rules.over_sockets:
            if (tuned_op, hosts) == (op, size) and least <= size_bytes < below:
                return algorithm
        return "ring"
    is_small = op == "all_reduce" and size_bytes <= _LARGEST_FOR_TREE_BYTES
    return "tree" if is_small and interconnect.host_count > 2 else "ring"


def route_of(
    call: OperatorCall, algorithm: str, interconnect: Interconnect, rules: AlgorithmProfile
) -> LinkSet:
    me, size, root = interconnect.index, interconnect.size, call.peer
    everyone = range(size)
    others = [each for each in everyone if each != me]
    if call.name == "all_to_all":
        return LinkSet(MESH, everyone, others, others)
    if call.name in ("gather", "scatter"):
        peers = others if me == root else [root]
        receives = (me == root) == (call.name == "gather")
        return LinkSet(f"{call.name}-{root}", everyone, peers, peers if receives else ())
    if algorithm == "tree":
        is_known = interconnect.host_count == size < len(rules.trees)
        return LinkSet(algorithm, everyone, rules.trees[size][me] if is_known else others)
    before, after = (me - 1) % size, (me + 1) % size
    # A broadcast or a reduce cuts the ring open, just before the rank at which it starts.
    first = {"broadcast": root, "reduce": (root + 1) % size}.get(call.name)
    return LinkSet(algorithm, everyone, [before] * (me != first) + [after] * (after != first))
