"""A review as rows of text, which the terminal, Markdown and HTML all show."""

import math
import re
from collections.abc import Callable, Hashable, Iterable

from hangsim.experiments.advice import as_flags
from hangsim.scenarios import format_duration
from hangsim.simulator.studies.odds import Chance

from .result import Fix, Probe, Review

TIMEOUT_HEADINGS = ("Timeout", "Value", "Longest healthy wait", "Verdict", "Recommended")
PROBE_HEADINGS = ("One rank", "Just before", "Noticed in", "Gone in", "GPU-hours")


def likelihood(chance: Chance) -> str:
    """Goes on from "kills a healthy run with"."""
    if not chance.is_known:
        return f"an unknown chance, {_between(chance.low, chance.high)}"
    if chance.high < 1e-6:
        return "a chance of under 0.0001%"
    if chance.low > 0.999 or chance.best == 1:
        return "a chance of 100%" if chance.best == 1 else "a chance of over 99.9%"
    if chance.error > chance.best / 2:
        return f"a chance of under {_percent(chance.high, math.ceil)}"
    error = f" ± {_percent(chance.error, math.ceil)}" * (chance.error > chance.best / 100)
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
    return f"between {_percent(low * (low >= 1e-6), math.floor)} and {_percent(high, math.ceil)}"


def _percent(chance: float, rounded: Callable[[float], int]) -> str:
    """To two figures, and never towards the inside of the bounds."""
    unit = 10.0 ** (math.floor(math.log10(chance)) - 1) if chance else 1.0
    return f"{100 * unit * rounded(round(chance / unit, 6)):.10f}".rstrip("0").rstrip(".") + "%"


def timeout_rows(review: Review) -> list[tuple[str, ...]]:
    return [
        (
            row.name,
            format_duration(row.value_s),
            format_duration(row.longest_wait_s) + f" in {row.step}" * bool(row.step)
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


def as_scenario(fix: Fix) -> str:
    """How to make the same change to the file that was reviewed."""
    changes = {
        key: value for key, value in fix.overrides.items() if key not in ("faults", "program")
    }
    steps = "add the steps in the comments" * ("program" in fix.overrides)
    return "; ".join(filter(None, (as_flags(changes), steps)))


def probe_rows(review: Review) -> list[tuple[str, ...]]:
    """Probes that end alike share a row, which shows their worst. The costliest come first."""

    def ending(probe: Probe) -> Hashable:
        is_quick = _cost(probe) < 60
        return probe.timeout or probe.symptom, probe.gone_after_s is None, is_quick

    rows: list[tuple[str, ...]] = []
    noticed = (probe for probe in review.probes if not probe.reason)
    for probes in sorted(_alike(noticed, ending), key=lambda same: -max(map(_cost, same))):
        worst = max(probes, key=_cost)
        slowest_s = max(probe.noticed_after_s or 0 for probe in probes)
        cause = worst.timeout or worst.symptom
        rows.append(
            (
                f"{_ranks(probes)} {'hangs' if worst.fault == 'hang' else 'dies'}",
                _steps(probes),
                f"{format_duration(slowest_s)} ({cause})" if cause else "not reported",
                "never" if worst.gone_after_s is None else format_duration(worst.gone_after_s),
                "no limit" if worst.gpu_hours_lost is None else f"{worst.gpu_hours_lost:,.1f}",
            )
        )
    return rows


def unguarded_lines(review: Review) -> list[str]:
    return [
        f"A {'hang' if probes[0].fault == 'hang' else 'death'} on {_ranks(probes)} before "
        f"{_steps(probes)} is never noticed: {probes[0].reason}."
        for probes in _alike(review.unguarded, lambda probe: probe.reason)
    ]


def _alike(probes: Iterable[Probe], ending: Callable[[Probe], Hashable]) -> list[list[Probe]]:
    """By fault and ending, and by whether that holds for rank 0, for another, or for both."""
    at_one_step: dict[tuple[Hashable, ...], list[Probe]] = {}
    for probe in probes:
        key = (probe.fault, ending(probe), probe.path, probe.first_pass)
        at_one_step.setdefault(key, []).append(probe)
    merged: dict[tuple[Hashable, ...], list[Probe]] = {}
    for (fault, ends, _, _), same in at_one_step.items():
        merged.setdefault((fault, ends, _ranks(same)), []).extend(same)
    return list(merged.values())


def markdown(review: Review) -> str:
    lines = [f"## Timeout review of {_escaped(review.scenario)}", "", _escaped(review.summary), ""]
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
        lines += [f"### Fix: {fix.title}", "", *code, "", f"Simulated: {_escaped(fix.outcome)}", ""]
        lines += [f"In the scenario: {_escaped(as_scenario(fix))}", ""]
    return "\n".join([*lines, *map(_escaped, review.notes)]).rstrip() + "\n"


def _table(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> list[str]:
    cells = [headings, ("---",) * len(headings), *(tuple(map(_escaped, row)) for row in rows)]
    return [*(f"| {' | '.join(row)} |" for row in cells), ""]


def _escaped(text: str) -> str:
    """Users' names must not act as Markdown or HTML. An underscore within a word does not."""
    one_line = " ".join(text.split())
    return re.sub(r"[\\`*\[\]<>|#&~@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line)


def _cost(probe: Probe) -> float:
    return float("inf") if probe.gone_after_s is None else probe.gone_after_s


def _ranks(probes: Iterable[Probe]) -> str:
    is_zero = {probe.rank == 0 for probe in probes}
    return "any rank" if len(is_zero) == 2 else "rank 0" if True in is_zero else "a non-zero rank"


def _steps(probes: Iterable[Probe]) -> str:
    probes = list(probes)
    always = {probe.path for probe in probes if not probe.first_pass}
    names = (
        "the first " * (each.path not in always)
        + each.step
        + f" of {each.group}" * bool(each.group)
        for each in probes
    )
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - 4} more" if len(distinct) > 5 else ""
    return ", ".join(distinct[:4] if more else distinct) + more
