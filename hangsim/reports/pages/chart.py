"""Lays out a review's trade: as a timeout grows, fewer false kills and costlier hangs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from hangsim.reviewing import Review
from hangsim.reviewing.result import Trade
from hangsim.scenarios import format_duration

from .shapes import SvgShape

LEFT, RIGHT, TOP, BOTTOM = 56, 470, 40, 200
_TICKS_S = (1, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400)


@dataclass(frozen=True)
class Chart:
    """One curve over the values that a timeout could have, with the present one marked."""

    title: str
    style: str
    points: str
    x_ticks: list[SvgShape]
    y_ticks: list[SvgShape]
    rules: list[SvgShape]
    bounds: list[str]
    """The lowest and the highest that the curve may be, if it is not known."""


def lay_out(review: Review) -> list[Chart]:
    if not review.trade:
        return []
    values_s = [trade.value_s for trade in review.trade]
    low, high = math.log(values_s[0]), math.log(values_s[-1])
    row = next(row for row in review.timeouts if row.name == review.trade[0].timeout)

    def x(value_s: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log(value_s) - low) / (high - low)

    rules = [SvgShape("now", x(row.value_s), TOP - 20, text=f"now {format_duration(row.value_s)}")]
    if row.recommended_s != row.value_s:
        text = f"recommended {format_duration(row.recommended_s)}"
        rules.append(SvgShape("recommended", x(row.recommended_s), TOP - 6, text=text))
    ticks_s = (tick for tick in _TICKS_S if values_s[0] <= tick <= values_s[-1])
    x_ticks = [SvgShape("tick", x(tick), BOTTOM, text=format_duration(tick)) for tick in ticks_s]

    def chart(
        title: str, style: str, curves: list[list[float]], top: float, label: Callable[[float], str]
    ) -> Chart:
        def y(value: float) -> float:
            return BOTTOM - (BOTTOM - TOP) * value / top

        lines = [
            " ".join(f"{x(at):.1f},{y(up):.1f}" for at, up in zip(values_s, ys, strict=True))
            for ys in curves
        ]
        points, bounds = (lines[0], []) if len(lines) == 1 else ("", lines)
        y_ticks = [SvgShape("tick", LEFT, y(each), text=label(each)) for each in (0, top / 2, top)]
        return Chart(title, style, points, x_ticks, y_ticks, rules, bounds)

    sides = (0,) if all(trade.false_timeout_known for trade in review.trade) else (-1, 1)
    chances = [[_bound(trade, side) for trade in review.trade] for side in sides]
    hours = [trade.gpu_hours_lost for trade in review.trade]
    magnitude = 10 ** math.floor(math.log10(max(hours)))
    most_hours = math.ceil(max(hours) / magnitude) * magnitude
    return [
        chart("Chance that it kills a healthy run", "risk", chances, 1, "{:.0%}".format),
        chart("GPU-hours lost in one hang", "cost", [hours], most_hours, "{:,g}".format),
    ]


def _bound(trade: Trade, side: int) -> float:
    return min(1.0, max(0.0, trade.false_timeout_probability + side * trade.false_timeout_error))
