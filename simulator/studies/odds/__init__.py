"""The chance that a healthy job with random durations trips a timeout.

Start reading at `chances.py`. May import `stopwatch`, and what the other studies may.
"""

from .chances import Chance, Odds
from .hazards import CERTAIN, NO_HAZARD, Hazard, When
from .silences import Silences

__all__ = ["CERTAIN", "NO_HAZARD", "Chance", "Hazard", "Odds", "Silences", "When"]
