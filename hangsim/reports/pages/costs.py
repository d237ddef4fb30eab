"""Lays out what a job loses in a month, against its timeout and against its checkpoint interval."""

import math
from collections.abc import Iterator

from hangsim.reviewing.prices import about
from hangsim.reviewing.result import Goodput, Price
from hangsim.scenarios import format_duration

from .chart import BOTTOM, LEFT, RIGHT, TOP, Chart
from .shapes import SvgShape

_TICKS_S = (1, 10, 60, 120, 300, 600, 1800, 3600, 7200, 6 * 3600, 86400, 7 * 86400)
_NARROWEST_TICKS = 40
_NOTICEABLE = 1.02


def lay_out(goodput: Goodput) -> Iterator[Chart]:
    safe_s = goodput.safe_timeout_s or goodput.best_timeout_s
    for title, prices, now_s, best_s, mark in (
        (
            "timeout of all groups",
            goodput.by_timeout,
            goodput.timeout_s,
            safe_s,
            "best" if safe_s == goodput.best_timeout_s else "cheapest safe",
        ),
        (
            "checkpoint interval",
            goodput.by_interval,
            goodput.checkpoint_interval_s,
            goodput.best_checkpoint_interval_s,
            "best",
        ),
    ):
        if len(prices) > 1 and now_s and best_s:
            yield _chart(f"GPU-hours lost a month, by the {title}", prices, now_s, best_s, mark)


def _chart(title: str, prices: list[Price], now_s: float, best_s: float, mark: str) -> Chart:
    first_s, last_s = min(now_s, prices[0].value_s), max(now_s, prices[-1].value_s)
    top = _round_top(max(price.at_most for price in prices))

    def x(value_s: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(value_s / first_s) / math.log(last_s / first_s)

    def y(gpu_hours: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * gpu_hours / top

    def line(field: str) -> str:
        return " ".join(f"{x(each.value_s):.1f},{y(getattr(each, field)):.1f}" for each in prices)

    x_ticks: list[SvgShape] = []
    for tick in (each for each in _TICKS_S if first_s <= each <= last_s):
        if not x_ticks or x(tick) - x_ticks[-1].x >= _NARROWEST_TICKS:
            x_ticks.append(SvgShape("tick", x(tick), BOTTOM, text=format_duration(tick)))
    y_ticks = [SvgShape("tick", LEFT, y(each), text=_short(each)) for each in (0, top / 2, top)]
    rules = [
        SvgShape("now", x(now_s), TOP - 20, text=f"now {about(now_s)}"),
        SvgShape("recommended", x(best_s), TOP - 6, text=f"{mark} {about(best_s)}"),
    ]
    is_in_doubt = any(each.at_most > _NOTICEABLE * each.at_least for each in prices)
    bounds = [line("at_least"), line("at_most")] if is_in_doubt else []
    return Chart(title, "cost", line("gpu_hours_lost_per_month"), x_ticks, y_ticks, rules, bounds)


def _round_top(most: float) -> float:
    magnitude = 10.0 ** math.floor(math.log10(most or 1))
    return max(1, math.ceil(most / magnitude)) * magnitude


def _short(number: float) -> str:
    scale, unit = next(each for each in ((1e6, "M"), (1e3, "k"), (0, "")) if number >= each[0])
    return f"{number / (scale or 1):g}{unit}"
