"""How NCCL's data flows in each op: who can finish without whom, and who talks to whom.

Masks have a row for each group and a column for each member.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..time.arrays import Ints, Mask, everyone
from . import tree

_MOST_PEERS_TRACED = 8


class Route(Protocol):
    """The path that one of NCCL's algorithms takes through a group."""

    def finishers(self, present: Mask, has_room: Mask) -> Mask:
        """Who gets through. A member `has_room` if its buffer takes the data before it comes."""

    def links(self, broken: Mask) -> tuple[Ints, Ints]:
        """Senders and receivers, as columns: at least the links of the `broken` members."""


class Ring:
    """NCCL's ring: every result depends on every member."""

    def finishers(self, present: Mask, has_room: Mask) -> Mask:
        return everyone(present)

    def links(self, broken: Mask) -> tuple[Ints, Ints]:
        senders = np.arange(broken.shape[1])
        return senders, np.roll(senders, -1)


@dataclass(frozen=True, eq=False)
class Tree(Ring):
    """NCCL's tree all-reduce: it needs everyone, as a ring does, but over other links."""

    node_of_member: Ints

    def links(self, broken: Mask) -> tuple[Ints, Ints]:
        return tree.links(self.node_of_member)


class Mesh(Ring):
    """All to all: each member sends to every other."""

    def links(self, broken: Mask) -> tuple[Ints, Ints]:
        # All pairs would be quadratic, and one broken peer is enough to fail a member.
        peers = np.flatnonzero(broken.any(axis=0))
        if len(broken) == 1 and len(peers) > _MOST_PEERS_TRACED:
            peers = peers[np.linspace(0, len(peers) - 1, _MOST_PEERS_TRACED, dtype=np.int64)]
        others, peers = (side.ravel() for side in np.meshgrid(np.arange(broken.shape[1]), peers))
        return np.concatenate([others, peers]), np.concatenate([peers, others])


@dataclass(frozen=True)
class Chain:
    """The ring cut open: broadcast and send start at the source, reduce just after its root."""

    first: int

    def finishers(self, present: Mask, has_room: Mask) -> Mask:
        if np.count_nonzero(present) == present.size:
            return present
        if present.shape[1] == 2:
            # Every send and recv comes here, and numpy is slow along many short rows.
            source, end = present[:, self.first], present[:, 1 - self.first]
            finishers = np.empty_like(present)
            finishers[:, self.first] = source & (end | has_room[:, 1 - self.first])
            finishers[:, 1 - self.first] = source & end
            return finishers
        along = np.roll(present, -self.first, axis=1)
        along[:, :-1] &= np.roll(has_room, -self.first, axis=1)[:, 1:]
        upstream_is_clear = np.roll(np.logical_and.accumulate(along, axis=1), self.first, axis=1)
        return upstream_is_clear | everyone(present)

    def links(self, broken: Mask) -> tuple[Ints, Ints]:
        order = np.roll(np.arange(broken.shape[1]), -self.first)
        return order[:-1], order[1:]


@dataclass(frozen=True)
class Star:
    """Gather (`inward`) and scatter: a transfer between the root and each other member."""

    root: int
    inward: bool

    def finishers(self, present: Mask, has_room: Mask) -> Mask:
        takes_data = present | has_room
        root_needs, others_need = (present, takes_data) if self.inward else (takes_data, present)
        finishers = present & others_need[:, self.root, None]
        finishers[:, self.root] = present[:, self.root] & root_needs.all(axis=1)
        return finishers

    def links(self, broken: Mask) -> tuple[Ints, Ints]:
        others = np.delete(np.arange(broken.shape[1]), self.root)
        root = np.full_like(others, self.root)
        return (others, root) if self.inward else (root, others)
