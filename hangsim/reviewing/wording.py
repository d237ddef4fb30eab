"""A review as rows of text, which the terminal, Markdown and HTML all show."""

import json
import math
import re

from hangsim.experiments.advice import as_flags
from hangsim.scenarios import format_duration
from hangsim.simulator.studies.odds import Chance

from . import prices
from .prices import percent
from .probe_table import PROBE_HEADINGS, StepNames, probe_rows, unguarded_lines
from .result import Fix, Review

TIMEOUT_HEADINGS = ("Timeout", "Value", "Longest healthy wait", "Verdict", "Recommended")


def likelihood(chance: Chance) -> str:
    """Goes on from "kills a healthy run with"."""
    if not chance.is_known:
        return f"an unknown chance, {_between(chance.low, chance.high)}"
    if chance.high < 1e-6:
        return "a chance of under 0.0001%"
    if chance.low > 0.999 or chance.best == 1:
        return "a chance of 100%" if chance.best == 1 else "a chance of over 99.9%"
    if chance.error > chance.best / 2:
        return f"a chance of under {percent(chance.high, math.ceil)}"
    error = f" ± {percent(chance.error, math.ceil)}" * (chance.error > chance.best / 100)
    return f"a chance of {100 * chance.best:.3g}%{error}"


def unknown_trade(review: Review) -> list[str]:
    """What the trade's curve cannot be trusted for, if anything."""
    unknown = [trade for trade in review.trade if not trade.false_timeout_known]
    if not unknown:
        return []
    first, last = (format_duration(trade.value_s) for trade in (unknown[0], unknown[-1]))
    where = f"at {first}" if first == last else f"from {first} to {last}"
    return [f"The chance is unknown {where}. The dashed lines are its bounds."]


def _between(low: float, high: float) -> str:
    return f"between {percent(low * (low >= 1e-6), math.floor)} and {percent(high, math.ceil)}"


def timeout_rows(review: Review) -> list[tuple[str, ...]]:
    repeated = StepNames(review.probes).repeated
    return [
        (
            row.name,
            format_duration(row.value_s),
            format_duration(row.longest_wait_s)
            + f" in {repeated.get(row.path or '', row.step)}" * bool(row.step)
            if row.longest_wait_s
            else "none",
            row.verdict if row.verdict_known else "unknown",
            "at most " * (not row.recommended_known) + format_duration(row.recommended_s)
            if row.recommended_s != row.value_s
            else "",
        )
        for row in review.timeouts
    ]


def sources(review: Review) -> list[str]:
    """Where the values came from."""
    alike: dict[str, list[str]] = {}
    for row in review.timeouts:
        alike.setdefault(row.source, []).append(row.name)
    return [f"{', '.join(names)}: {source}" for source, names in alike.items()]


def probe_caption(review: Review) -> str:
    mended = any(row.verdict == "too_short" for row in review.timeouts)
    are = "may be" if review.is_in_doubt else "are"
    values = f", once the timeouts that {are} too short have their recommended values" * mended
    return f"The worst that one failing rank does{values}"


def titled(fix: Fix) -> str:
    return ": ".join(filter(None, (fix.title, prices.saving(fix))))


def outcome(fix: Fix) -> str:
    return f"{'Simulated' if fix.simulated else 'Calculated'}: {fix.outcome}"


def leads(review: Review) -> list[str]:
    """What to change first, a line each."""
    return [titled(fix) for fix in prices.leading(review)]


def as_scenario(fix: Fix) -> str:
    """How to make the same change to the file that was reviewed."""
    changes = {
        key: json.dumps(value) if isinstance(value, list) else value
        for key, value in fix.overrides.items()
        if key not in ("faults", "program")
    }
    steps = "add the steps in the comments" * ("program" in fix.overrides)
    return "; ".join(filter(None, (as_flags(changes), steps)))


def markdown(review: Review) -> str:
    lines = [f"## Timeout review of {_escaped(review.scenario)}", "", _escaped(review.summary), ""]
    if review.goodput:
        lines += [f"{n}. {line}" for n, line in enumerate(map(_escaped, leads(review)), 1)] + [""]
        lines += _table(prices.LOSS_HEADINGS, prices.loss_rows(review.goodput))
        lines += [*(f"- {_escaped(line)}" for line in prices.findings(review.goodput)), ""]
    lines += _table(TIMEOUT_HEADINGS, timeout_rows(review))
    lines += [*(f"- {_escaped(source)}" for source in sources(review)), ""]
    if review.probes:
        lines += [f"### {probe_caption(review)}", "", *_table(PROBE_HEADINGS, probe_rows(review))]
    for title, items in (
        ("Unguarded", unguarded_lines(review)),
        ("Traps", [trap.text for trap in review.traps]),
    ):
        lines += [f"### {title}", "", *(f"- {_escaped(item)}" for item in items), ""] * bool(items)
    for fix in review.fixes:
        code = ["    " + " ".join(line.splitlines()) for line in fix.lines]
        lines += [
            f"### Fix: {titled(fix)}",
            "",
            *code,
            "",
            _escaped(outcome(fix)),
            "",
        ]
        lines += [f"In the scenario: {_escaped(as_scenario(fix))}", ""]
    return "\n".join([*lines, *map(_escaped, review.notes)]).rstrip() + "\n"


def _table(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> list[str]:
    cells = [headings, ("---",) * len(headings), *(tuple(map(_escaped, row)) for row in rows)]
    return [*(f"| {' | '.join(row)} |" for row in cells), ""]


def _escaped(text: str) -> str:
    """Users' names must not act as Markdown or HTML. An underscore within a word does not."""
    one_line = " ".join(text.split())
    return re.sub(r"[\\`*\[\]<>|#&~@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line)
