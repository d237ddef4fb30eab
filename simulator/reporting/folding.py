"""Folds the wait-for graph to a few lines.

A hang in 131,072 ranks has as many edges. Waits at one step and one distance from the cause are
merged, in such a way that no awaited rank is lost and no cycle is invented.
"""

import numpy as np

from hangsim.diagnosis import Wait
from hangsim.scenarios import RankSet

from ..c10d.waits import Edges
from ..processes.ranks import Ranks
from ..time.arrays import Ints, Mask, set_of, split
from ..time.clock import seconds

_MOST_LAYERS = 24


def folded(ranks: Ranks, parts: list[Edges], reporters: Mask) -> list[Wait]:
    return _Graph(ranks, parts).folded(reporters)


class _Graph:
    """All the edges, as a bipartite graph: rank -> row -> rank."""

    def __init__(self, ranks: Ranks, parts: list[Edges]) -> None:
        offsets = np.cumsum([0] + [part.rows for part in parts])
        placed = list(zip(parts, offsets, strict=False))
        self.ranks = ranks
        self.parts = parts
        self.size = ranks.size
        self.rows = int(offsets[-1])
        self.waiter = np.concatenate([part.waiters for part in parts])
        self.waiter_row = np.concatenate([part.waiter_rows + at for part, at in placed])
        self.since = np.concatenate([part.since for part in parts])
        self.part = np.repeat(np.arange(len(parts)), [part.waiters.size for part in parts])
        self.awaited = np.concatenate([part.awaited for part in parts])
        self.awaited_row = np.concatenate([part.awaited_rows + at for part, at in placed])

    def folded(self, reporters: Mask) -> list[Wait]:
        waiting = self._mask(self.waiter)
        relevant = waiting & self._reachable(reporters) if reporters.any() else waiting
        layer = self._layers(relevant)
        # Those who merely queue up behind the cause are told of, but must not widen the blame.
        key = 2 * layer + ~relevant
        kept = np.flatnonzero((relevant | (layer < _MOST_LAYERS))[self.waiter])
        waits: dict[Wait, list[Wait]] = {}
        for _, in_layer in split(kept, key[self.waiter[kept]]):
            for part, in_part in split(in_layer, self.part[in_layer]):
                position = self.ranks.position[self.waiter[in_part]]
                for at, alike in split(in_part, position * (self.parts[part].where is None)):
                    wait = self._wait(self.parts[part], at, alike)
                    same = wait.model_copy(update={"ranks": RankSet(), "since_s": 0.0})
                    waits.setdefault(same, []).append(wait)
        return [
            same.model_copy(
                update={
                    "ranks": RankSet.union(wait.ranks for wait in alike),
                    "since_s": min(wait.since_s for wait in alike),
                }
            )
            for same, alike in waits.items()
        ]

    def _wait(self, part: Edges, position: int, entries: Ints) -> Wait:
        rows = np.zeros(self.rows, np.bool_)
        rows[self.waiter_row[entries]] = True
        return Wait(
            ranks=set_of(self.waiter[entries]),
            on=set_of(self.awaited[rows[self.awaited_row]]),
            where=part.where or self.ranks.instructions[position].where,
            what=part.what,
            group=part.group,
            since_s=seconds(self.since[entries].min()),
            timeout=part.timeout,
            unguarded=part.unguarded,
        )

    def _reachable(self, start: Mask) -> Mask:
        reached = start
        while (more := reached | self._awaited_by(reached)).sum() > reached.sum():
            reached = more
        return reached

    def _layers(self, waiting: Mask) -> Ints:
        """How far each rank is from one that waits for nobody, or else from the cycles."""
        causes = self._awaited_by(waiting) & ~waiting
        if not causes.any():
            # Peel off whoever nobody waits for; what cannot be peeled is the deadlock.
            causes = waiting
            while (core := causes & self._awaited_by(causes)).sum() < causes.sum():
                causes = core
        layer = np.where(causes, 0, _MOST_LAYERS)
        for distance in range(1, _MOST_LAYERS):
            reached = self._waiting_for(layer < distance) & (layer > distance)
            if not reached.any():
                break
            layer[reached] = distance
        return layer

    def _awaited_by(self, ranks: Mask) -> Mask:
        rows = np.zeros(self.rows, np.bool_)
        rows[self.waiter_row[ranks[self.waiter]]] = True
        return self._mask(self.awaited[rows[self.awaited_row]])

    def _waiting_for(self, ranks: Mask) -> Mask:
        rows = np.zeros(self.rows, np.bool_)
        rows[self.awaited_row[ranks[self.awaited]]] = True
        return self._mask(self.waiter[rows[self.waiter_row]])

    def _mask(self, ranks: Ints) -> Mask:
        mask = np.zeros(self.size, np.bool_)
        mask[ranks] = True
        return mask
