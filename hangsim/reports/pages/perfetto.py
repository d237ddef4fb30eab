"""Runs in the Trace Event Format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterator
from typing import Any

from hangsim.diagnosis import Run, awaited
from hangsim.diagnosis.lanes import lanes
from hangsim.scenarios import format_duration

TraceEvent = dict[str, Any]


def perfetto_trace(*runs: Run) -> str:
    """A process for each Run; a thread for each rank that it follows, and one for each timer."""
    events = [
        {"pid": pid, "tid": 0} | event for pid, run in enumerate(runs, 1) for event in _events(run)
    ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _events(run: Run) -> Iterator[TraceEvent]:
    yield _name("process", 0, f"{run.scenario} ({run.mode}): {run.status}")
    followed = sorted({span.rank for span in run.spans} | {lane.ranks.first for lane in lanes(run)})
    folded = {} if len(followed) == run.world_size else {e.ranks.first: e.ranks for e in lanes(run)}
    for rank in followed:
        like = f" (for {folded[rank].label})" if len(folded.get(rank, ())) > 1 else ""
        yield _name("thread", rank + 1, f"rank {rank}{like}")
    for span in run.spans:
        yield _slice(span.rank + 1, span.label, span.kind, span.start_s, span.end_s)
    for event in run.timeline:
        details = {"what": str(event)}
        instant = {"ph": "i", "name": event.text, "cat": event.kind, "ts": _us(event.at_s)}
        threads = [rank + 1 for rank in followed if rank in event.ranks]
        for tid in threads or [0]:
            yield instant | {"tid": tid, "s": "t" if tid else "p", "args": details}
    timed = ((wait, wait.timeout) for wait in run.waits if wait.timeout)
    for tid, (wait, timeout) in enumerate(timed, max(followed) + 2):
        yield _name("thread", tid, f"timer of {wait.ranks.label}")
        end_s = min(wait.since_s + timeout.value_s, run.ended_at_s)
        name = f"{timeout.name} timeout ({format_duration(timeout.value_s)})"
        details = {"waits for": awaited(wait), "source": timeout.source}
        yield _slice(tid, name, "timer", wait.since_s, end_s) | {"args": details}


def _name(what: str, tid: int, name: str) -> TraceEvent:
    return {"ph": "M", "name": f"{what}_name", "tid": tid, "args": {"name": name}}


def _slice(tid: int, name: str, kind: str, start_s: float, end_s: float) -> TraceEvent:
    start, end = _us(start_s), _us(end_s)
    return {"ph": "X", "tid": tid, "name": name, "cat": kind, "ts": start, "dur": end - start}


def _us(seconds: float) -> int:
    return max(0, round(seconds * 1e6))
