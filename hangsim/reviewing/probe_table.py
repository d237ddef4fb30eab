"""A review's probes as text: those that end alike share a row, and each step has its own name."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial

from hangsim.scenarios import format_duration

from .result import Probe, Review

PROBE_HEADINGS = ("One rank", "Just before", "Noticed in", "Gone in", "GPU-hours", "Work lost")
_ALIKE_SHARE = 0.9
_ALIKE_WITHIN_S = 5


class StepNames:
    """A name that several steps have also says which step comes before, or else gives the path."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        """All of a review's, in the order of the program."""
        plain = {each.path: each.step + f" of {each.group}" * bool(each.group) for each in probes}
        earlier = ["", *(f" after {name}" for name in plain.values())]
        longer = {
            at: name + after for (at, name), after in zip(plain.items(), earlier, strict=False)
        }
        uses, longer_uses = Counter(plain.values()), Counter(longer.values())
        self.repeated = {
            at: longer[at] if longer_uses[longer[at]] == 1 else f"{name} at {at}"
            for at, name in plain.items()
            if uses[name] > 1
        }
        self._names = plain | self.repeated

    def listed(self, probes: Sequence[Probe]) -> str:
        always = {probe.path for probe in probes if not probe.first_pass}
        paths = {probe.path for probe in probes}
        in_order = (at for at in self._names if at in paths)
        names = ["the first " * (at not in always) + self._names[at] for at in in_order]
        more = f" and {len(names) - 4} more" if len(names) > 5 else ""
        return ", ".join(names[:4] if more else names) + more


def probe_rows(review: Review) -> list[tuple[str, ...]]:
    """Each row shows the worst of its probes, and the costliest row comes first."""
    names, noticed = StepNames(review.probes), [each for each in review.probes if not each.reason]
    rows = [
        same_ranks
        for same_cause in _by(noticed, lambda probe: (probe.fault, probe.timeout or probe.symptom))
        for as_long in _close(same_cause, gone_s)
        for as_soon in _close(as_long, lambda probe: probe.noticed_after_s or 0)
        for same_ranks in _by_ranks(as_soon)
    ]
    rows.sort(key=lambda probes: -max(map(gone_s, probes)))
    return list(map(partial(_row, names), rows))


def unguarded_lines(review: Review) -> list[str]:
    names = StepNames(review.probes)
    return [
        f"A {'hang' if probes[0].fault == 'hang' else 'death'} on {_ranks(probes)} before "
        f"{names.listed(probes)} is never noticed: {probes[0].reason}."
        for same_reason in _by(review.unguarded, lambda probe: (probe.fault, probe.reason))
        for probes in _by_ranks(same_reason)
    ]


def _row(names: StepNames, probes: list[Probe]) -> tuple[str, ...]:
    worst = max(probes, key=gone_s)
    slowest_s = max(probe.noticed_after_s or 0 for probe in probes)
    cause = worst.timeout or worst.symptom
    least_s, most_s = (end(probe.work_lost_s for probe in probes) for end in (min, max))
    return (
        f"{_ranks(probes)} {'hangs' if worst.fault == 'hang' else 'dies'}",
        names.listed(probes),
        f"{format_duration(slowest_s)} ({cause})" if cause else "not reported",
        "never" if worst.gone_after_s is None else format_duration(worst.gone_after_s),
        "no limit" if worst.gpu_hours_lost is None else f"{worst.gpu_hours_lost:,.1f}",
        f"{format_duration(least_s)} to " * (not _is_close(least_s, most_s))
        + format_duration(most_s),
    )


def _by(probes: Iterable[Probe], key: Callable[[Probe], Hashable]) -> list[list[Probe]]:
    groups: dict[Hashable, list[Probe]] = {}
    for probe in probes:
        groups.setdefault(key(probe), []).append(probe)
    return list(groups.values())


def _close(probes: list[Probe], time_s: Callable[[Probe], float]) -> Iterator[list[Probe]]:
    """Each is measured against the longest of its group, so small differences cannot add up."""
    group: list[Probe] = []
    for probe in sorted(probes, key=time_s, reverse=True):
        if group and not _is_close(time_s(probe), time_s(group[0])):
            yield group
            group = []
        group.append(probe)
    yield group


def _is_close(shorter_s: float, longer_s: float) -> bool:
    return shorter_s >= min(_ALIKE_SHARE * longer_s, longer_s - _ALIKE_WITHIN_S)


def _by_ranks(probes: list[Probe]) -> list[list[Probe]]:
    """By whether a step has them for rank 0, for another, or for both."""
    merged: dict[str, list[Probe]] = {}
    for at_one_step in _by(probes, lambda probe: (probe.path, probe.first_pass)):
        merged.setdefault(_ranks(at_one_step), []).extend(at_one_step)
    return list(merged.values())


def gone_s(probe: Probe) -> float:
    return math.inf if probe.gone_after_s is None else probe.gone_after_s


def _ranks(probes: Iterable[Probe]) -> str:
    is_zero = {probe.rank == 0 for probe in probes}
    return "any rank" if len(is_zero) == 2 else "rank 0" if True in is_zero else "a non-zero rank"
