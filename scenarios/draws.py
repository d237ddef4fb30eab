"""The seeded draws behind `takes: {median, p99}`, which both engines must agree on."""

import numpy as np
from numpy.typing import NDArray

from .steps import Spread

_LARGE_WORLD = 4096


def draw(
    spread: Spread, seed: int, step_number: int, occurrence: int, world_size: int
) -> NDArray[np.float64]:
    """Every rank's duration, in seconds, for one occurrence of a step.

    `step_number` is the step's place in `walk(program)`, and `occurrence` counts the iterations of
    the loops around it from 0. Durations are whole multiples of 0.5% of the median, or 4% in a
    large world, so that a million ranks wake at only some hundreds of distinct times.
    """
    normal = np.random.default_rng([seed, step_number, occurrence]).standard_normal(world_size)
    ratio = np.minimum(np.exp(spread.sigma * normal), 1e6)
    in_a_median = 200 if world_size <= _LARGE_WORLD else 25
    steps = np.maximum(np.round(ratio * in_a_median), 1)
    return np.asarray(steps * (spread.median / in_a_median), dtype=np.float64)
