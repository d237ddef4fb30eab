"""gloo's algorithms, hop by hop: how far each member gets while others are missing.

A gloo send completes only once its receiver has posted the receive. Masks have a row for each
group and a column for each member.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ...time.arrays import Array, Ints, Mask

THROUGH = -1


class Standing(NamedTuple):
    """How far each member has got in a call that cannot finish yet."""

    peer: Ints
    """The column that each member waits for (a closed one, if it needs any), or THROUGH."""
    sending: Mask
    progress: Ints
    """Rises whenever one of the member's waits completes, which restarts its timeout."""


class Algorithm(Protocol):
    """The pattern of sends and receives in one of gloo's collectives."""

    def standing(self, present: Mask, closed: Mask) -> Standing: ...

    def sources(self, size: int) -> tuple[Ints, Ints]:
        """Senders and receivers, as columns, of the first data to move."""


@dataclass(frozen=True)
class RingRounds:
    """Each round, a member waits for its upstream neighbour's data and then for its own send."""

    upstream: int

    def standing(self, present: Mask, closed: Mask) -> Standing:
        up, columns = self.upstream, np.arange(present.shape[1])
        # A member is as many rounds in as it is hops from the nearest missing one.
        rounds = _hops_to_absent(present)
        received = _along(rounds, up) >= rounds
        sending = (received | _along(closed, -up)) & ~_along(closed, up)
        peer = np.where(sending, _along(columns, -up), _along(columns, up))
        peer[present.all(axis=1)] = THROUGH
        return Standing(peer, sending, 2 * rounds + received)

    def sources(self, size: int) -> tuple[Ints, Ints]:
        return (np.arange(size) + self.upstream) % size, np.arange(size)


class Dissemination:
    """The barrier: for d = 1, 2, 4... hear from the member d below, and tell the one d above."""

    def standing(self, present: Mask, closed: Mask) -> Standing:
        size = present.shape[1]
        standing = _nobody_waits(present)
        going = present
        for distance in (1 << power for power in range((size - 1).bit_length())):
            source, sink = ((np.arange(size) + way) % size for way in (-distance, distance))
            received = going & going[:, source]
            through = received & going[:, sink]
            sending = (received | closed[:, sink] & ~going[:, sink]) & ~closed[:, source]
            stopped = going & ~through
            np.copyto(standing.peer, np.where(sending, sink, source), where=stopped)
            np.copyto(standing.sending, sending, where=stopped)
            np.add(standing.progress, received.astype(np.int64) + through, out=standing.progress)
            going = through
        return standing

    def sources(self, size: int) -> tuple[Ints, Ints]:
        return np.arange(0), np.arange(0)


@dataclass(frozen=True)
class Binomial:
    """Broadcast: each member waits for its parent's data, passes it on, and waits for the sends."""

    root: int

    def standing(self, present: Mask, closed: Mask) -> Standing:
        size = present.shape[1]
        standing = _nobody_waits(present)
        has_data = present.copy()
        for parents, children in self._generations(size):
            has_data[:, children] &= has_data[:, parents]
            standing.peer[:, children] = np.where(has_data[:, children], THROUGH, parents)
            unsent = has_data[:, parents] & ~present[:, children]
            first_or_closed = (standing.peer[:, parents] == THROUGH) | closed[:, children]
            standing.peer[:, parents] = np.where(
                unsent & first_or_closed, children, standing.peer[:, parents]
            )
            standing.progress[:, parents] += has_data[:, parents] & present[:, children]
        return Standing(standing.peer, has_data, standing.progress + has_data)

    def sources(self, size: int) -> tuple[Ints, Ints]:
        parents, children = zip(*self._generations(size), strict=True)
        return np.concatenate(parents), np.concatenate(children)

    def _generations(self, size: int) -> list[tuple[Ints, Ints]]:
        generations = []
        for distance in (1 << power for power in range((size - 1).bit_length())):
            parents = np.arange(min(distance, size - distance)) + self.root
            generations.append((parents % size, (parents + distance) % size))
        return generations


@dataclass(frozen=True)
class StarRounds:
    """Gather (`inward`), scatter and a lone transfer: the root and each other member, directly."""

    root: int
    inward: bool

    def standing(self, present: Mask, closed: Mask) -> Standing:
        standing = _nobody_waits(present)
        standing.peer[~present[:, self.root]] = self.root
        standing.peer[:, self.root] = _first_missing(present, closed)
        standing.sending[:] = self.inward
        standing.sending[:, self.root] = not self.inward
        standing.progress[:, self.root] = present.sum(axis=1)
        return standing

    def sources(self, size: int) -> tuple[Ints, Ints]:
        others, root = np.arange(size), np.full(size, self.root)
        return (others, root) if self.inward else (root, others)


class MeshRounds(RingRounds):
    """All to all: each member posts everything, and then waits for it."""

    def __init__(self) -> None:
        super().__init__(upstream=1)

    def standing(self, present: Mask, closed: Mask) -> Standing:
        standing = _nobody_waits(present)
        standing.peer[:] = _first_missing(present, closed)[:, None]
        standing.progress[:] = present.sum(axis=1, keepdims=True)
        return standing


class RollCall(Dissemination):
    """monitored_barrier: member 0 hears from each in turn under one deadline, and then answers."""

    def standing(self, present: Mask, closed: Mask) -> Standing:
        standing = _nobody_waits(present)
        incomplete = ~present.all(axis=1)
        standing.peer[incomplete] = 0
        standing.peer[incomplete, 0] = present[incomplete].argmin(axis=1)
        standing.sending[:, 1:] = ~present[:, :1]
        standing.progress[:, 1:] = present[:, :1]
        return standing


def _nobody_waits(present: Mask) -> Standing:
    shape = present.shape
    return Standing(np.full(shape, THROUGH), np.zeros(shape, np.bool_), np.zeros(shape, np.int64))


def _first_missing(present: Mask, closed: Mask) -> Ints:
    urgency = (~present).astype(np.int8) + (~present & closed)
    return np.where(present.all(axis=1), THROUGH, urgency.argmax(axis=1))


def _along(values: Array, hops: int) -> Array:
    """For each member, the value of the one so many hops on. np.roll takes far longer."""
    cut = hops % values.shape[-1]
    return np.concatenate((values[..., cut:], values[..., :cut]), axis=-1)


def _hops_to_absent(present: Mask) -> Ints:
    size = present.shape[1]
    column = np.arange(size, 2 * size, dtype=np.int32)

    def hops_back(absent: Mask) -> Ints:
        last_absent = np.maximum.accumulate(column * absent, axis=1)
        # Before a row's first absent member, the last is one lap back.
        np.maximum(last_absent, last_absent[:, -1:] - size, out=last_absent)
        return np.asarray(column - last_absent)

    return np.minimum(hops_back(~present), hops_back(~present[:, ::-1])[:, ::-1])
