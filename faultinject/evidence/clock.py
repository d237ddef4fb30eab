"""Turns the wall clock's times into a Run's."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ..protocol.record import State
from .ledger import TRANSFERS, Ledger
from .reading import JobEvidence

#: torchrun looks at its workers every 0.1 s, and then has to start the next ones.
_LAUNCHER_REACTION_S = 0.25
_LONGEST_TRANSFER_S = 0.5


@dataclass(frozen=True)
class RunClock:
    """A Run's time: from when the ranks were ready, in the scenario's own seconds."""

    origin: float
    #: Real seconds for each of the Run's.
    scale: float
    #: Spans that no scale shortened, in order and apart. They count at their real length.
    unscaled: list[tuple[float, float]]

    @classmethod
    def of(
        cls,
        evidence: JobEvidence,
        scale: float,
        fallback_origin: float,
        *,
        less_calls: bool = False,
    ) -> "RunClock":
        """`less_calls` leaves the cost of collectives unscaled too, for a finished job."""
        spans = list(_transfers(evidence)) if less_calls and scale != 1 else []
        for process in evidence.processes.values() if scale != 1 else ():
            ended = process.life.ended or float("inf")
            if process.member.stands_for:
                continue
            if process.life.signals:
                spans.append((process.life.signals[0][0], ended))
            if process.python.under_torchrun:
                # A fresh interpreter takes seconds to import torch, and a while to let go of it.
                spans.append((process.life.started, process.life.ready or ended))
                spans.append((process.life.leaving or ended, ended + _LAUNCHER_REACTION_S))
        merged: list[tuple[float, float]] = []
        for since, until in sorted(spans):
            if merged and since <= merged[-1][1]:
                earlier, latest = merged.pop()
                since, until = earlier, max(until, latest)
            merged.append((since, until))
        return cls(evidence.origin or fallback_origin, scale, merged)

    def at(self, time: float) -> float:
        time = max(time, self.origin)
        real_s = self._unscaled_before(time) - self._unscaled_before(self.origin)
        return round(max(0.0, time - self.origin - real_s) / self.scale + real_s, 3)

    def _unscaled_before(self, time: float) -> float:
        begun = bisect.bisect(self.unscaled, (time,))
        if not begun:
            return 0.0
        since, until = self.unscaled[begun - 1]
        return self._totals[begun - 1] + min(until, time) - since

    @cached_property
    def _totals(self) -> list[float]:
        return [0.0, *itertools.accumulate(until - since for since, until in self.unscaled)]


def _transfers(evidence: JobEvidence) -> Iterator[tuple[float, float]]:
    """The spans in which every rank was in one call, so that no timer mattered."""
    for attempt in evidence.attempts():
        ledger = Ledger(attempt)
        for call in attempt[min(attempt)].calls.values() if attempt else ():
            if call.group and call.op not in TRANSFERS:
                made = ledger.counterparts(call).values()
                if len(made) == len(attempt) and all(each.state == State.DONE for each in made):
                    since = max(each.began for each in made)
                    until = max(each.ended or since for each in made)
                    yield since, min(max(until, since), since + _LONGEST_TRANSFER_S)
