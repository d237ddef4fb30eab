"""A review's goodput, and what each fix saves, as text."""

import math
from collections.abc import Callable

from hangsim.scenarios import format_duration

from .result import Fix, Goodput, Review

LOSS_HEADINGS = ("Lost to", "Share of the time", "GPU-hours a month")
CAUSES = {
    "detection": "Noticing failures",
    "restart": "Restarting",
    "redone_work": "Work done again",
    "checkpoints": "Checkpoints",
    "false_kills": "Healthy runs killed",
}
_LEADING = 3


def hours(gpu_hours: float) -> str:
    """To three figures: no failure rate is known better."""
    rounded = float(f"{abs(gpu_hours):.3g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:.1f}"


def about(length_s: float) -> str:
    return format_duration(round(length_s / 60) * 60 if length_s > 600 else length_s)


def headline(goodput: Goodput) -> str:
    failures = goodput.failures_per_month
    count = f"{failures:,.0f}" if failures >= 10 else f"{failures:.2g}"
    about = "" if goodput.known else "an uncertain "
    return (
        f"With {count} failures a month, the job trains {about}{goodput.ettr:.1%} of the time and "
        f"loses {hours(goodput.gpu_hours_lost_per_month)} GPU-hours."
    )


def loss_rows(goodput: Goodput) -> list[tuple[str, ...]]:
    total = goodput.lost_to.total or 1.0
    return [
        (CAUSES[cause], f"{share:.1%}", hours(goodput.gpu_hours_lost_per_month * share / total))
        for cause, share in goodput.lost_to
    ]


def findings(goodput: Goodput) -> list[str]:
    """The best values, and what each monitor is worth."""
    lines = [f"A failure ends the job in {format_duration(goodput.downtime_s)} on average."]
    if goodput.best_checkpoint_interval_s and goodput.checkpoint_interval_s:
        best, now = about(goodput.best_checkpoint_interval_s), about(goodput.checkpoint_interval_s)
        lines.append(f"The checkpoint interval that costs least is {best}. It is now {now}.")
    if goodput.best_timeout_s and goodput.timeout_s:
        best, now = about(goodput.best_timeout_s) + _risk(goodput), about(goodput.timeout_s)
        what = "The timeout, as one value for all groups,"
        lines.append(f"{what} that costs least is {best}. It is now {now}.")
    for monitor in goodput.monitors:
        lines.append(f"The monitor {monitor.name} {_effect(monitor.gpu_hours_saved_per_month)}.")
    return lines


def _risk(goodput: Goodput) -> str:
    if goodput.safe_timeout_s == goodput.best_timeout_s:
        return ""
    share = goodput.best_timeout_risk or 0
    kills = f"it kills up to {percent(share, math.ceil)} of healthy runs"
    risk = f", but {kills if share >= 1e-6 else 'it leaves little room'}"
    if goodput.safe_timeout_s is None:
        return risk
    return f"{risk}. The cheapest safe one is {about(goodput.safe_timeout_s)}"


def percent(chance: float, rounded: Callable[[float], int]) -> str:
    """To two figures, and never towards the inside of the bounds."""
    unit = 10.0 ** (math.floor(math.log10(chance)) - 1) if chance else 1.0
    return f"{100 * unit * rounded(round(chance / unit, 6)):.10f}".rstrip("0").rstrip(".") + "%"


def saving(fix: Fix) -> str:
    """Empty without `failures`."""
    if fix.gpu_hours_saved_per_month is None:
        return ""
    return _effect(fix.gpu_hours_saved_per_month) + ", with odds unknown" * (not fix.saving_known)


def leading(review: Review) -> list[Fix]:
    """The fixes to make first. With prices, only those that save something."""
    worthwhile = (f for f in review.fixes if not review.goodput or _counts(f, review.goodput))
    return list(worthwhile)[:_LEADING]


def _counts(fix: Fix, goodput: Goodput) -> bool:
    return (fix.gpu_hours_saved_per_month or 0) > goodput.gpu_hours_lost_per_month / 1000


def _effect(saved: float) -> str:
    if abs(saved) < 0.05:
        return "saves no GPU-hours"
    return f"{'saves' if saved > 0 else 'costs'} {hours(saved)} GPU-hours a month"
