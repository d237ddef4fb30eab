"""A hazard with its bounds, and that of a segment whose waits can be integrated."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

from hangsim.scenarios import Timeout

from .arrivals import Arrival, Crowd, chance_of_gap, chance_of_lateness, widest_gap_s
from .segments import Gap

CERTAIN = 40.0
"""A hazard that leaves no chance of escape."""
_GRID_ERROR = 0.005

When = Literal["start", "checkpoint", "training"]
"""What a hazard comes with: every start of the job, every checkpoint, or the time in between."""


class Hazard(NamedTuple):
    """Minus the logarithm of the chance that no timeout fires."""

    low: float
    best: float
    high: float

    def times(self, count: float) -> Hazard:
        return Hazard(*(count * each for each in self))

    def plus(self, other: Hazard) -> Hazard:
        """With an independent one."""
        return Hazard(*(own + its for own, its in zip(self, other, strict=True)))

    def within(self, bounds: Hazard) -> Hazard:
        return Hazard(*(min(max(each, bounds.low), bounds.high) for each in self))


NO_HAZARD = Hazard(0.0, 0.0, 0.0)


def hazard_of(chance: float) -> float:
    return -math.log1p(-max(chance, 0.0)) if chance < 1 - 1e-12 else CERTAIN


def integrated(gaps: Counter[Gap], values_s: Mapping[Timeout, float]) -> Hazard:
    """One late rank can trip a small group and then a large one, so their hazards may overlap."""
    lows: defaultdict[tuple[int, bool], float] = defaultdict(float)
    high = 0.0
    for gap, count in gaps.items():
        if gap.timeout in values_s:
            allowed_s = values_s[gap.timeout] * gap.patience - gap.added_s
            least, most = _chances(gap.crowd, gap.awaited, allowed_s)
            lows[gap.width, gap.awaited is None] += count * hazard_of(least) * gap.is_exact
            high += count * hazard_of(most)
    low = max(lows.values(), default=0.0)
    return Hazard(low * (1 - _GRID_ERROR), (low + high) / 2, high * (1 + _GRID_ERROR))


def longest_s(gap: Gap) -> float:
    crowd = (*gap.crowd, (gap.awaited, 1)) if gap.awaited else gap.crowd
    return gap.added_s + (widest_gap_s(crowd) if crowd else 0.0)


@lru_cache(maxsize=4096)
def _chances(crowd: Crowd, awaited: Arrival | None, gap_s: float) -> tuple[float, float]:
    if gap_s < 0 or not crowd:
        return float(gap_s < 0), float(gap_s < 0)
    if awaited:
        chance = chance_of_lateness(awaited, crowd, gap_s)
        return chance, chance
    return chance_of_gap(crowd, gap_s)
