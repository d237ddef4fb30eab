"""Which ranks a picture shows: those that ended alike share a lane."""

from typing import NamedTuple

from hangsim.scenarios import RankSet

from .run import RankRow, Run

MOST_LANES = 12


class Lane(NamedTuple):
    """Ranks that share a row of a picture. It shows what the lowest of them did."""

    ranks: RankSet
    row: RankRow
    is_culprit: bool


def lanes(run: Run) -> list[Lane]:
    """Culprits first. They are never folded in with their victims."""
    culprits = RankSet(run.culprits)
    blamed = (Lane(row.ranks & culprits, row, True) for row in run.ranks)
    others = (Lane(row.ranks - culprits, row, False) for row in run.ranks)
    return [lane for lane in (*blamed, *others) if lane.ranks][:MOST_LANES]
