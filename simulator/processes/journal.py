"""What a job reports while it runs: its errors, its log lines and its timeline."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

import numpy as np

from hangsim.diagnosis import SIMULATED, ErrorStamp, Event
from hangsim.scenarios.pytorch.versions import facts

from ..time.arrays import Ints, Mask, set_of
from ..time.clock import Clock, Phase, seconds, ticks
from ..time.hooks import Hook
from ..time.state import Part
from .messages import Message, Text, Trouble

Kind = Literal["step", "fault", "wait", "error", "launcher", "end"]
Style = Literal["raised", "logged", "plain", "launcher", "agent"]
"""How a line is framed: as a traceback, a C++ log, bare, a launcher's, or torchrun's."""

_ONE_ENTRY = ticks(60)


@dataclass(frozen=True)
class Printed:
    """Standard error that some ranks wrote."""

    at: int
    ranks: Ints
    text: Text
    style: Style


class Journal(Part):
    """The standard error of every rank, and what a reader would make of it."""

    def __init__(self, clock: Clock, world_size: int, torch: str) -> None:
        super().__init__(clock)
        self.on_first_error: Hook[[]] = Hook()
        """Called in its instant, when all who fail with it have, and before anyone reacts."""
        self.first_error: Trouble | None = None
        self.detected_at: int | None = None
        self.first_reporter = 0
        self.reporters: Mask = np.zeros(world_size, np.bool_)
        """The ranks that had an error in the instant of the first."""
        self.lines: list[Printed] = []
        self._first_stamp: ErrorStamp | None = None
        self._observed_at: int | None = None
        self.torch = torch
        self._world_size = world_size
        self._events: dict[tuple[Kind, str, int], Mask] = {}
        self._last_event_at: dict[tuple[Kind, str], int] = {}

    @property
    def has_trouble(self) -> bool:
        return self._observed_at is not None

    def message(self, name: str, /, **fields: object) -> Message:
        return Message(name, self.torch, nccl=facts(self.torch).nccl_version, **fields)

    def report(self, ranks: Ints, error: Trouble) -> None:
        if error.symptom is None:
            return
        self.foresee(ranks[:0] if error.outside else ranks)
        stamp = ErrorStamp(self.clock.now, error.symptom, int(ranks.min()), is_own=error.own)
        if self._first_stamp is None or SIMULATED.first([self._first_stamp, stamp]):
            self._first_stamp, self.first_error = stamp, error
            self.detected_at, self.first_reporter = self.clock.now, int(ranks.min())

    def foresee(self, ranks: Ints) -> None:
        """Something has failed on these ranks. The first such moment is the one to explain."""
        if self._observed_at is None:
            self._observed_at = self.clock.now
            self.clock.at(self.clock.now, Phase.OBSERVE, self.on_first_error)
        if self._observed_at == self.clock.now:
            self.reporters[ranks] = True

    def write(self, ranks: Ints, text: Text, style: Style) -> None:
        if ranks.size and not (isinstance(text, Message) and text.wording is None):
            self.lines.append(Printed(self.clock.now, ranks, text, style))

    def note(self, kind: Kind, ranks: Ints, text: str) -> None:
        """Adds to the timeline. What is said again joins the last entry that says it.

        A failure or an end does so only for a minute, because its time is what a reader is after.
        """
        if not ranks.size:
            return
        now, at = self.clock.now, self._last_event_at.get((kind, text))
        if at is None or (kind not in ("step", "fault") and now - at >= _ONE_ENTRY):
            self._last_event_at[kind, text] = at = now
            self._events[kind, text, at] = np.zeros(self._world_size, np.bool_)
        self._events[kind, text, at][ranks] = True

    def timeline(self) -> list[Event]:
        return [
            Event(at_s=seconds(at), kind=kind, ranks=set_of(ranks), text=text)
            for (kind, text, at), ranks in self._events.items()
        ]


def timestamp(time: int) -> datetime:
    """A date for a log line. Simulated jobs start on a fixed day, so that their logs repeat."""
    return datetime(2025, 1, 1) + timedelta(microseconds=time // 1000)
