"""What happened to each rank, and when: a Run's events and spans."""

import signal
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from hangsim.diagnosis import Event, Span
from hangsim.scenarios import RankSet

from ..evidence.clock import RunClock
from ..evidence.failures import distinct
from ..evidence.process import Process
from ..evidence.reading import Attempt
from .causes import CAUSAL_SLACK_S
from .experiment import Experiment
from .places import error_place, strike_place

_Kind = Literal["fault", "error", "launcher", "end"]
_MOST_SPANS = 2000


class Chronicle:
    """Tells a job's attempts in the Run's own times and ranks."""

    def __init__(
        self, experiment: Experiment, attempts: list[Attempt], clock: RunClock, end: float
    ) -> None:
        self._experiment = experiment
        self._scripted = experiment.script is not None
        self._attempts = attempts
        self._clock = clock
        self._end = end

    def spans(self) -> list[Span]:
        return [span for each in self._attempts for span in self._spans(each)]

    def events(self) -> list[Event]:
        events = []
        for number, attempt in enumerate(self._attempts):
            alike: dict[tuple[_Kind, str], list[tuple[float, int]]] = defaultdict(list)
            for rank, process in attempt.items():
                if number:
                    alike["launcher", "was started again"].append((process.life.started, rank))
                for time, kind, text in self._events(process):
                    alike[kind, text].append((time, rank))
            for (kind, text), sightings in alike.items():
                for time, together in _bunches(sightings):
                    ranks = RankSet(map(self._experiment.reported, together))
                    events.append(
                        Event(at_s=self._clock.at(time), kind=kind, ranks=ranks, text=text)
                    )
        return sorted(events, key=lambda event: event.at_s)

    def _events(self, process: Process) -> Iterator[tuple[float, _Kind, str]]:
        for time, index, label in process.faults.struck[:20]:
            where = strike_place(process, time, label, self._scripted)
            struck = f"was struck by {self._experiment.faults[index].fault}"
            yield time, "fault", f"{struck} in {where}" if where else struck
        for error in distinct(process.errors):
            verb = "logged" if error.is_logged else "raised" if error.is_fatal else "caught"
            where = error_place(process, error, self._scripted)
            yield error.time, "error", f"{verb} {error.symptom}" + (f" in {where}" if where else "")
        for time, number in process.life.signals:
            yield time, "launcher", f"was sent {signal.Signals(number).name}"
        if process.life.ended and process.fate != "terminated":
            yield process.life.ended, "end", process.ending

    def _spans(self, attempt: Attempt) -> Iterator[Span]:
        kinds: dict[str, Literal["work", "stalled"]] = {"work": "work", "stall": "stalled"}
        for rank, process in attempt.items():
            calls = list(process.calls.values())[-(_MOST_SPANS // len(attempt)) :]
            for call, following in zip(calls, [*calls[1:], None], strict=False):
                # A call that is still on its way when the next begins no longer holds the rank.
                ends = (
                    call.ended,
                    following.began if following else None,
                    process.life.ended,
                    self._end,
                )
                yield Span(
                    rank=self._experiment.reported(rank),
                    start_s=self._clock.at(call.began),
                    end_s=self._clock.at(min(filter(None, ends))),
                    label=call.label or call.op,
                    kind=kinds.get(call.op, "call"),
                )


def _bunches(sightings: list[tuple[float, int]]) -> list[tuple[float, list[int]]]:
    """The ranks that did a thing at about the same time, and when the first of them did."""
    bunches: list[tuple[float, list[int]]] = []
    for time, rank in sorted(sightings):
        if not bunches or time > bunches[-1][0] + CAUSAL_SLACK_S:
            bunches.append((time, []))
        bunches[-1][1].append(rank)
    return bunches
