"""The chance that a healthy job with random durations trips a timeout.

Start reading at `chances.py`. May import `stopwatch`, and what the other studies may.
"""

from .chances import Chance, Odds

__all__ = ["Chance", "Odds"]
