"""Who waits for whom in each kind of meeting, and for how long under one deadline.

Times have a row for each group, a column for each member, and the trials as their last axis.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...c10d.gate import Rule
from ...c10d.gloo import rounds
from ...c10d.nccl.communicator import Kernel
from ...cluster import routes

Times = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Pattern:
    """As it stands: everyone waits for everyone, and one deadline covers the whole call."""

    holds_all = True
    """Whether nobody leaves before the last has come."""

    @property
    def slots(self) -> int:
        """How many such calls a sender can be ahead of its receiver."""
        return 0

    def leave(self, begun: Times, room: Times, takes: Times) -> Times:
        """`room` is when each member's buffer could take the data."""
        return np.broadcast_to(begun.max(axis=1, keepdims=True) + takes, begun.shape)

    def stalls(self, begun: Times) -> Times | None:
        """Each member's longest wait for a peer, if each such wait has a deadline of its own."""
        return None


@dataclass(frozen=True)
class Hub(Pattern):
    """The centre waits for the others, or they for it, or both."""

    centre: int
    centre_waits: bool
    others_wait: bool
    buffers: int = 0
    holds_all = False

    @property
    def slots(self) -> int:
        return self.buffers

    def leave(self, begun: Times, room: Times, takes: Times) -> Times:
        centre = self.centre
        ready = np.maximum(begun, (begun if self.others_wait else room)[:, centre, None])
        last = (begun if self.centre_waits else room).max(axis=1)
        ready[:, centre] = np.maximum(begun[:, centre], last)
        left: Times = ready + takes
        return left


@dataclass(frozen=True)
class Relay(Pattern):
    """NCCL's chain with room in its buffers: each waits only for those upstream."""

    first: int
    buffers: int
    hands_over: bool
    holds_all = False

    @property
    def slots(self) -> int:
        return self.buffers

    def leave(self, begun: Times, room: Times, takes: Times) -> Times:
        along = np.roll(begun, -self.first, axis=1)
        along[:, :-1] = np.maximum(along[:, :-1], np.roll(room, -self.first, axis=1)[:, 1:])
        left: Times = np.roll(np.maximum.accumulate(along, axis=1), self.first, axis=1) + takes
        if self.hands_over:
            left[:, 1] = np.maximum(begun[:, 1], left[:, 0])
        return left


@dataclass(frozen=True)
class RingPattern(Pattern):
    """gloo's ring. No later round has a longer wait than the first."""

    upstream: int

    def stalls(self, begun: Times) -> Times:
        received = np.maximum(begun, np.roll(begun, -self.upstream, axis=1))
        return np.maximum(received - begun, np.roll(begun, self.upstream, axis=1) - received)


@dataclass(frozen=True)
class MeshPattern(Pattern):
    """gloo's all-to-all: whoever comes starts everyone's deadline anew."""

    def stalls(self, begun: Times) -> Times:
        return np.broadcast_to(_longest_pause(begun)[:, None], begun.shape)


@dataclass(frozen=True)
class BarrierPattern(Pattern):
    """gloo's barrier: for d = 1, 2, 4... hear from the member d below, and tell the one d above."""

    def stalls(self, begun: Times) -> Times:
        longest = np.zeros_like(begun)
        for power in range((begun.shape[1] - 1).bit_length()):
            received = np.maximum(begun, np.roll(begun, 1 << power, axis=1))
            through = np.maximum(received, np.roll(begun, -(1 << power), axis=1))
            np.maximum(longest, np.maximum(received - begun, through - received), out=longest)
            begun = through
        return longest


@dataclass(frozen=True)
class RollCallPattern(Pattern):
    """monitored_barrier: the others wait for member 0 to come, and then for its answer."""

    def stalls(self, begun: Times) -> Times:
        heard = np.maximum(begun, begun[:, :1])
        stalls: Times = np.maximum(heard - begun, begun.max(axis=1, keepdims=True) - heard)
        return stalls


@dataclass(frozen=True)
class StarPattern(Hub):
    """gloo's gather, scatter and lone transfer."""

    def stalls(self, begun: Times) -> Times:
        met = np.maximum(begun, begun[:, self.centre, None])
        stalls: Times = met - begun
        stalls[:, self.centre] = _longest_pause(met)
        return stalls


@dataclass(frozen=True)
class BroadcastPattern(Pattern):
    """gloo's binomial tree: a member waits for its parent's data, and then for its children."""

    root: int
    holds_all = False

    def leave(self, begun: Times, room: Times, takes: Times) -> Times:
        left: Times = self._play(begun)[0] + takes
        return left

    def stalls(self, begun: Times) -> Times:
        return self._play(begun)[1]

    def _play(self, begun: Times) -> tuple[Times, Times]:
        rows, width, trials = begun.shape
        distances = [1 << power for power in range((width - 1).bit_length())]
        came = np.full((rows, 1 << len(distances), trials), -np.inf, begun.dtype)
        came[:, :width] = np.roll(begun, -self.root, axis=1)
        has_data = came.copy()
        for far in distances:
            has_data[:, far : 2 * far] = np.maximum(came[:, far : 2 * far], has_data[:, :far])
        left, stalls = has_data.copy(), has_data - came
        for index, end in enumerate(distances):
            parents = slice(end // 2, end)
            children = [came[:, end // 2 + far : end + far] for far in distances[index:]]
            events = np.maximum(np.stack([came[:, parents], *children], 1), left[:, None, parents])
            left[:, parents] = events.max(axis=1)
            stalls[:, parents] = np.maximum(stalls[:, parents], _longest_pause(events))
        return np.roll(left[:, :width], self.root, 1), np.roll(stalls[:, :width], self.root, 1)


def of_call(shape: object) -> Pattern:
    match shape:
        case Kernel(route=routes.Chain(first), slots=slots) if slots:
            return Relay(first, slots, shape.hands_over)
        case Kernel(route=routes.Star(root, inward), slots=slots):
            return Hub(root, inward or not slots, not (inward and slots), slots)
        case rounds.MeshRounds():
            return MeshPattern()
        case rounds.RingRounds(upstream):
            return RingPattern(upstream)
        case rounds.RollCall():
            return RollCallPattern()
        case rounds.Dissemination():
            return BarrierPattern()
        case rounds.StarRounds(root):
            return StarPattern(root, centre_waits=True, others_wait=True)
        case rounds.Binomial(root):
            return BroadcastPattern(root)
    return Pattern()


def of_gate(rule: Rule, width: int) -> Pattern:
    """A gate's rule is asked whom it holds while one member is missing."""

    def held_by(missing: int) -> list[int]:
        there = np.arange(width)[None] != missing
        return [int(member) for member in np.flatnonzero(there & ~rule(there))]

    fewer = [held for held in (held_by(0), held_by(width - 1)) if len(held) < width - 1]
    if not fewer:
        return Pattern()
    waiting = [member for held in fewer for member in held]
    if width == 2 and held_by(1):
        waiting = [0]
    centre = waiting[0] if waiting else 0
    return Hub(centre, centre_waits=bool(waiting), others_wait=bool(held_by(centre)))


def _longest_pause(events: Times) -> Times:
    pauses: Times = np.diff(np.sort(events, axis=1), axis=1).max(axis=1, initial=0)
    return pauses
