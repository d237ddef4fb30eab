"""How a trial makes one step's random durations rare, and how much likelier that makes them.

Durations are handled as their scores on the standard normal, with a row for each rank and a column
for each trial.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import numpy as np

from hangsim.scenarios.steps import Spread

from ...time.arrays import Floats
from .laws import hazard_above, score_of
from .patterns import Times
from .rehearsal import Move

_BINS = 512
_MOST_SLOWED_TOGETHER = 256


class Stratum:
    """The durations of one random step, in iterations that stand for equally many."""

    def __init__(self, spread: Spread, runs: int) -> None:
        """`runs` is how often a run has them."""
        self.spread = spread
        self.cells = 0
        self.offsets: dict[Move, int] = {}
        self._runs = runs
        # A trial's rarity is the chance of a more extreme one. Most are as rare as a run gets.
        self._edges = np.linspace(math.log(1e-8 / runs), 0, _BINS + 1)
        expected = np.exp(self._edges[1:]) * runs
        parts = (np.diff(np.exp(self._edges)), expected > 0, (expected > 3e-3) & (expected < 300))
        natural = max(0.08, 0.4 / math.sqrt(runs))
        shares = np.array([natural, 0.25, 0.75 - natural])
        self._masses: Floats = shares @ [part / part.sum() for part in parts]

    def add(self, works: Move) -> None:
        self.offsets[works] = self.cells
        self.cells += works.ranks.size

    @property
    def forcings(self) -> list[type[Forcing]]:
        return [OneLong, AllSlow] if 1 < self.cells <= _MOST_SLOWED_TOGETHER else [OneLong]

    @property
    def reach_s(self) -> float:
        """How far beyond its median a duration gets in a rare run."""
        score = score_of(np.array([0.01 / self._runs / self.cells]))[0]
        return self.spread.median * math.expm1(self.spread.sigma * score)

    def hazards_at(self, strides: Floats) -> Floats:
        """How rare its trials are to be, at these quantiles of them."""
        rarity = np.exp(np.interp(strides, np.append(0, np.cumsum(self._masses)), self._edges))
        hazards: Floats = -np.log1p(-np.minimum(rarity, 1 - 1e-12))
        return hazards

    def boost(self, hazards: Floats) -> Floats:
        """How much likelier trials this rare are among its own than by nature."""
        rarity = -np.expm1(-hazards)
        bins = np.clip(self._edges.searchsorted(np.log(rarity)) - 1, 0, _BINS - 1)
        boosts: Floats = self._masses[bins] / (self._edges[1] - self._edges[0]) / rarity
        return boosts


class Forcing(ABC):
    """One way of being rare, which it sets in its `own` trials of a batch and measures in all."""

    share = 1.0
    """Of its stratum's trials, until it is known which way matters."""

    def __init__(
        self, stratum: Stratum, own: slice, strides: Floats, rng: np.random.Generator
    ) -> None:
        self.stratum = stratum
        self._own = own
        self._rng = rng
        self._begin(stratum.hazards_at(strides[own]), len(strides))

    @abstractmethod
    def _begin(self, hazards: Floats, trials: int) -> None: ...

    @abstractmethod
    def force(self, works: Move, scores: Times) -> None: ...

    @abstractmethod
    def note(self, scores: Times) -> None: ...

    @property
    @abstractmethod
    def boost(self) -> Floats:
        """For each trial, once all its scores are noted."""


class OneLong(Forcing):
    """Sets the longest duration, and keeps the others below it."""

    def _begin(self, hazards: Floats, trials: int) -> None:
        self._target = score_of(hazards / self.stratum.cells)
        self._cell = self._rng.integers(self.stratum.cells, size=hazards.size)
        self._longest = np.full(trials, -np.inf)

    def force(self, works: Move, scores: Times) -> None:
        scores, target = scores[:, self._own], self._target
        if not target.size:
            return
        rank, trial = np.nonzero(scores > target)
        lower = hazard_above(target[trial]) + self._rng.exponential(size=trial.size)
        scores[rank, trial] = score_of(lower)
        cell = self._cell - self.stratum.offsets[works]
        trial = np.flatnonzero((cell >= 0) & (cell < len(scores)))
        scores[cell[trial], trial] = target[trial]

    def note(self, scores: Times) -> None:
        np.maximum(self._longest, scores.max(axis=0), out=self._longest)

    @property
    def boost(self) -> Floats:
        return self.stratum.boost(self.stratum.cells * hazard_above(self._longest))


class AllSlow(Forcing):
    """Sets the sum of the scores, which is what a wait for several stages goes by."""

    share = 0.4

    def _begin(self, hazards: Floats, trials: int) -> None:
        self._rest = score_of(hazards) * math.sqrt(self.stratum.cells)
        self._sum = np.zeros(trials)

    def force(self, works: Move, scores: Times) -> None:
        scores, count = scores[:, self._own], len(scores)
        part = count / (self.stratum.cells - self.stratum.offsets[works])
        natural = scores.sum(axis=0)
        wanted = part * self._rest + math.sqrt(1 - part) * natural
        scores += (wanted - natural) / count
        self._rest -= wanted

    def note(self, scores: Times) -> None:
        self._sum += scores.sum(axis=0)

    @property
    def boost(self) -> Floats:
        return self.stratum.boost(hazard_above(self._sum / math.sqrt(self.stratum.cells)))
