"""When ranks come to a meeting, as sums and maxima of independent random durations.

The longest wait there is the latest arrival less the earliest. Its tail is one integral.
"""

from __future__ import annotations

from functools import lru_cache, reduce
from operator import add
from typing import NamedTuple

import numpy as np

from ...time.arrays import Floats
from .laws import Law


class Term(NamedTuple):
    """One random time: a log-normal duration, or else the latest of a crowd."""

    median: float = 0.0
    sigma: float = 0.0
    crowd: Crowd = ()


class Arrival(NamedTuple):
    """When a rank comes. With `crowd`, it is the time that some ranks share before their own."""

    fixed_s: float
    terms: Terms = ()
    crowd: Crowd = ()


Terms = tuple[tuple[Term, int], ...]
"""A sum: so many independent times of each kind."""
Crowd = tuple[tuple[Arrival, int], ...]
"""So many independent arrivals of each kind."""


@lru_cache(maxsize=4096)
def law_of(term: Term, count: int = 1) -> Law:
    if count > 1:
        return law_of(term).repeated(count)
    if term.crowd:
        return Law.greatest([(_latest(each), n) for each, n in term.crowd])
    return Law.log_normal(term.median, term.sigma)


def chance_of_gap(crowd: Crowd, gap_s: float) -> tuple[float, float]:
    """Bounds on the chance that the latest comes over `gap_s` after the earliest.

    They are equal unless some arrivals are themselves crowds.
    """
    latest = [_latest(each) for each, _ in crowd]
    earliest = [_earliest(each) for each, _ in crowd]
    if (cells := _cells(latest, earliest, gap_s)) is None:
        return 0.0, 0.0
    edges, middles = cells
    counts = np.array([[count] for _, count in crowd], np.float64)
    hazards = counts * np.array([law.above(edges) for law in latest])
    falls = np.maximum(-np.diff(hazards), 1e-300)
    fall = falls.sum(axis=0)
    # For each kind and cell of time: the chance that the last to come is of that kind, and then.
    is_last = np.exp(-hazards.sum(axis=0)[1:]) * -np.expm1(-fall) * (falls / fall)
    early = np.array([law.above(middles - gap_s) for law in earliest])
    early_given_not_last = np.maximum(early - [law.above(middles) for law in latest], 0)
    shared = np.array([[bool(each.crowd)] for each, _ in crowd])
    least = _hazard_of_early(np.where(shared, early, early_given_not_last))
    most = _hazard_of_early(early_given_not_last)
    low = (is_last * -np.expm1(least - (counts * least).sum(axis=0))).sum()
    high = (is_last * -np.expm1(most * ~shared - (counts * most).sum(axis=0))).sum()
    return float(low), float(high)


def chance_of_lateness(one: Arrival, others: Crowd, gap_s: float) -> float:
    """That one rank comes over `gap_s` after the earliest of the others."""
    own, earliest = _latest(one), [_earliest(each) for each, _ in others]
    if (cells := _cells([own], earliest, gap_s)) is None:
        return 0.0
    edges, middles = cells
    early = np.array([law.above(middles - gap_s) for law in earliest])
    anyone_early = -np.expm1(-(np.array([count for _, count in others]) @ _hazard_of_early(early)))
    return float(np.diff(np.expm1(-own.above(edges))) @ anyone_early)


def widest_gap_s(crowd: Crowd) -> float:
    """One that is never reached."""
    last = max(_latest(each).quantiles[-1] for each, _ in crowd)
    return float(last - min(_earliest(each).quantiles[0] for each, _ in crowd))


def _cells(late: list[Law], early: list[Law], gap_s: float) -> tuple[Floats, Floats] | None:
    """The edges and middles of cells in which no law changes much. None if the gap is too wide."""
    lates, earlies = (np.array([law.quantiles for law in laws]) for laws in (late, early))
    if lates.max() <= earlies.min() + gap_s:
        return None
    edges = np.unique(np.concatenate([lates, earlies + gap_s]))
    return edges, (edges[1:] + edges[:-1]) / 2


def _hazard_of_early(hazards_above: Floats) -> Floats:
    hazards: Floats = -np.log1p(-np.minimum(np.exp(-hazards_above), 1 - 1e-15))
    return hazards


@lru_cache(maxsize=4096)
def _latest(arrival: Arrival) -> Law:
    return _sum(arrival, [law_of(Term(crowd=arrival.crowd))] if arrival.crowd else [])


@lru_cache(maxsize=4096)
def _earliest(arrival: Arrival) -> Law:
    if not arrival.crowd:
        return _latest(arrival)
    return _sum(arrival, [-Law.greatest([(-_earliest(each), n) for each, n in arrival.crowd])])


def _sum(arrival: Arrival, more: list[Law]) -> Law:
    laws = [law_of(term, count) for term, count in arrival.terms] + more
    return (reduce(add, laws) if laws else Law.normal(0, 0)).shifted(arrival.fixed_s)
