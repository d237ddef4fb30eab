"""How long a whole run takes, which is what the scheduler's limit must allow."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

import numpy as np

from .arrivals import Term, law_of
from .hazards import CERTAIN, Hazard
from .laws import Law
from .sampling import DEVIATIONS, Sample
from .segments import Segment

_GRID_ERROR = 5e-4
"""Of a law's mean, in standard deviations. Each repetition adds it again."""


class RunLength:
    """The sum of the segments' lengths."""

    def __init__(self, segments: Sequence[Segment], sample: Callable[[Segment], Sample]) -> None:
        self._doubt_s = 0.0
        fixed_s, terms, laws = 0.0, Counter[Term](), []
        for segment in segments:
            if segment.length is None:
                laws += self._sampled(sample(segment))
                continue
            fixed_s += segment.count * segment.length.fixed_s
            terms.update({term: segment.count * n for term, n in segment.length.terms})
        for term, count in terms.items():
            laws.append(law_of(term, count))
            self._doubt_s += _GRID_ERROR * count * law_of(term).deviation
        self._law = (reduce(add, laws) if laws else Law.normal(0, 0)).shifted(fixed_s)

    @property
    def mean_s(self) -> float:
        return self._law.mean

    @property
    def longest_s(self) -> float:
        return float(self._law.quantiles[-1]) + self._doubt_s

    def hazard(self, limit_s: float) -> Hazard:
        hazards = self._law.above(limit_s + self._doubt_s * np.array([1, 0, -1]))
        return Hazard(*np.minimum(hazards, CERTAIN).tolist())

    def _sampled(self, sample: Sample) -> list[Law]:
        """The segment as it was replayed, and the iterations that were left out of it."""
        segment = sample.segment
        left_out: dict[int, list[int]] = {}
        for number, piece in enumerate(sample.pieces):
            if piece.weight > 1:
                left_out.setdefault(piece.weight - 1, []).append(number)
        parts = [(1, sample.elapsed_s.sum(axis=0))]
        parts += [(more, sample.elapsed_s[same].sum(axis=0)) for more, same in left_out.items()]
        laws = []
        for index, (more, elapsed_s) in enumerate(parts):
            count, mean_s = more * segment.count, float(sample.weights @ elapsed_s)
            order = np.argsort(elapsed_s)
            weights = sample.weights[order]
            over = np.cumsum(weights[::-1])[::-1] - weights / 2
            law = Law.through(elapsed_s[order], -np.log1p(-np.minimum(over, 1 - 1e-15)))
            laws.append(law.shifted(mean_s - law.mean).repeated(count))
            error_s = sample.error_of(sample.weights * (elapsed_s - mean_s))
            self._doubt_s += DEVIATIONS * count * error_s
            if index:
                # Iterations that overlap are not quite independent, nor all as long as the last.
                self._doubt_s += math.sqrt(count) * law.deviation
                self._doubt_s += count * mean_s * (1.0 if segment.drift > 1 else 0.005)
        return laws
