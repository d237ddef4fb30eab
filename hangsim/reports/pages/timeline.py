"""Lays out the timeline: a lane for each set of like ranks, with faults and running timers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from hangsim.diagnosis import Run, predicate
from hangsim.diagnosis.lanes import Lane, lanes
from hangsim.scenarios import format_duration

from .shapes import WIDTH, SvgShape, fitted, short_label

LEFT, RIGHT = 170, WIDTH - 95
_TOP, _LANE_HEIGHT = 34, 58
_SQUEEZE = 0.3
_TICK_GAP = 72


@dataclass(frozen=True)
class Timeline:
    """The picture of what the ranks did over time, and which timeouts were running."""

    height: int
    ticks: list[SvgShape]
    names: list[SvgShape]
    fates: list[SvgShape]
    spans: list[SvgShape]
    timers: list[SvgShape]
    marks: list[SvgShape]


class _Axis:
    """The time axis: linear between the moments that matter, with long stretches squeezed.

    A hang's ten minutes would otherwise be a hair at the end of a month's training.
    """

    def __init__(self, run: Run) -> None:
        self.end_s = max(run.ended_at_s, 1e-6, *(span.end_s for span in run.spans))
        rank = lanes(run)[0].ranks.first
        skipped = [span for span in run.spans if span.kind == "loop" and span.rank == rank]
        hidden = (skipped[0].start_s, skipped[-1].end_s) if skipped else (0.0, 0.0)
        news = (*(event.at_s for event in run.timeline), *hidden, run.ended_at_s)
        self.moments = sorted({0.0, self.end_s, *(at for at in news if 0 < at < self.end_s)})
        lengths = (
            min(later - earlier, 60) if hidden[0] <= earlier < hidden[1] else later - earlier
            for earlier, later in pairwise(self.moments)
        )
        reach = list(accumulate((length**_SQUEEZE for length in lengths), initial=0.0))
        self._places = [LEFT + (RIGHT - LEFT) * each / reach[-1] for each in reach]

    def __call__(self, at_s: float) -> float:
        return float(np.interp(at_s, self.moments, self._places))


def lay_out(run: Run) -> Timeline:
    axis, shown = _Axis(run), lanes(run)
    picture = Timeline(
        _TOP + _LANE_HEIGHT * len(shown), list(_ticks(run, axis)), [], [], [], [], []
    )
    for index, lane in enumerate(shown):
        y = _TOP + _LANE_HEIGHT * index
        style = "culprit" if lane.is_culprit else ""
        name = short_label(lane.ranks)
        picture.names.append(SvgShape(style, LEFT - 12, y, text=name, hint=str(lane.ranks)[:200]))
        picture.fates.append(SvgShape(lane.row.fate, RIGHT + 12, y, text=lane.row.fate))
        picture.spans.extend(_spans(run, lane, axis, y))
        picture.timers.extend(_timers(run, lane, axis, y))
        picture.marks.extend(
            SvgShape(event.kind, axis(event.at_s), y, hint=predicate(event.ranks, event.text))
            for event in run.timeline
            if event.kind in ("fault", "error") and event.ranks & lane.ranks
        )
    return picture


def _ticks(run: Run, axis: _Axis) -> Iterator[SvgShape]:
    last = -float("inf")
    for at_s in axis.moments:
        x = axis(at_s)
        if at_s == axis.end_s or (x - last >= _TICK_GAP and RIGHT - x >= _TICK_GAP):
            last = x
            is_endless = run.ended_by == "deadlock" and at_s > run.ended_at_s
            yield SvgShape(
                "tick", x, _TOP, text="for ever" if is_endless else format_duration(at_s)
            )


def _spans(run: Run, lane: Lane, axis: _Axis, y: float) -> Iterator[SvgShape]:
    for span in run.spans:
        x = axis(span.start_s)
        width = axis(span.end_s) - x
        if span.rank == lane.ranks.first and width > 0.05:
            length = format_duration(span.end_s - span.start_s)
            hint = f"{span.label}: {length} from {format_duration(span.start_s)}"
            yield SvgShape(span.kind, x, y, width, fitted(span.label, width - 22), hint)


def _timers(run: Run, lane: Lane, axis: _Axis, y: float) -> Iterator[SvgShape]:
    waits = [wait for wait in (*run.waits, *run.stuck) if lane.ranks.first in wait.ranks]
    for wait in waits[:1]:
        x = axis(wait.since_s)
        if wait.timeout and not wait.unguarded:
            name, value_s = wait.timeout.name, wait.timeout.value_s
            style, text = "timer", f"{name} timeout, {format_duration(value_s)}"
            until_s, hint = wait.since_s + value_s, wait.timeout.source
        elif wait.unguarded:
            style, text, until_s, hint = "timer none", "no timer", axis.end_s, wait.unguarded
        else:
            continue
        width = axis(min(until_s, lane.row.at_s or until_s)) - x
        yield SvgShape(style, x, y, width, fitted(text, WIDTH - x), hint)
