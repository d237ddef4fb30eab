"""Lays a search's trials out as a table: places down the side, and faults across."""

from collections import defaultdict
from typing import NamedTuple

from hangsim.faultinject.exploring.result import Exploration, Point
from hangsim.scenarios import format_duration

from ..exploration import OUTCOMES

_HARMLESS = ("not_fired", "unharmed", "recovered", "failed", "unknown")


class GridCell(NamedTuple):
    """The worst of the trials of one fault at one place, with the worst figures of any."""

    style: str
    label: str
    figures: list[str]
    #: A line for each trial.
    trials: list[str]


class GridRow(NamedTuple):
    """One call site, on all ranks and in all iterations. A resumed job's is a row apart."""

    op: str
    where: str
    within: str | None
    is_resumed: bool
    cells: list[GridCell | None]


def lay_out(exploration: Exploration) -> tuple[list[str], list[GridRow]]:
    faults = sorted({_kind(each) for each in exploration.points})
    rows: dict[tuple[str, str, str | None, bool], list[Point]] = defaultdict(list)
    for point in sorted(exploration.points, key=lambda each: each.order):
        rows[point.op, point.where, point.within, point.phase == "resume"].append(point)
    return faults, [
        GridRow(*place, [_cell([it for it in points if _kind(it) == fault]) for fault in faults])
        for place, points in rows.items()
    ]


def _kind(point: Point) -> str:
    return point.fault.split()[0]


def _cell(points: list[Point]) -> GridCell | None:
    if not points:
        return None
    worst = max(points, key=_harm)
    style = worst.outcome if worst.outcome in _HARMLESS else "stock" if worst.stock else "finding"
    noticed = max(
        (it.detected_after_s for it in points if it.detected_after_s is not None), default=None
    )
    lost = max(each.steps_lost or 0 for each in points)
    figures = [] if noticed is None else [f"noticed in {format_duration(round(noticed))}"]
    figures += [f"{lost} step{'s' * (lost > 1)} lost"] * bool(lost)
    label = "failed" if worst.outcome == "failed" else OUTCOMES[worst.outcome]
    return GridCell(style, label, figures, [f"{it.fault}: {OUTCOMES[it.outcome]}" for it in points])


def _harm(point: Point) -> int:
    if point.outcome in _HARMLESS:
        return _HARMLESS.index(point.outcome)
    return len(_HARMLESS) + (not point.stock)
