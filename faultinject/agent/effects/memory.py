"""Faults of the node's shared memory."""

from __future__ import annotations

from ...protocol import link
from ...protocol.plan import Strike
from ..system import shm
from .declaring import StruckRank, effect


@effect("shm_quota", in_workers=True, limits_shm=True)
def shm_quota(rank: StruckRank, strike: Strike, size: int) -> None:
    node = rank.plan.node_of(rank.identity.first_number)
    if rank.plan.private_shm:
        link.ask(rank.plan.keeper_socket, "resize_shm", node=node, size_bytes=size)
    else:
        shm.set_quota(rank.plan, node, size)
