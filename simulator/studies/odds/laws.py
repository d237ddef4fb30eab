"""Distributions of times, held so that a tail of one in 10^20 is as sharp as the middle.

A *hazard* is -log of the chance that something does not happen. Those of independent events add
up, and a small one is the chance itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from ...time.arrays import Floats

_STEP = 0.05
_HALF = 240
_SCORES: Floats = _STEP * np.arange(-_HALF, _HALF + 1.0)
_MASSES: Floats = np.exp(-(_SCORES**2) / 2) * _STEP / math.sqrt(2 * math.pi)
_FARTHEST = 30.0
_DIAGONALS = np.arange(-210, 211, 3)


@cache
def _table() -> tuple[Floats, Floats]:
    scores = np.linspace(-_FARTHEST, _FARTHEST, 6001)
    tails = np.array([math.erfc(abs(score) / math.sqrt(2)) / 2 for score in scores.tolist()])
    return scores, np.log(np.where(scores < 0, -np.log(tails), -np.log1p(-tails)))


def hazard_above(scores: Floats) -> Floats:
    """Of a standard normal being above these scores."""
    return np.exp(np.interp(scores, *_table()))


def score_of(hazards: Floats) -> Floats:
    """The inverse of `hazard_above`."""
    scores, logs = _table()
    return np.interp(np.log(np.maximum(hazards, 1e-300)), logs[::-1], scores[::-1])


@dataclass(frozen=True, eq=False)
class Law:
    """A distribution, as its quantiles at evenly spaced scores of the standard normal."""

    quantiles: Floats

    @staticmethod
    def log_normal(median: float, sigma: float) -> Law:
        return Law._rising(median * np.exp(sigma * _SCORES))

    @staticmethod
    def normal(mean: float, deviation: float) -> Law:
        return Law._rising(mean + deviation * _SCORES)

    @staticmethod
    def through(times: Floats, hazards: Floats) -> Law:
        """From rising times, and the hazard of being above each."""
        return Law._rising(np.interp(_SCORES, np.maximum.accumulate(score_of(hazards)), times))

    @staticmethod
    def greatest(laws: Sequence[tuple[Law, int]]) -> Law:
        """Of so many independent times of each law."""
        times = np.unique([law.quantiles for law, _ in laws])
        return Law.through(times, np.sum([n * law.above(times) for law, n in laws], axis=0))

    @staticmethod
    def _rising(quantiles: Floats) -> Law:
        # A faint slope makes a fixed time a law like any other.
        return Law(quantiles + _SCORES * 1e-11 * max(1.0, abs(quantiles[_HALF])))

    @property
    def mean(self) -> float:
        return float(_MASSES @ self.quantiles)

    @property
    def deviation(self) -> float:
        return math.sqrt(_MASSES @ (self.quantiles - self.mean) ** 2)

    def above(self, times: Floats) -> Floats:
        """The hazard of being above each of these times."""
        return hazard_above(np.interp(times, self.quantiles, _SCORES, -_FARTHEST, _FARTHEST))

    def shifted(self, by: float) -> Law:
        return Law._rising(self.quantiles + by)

    def __neg__(self) -> Law:
        return Law(-self.quantiles[::-1])

    def __add__(self, other: Law) -> Law:
        """Of the sum of two independent times.

        In the plane of the two scores, the sum rises along every diagonal. So each diagonal has
        one point at which it passes a given time, and beyond it lies a normal tail.
        """
        along = np.arange(2 * _HALF + 1)
        sums = self.quantiles.take(along + _DIAGONALS[:, None], mode="clip")
        sums += other.quantiles.take(along - _DIAGONALS[:, None], mode="clip")
        times = self.quantiles + other.quantiles
        passed = np.array([np.interp(times, line, math.sqrt(2) * _SCORES) for line in sums])
        masses = np.exp(-((_STEP * _DIAGONALS) ** 2))
        masses /= masses.sum()
        hazards = hazard_above(passed)
        over, under = masses @ -np.expm1(-hazards), masses @ np.exp(-hazards)
        hazards = np.where(over < 0.5, -np.log1p(-np.minimum(over, 0.5)), -np.log(under + 1e-300))
        law = Law.through(times, hazards)
        # The grid's error in the mean would be multiplied by the length of a loop.
        return law.shifted(self.mean + other.mean - law.mean)

    def repeated(self, count: int) -> Law:
        """Of the sum of so many independent times."""
        if count == 1:
            return self
        half = self.repeated(count // 2)
        return half + half + self if count % 2 else half + half
