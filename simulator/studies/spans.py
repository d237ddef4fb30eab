"""What a few ranks do over time, for pictures."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Literal

import numpy as np

from hangsim.diagnosis import Span
from hangsim.scenarios import Scenario, Step
from hangsim.scenarios.steps import Checkpoint, Loop, Work

from ..c10d.waits import Waits
from ..program.interpreter import Program
from ..program.watcher import Watcher
from ..simulation import play
from ..time.arrays import Action, Ints, Mask
from ..time.clock import seconds

Kind = Literal["work", "call", "stalled", "loop"]
Mark = tuple[float, str, Kind | None]

_FIRST_KEPT = 100
_LAST_KEPT = 200


def follow(scenario: Scenario, ranks: Iterable[int]) -> list[Span]:
    """The steps of these ranks. The middle of a long job is one span of the kind `loop`."""
    watcher = _Follower(sorted(set(ranks)))
    run = play(scenario, watcher)
    # A deadlock ends nothing, so its last spans go on past the last event.
    last_s = run.ended_at_s * 1.25 + 1 if run.ended_by == "deadlock" else run.ended_at_s
    spans = []
    for rank, marks in watcher.marks.items():
        for (start_s, label, kind), (end_s, _, _) in marks.pairs(last_s):
            if kind and end_s > start_s:
                spans.append(Span(rank=rank, start_s=start_s, end_s=end_s, label=label, kind=kind))
    return spans


class _Marks:
    """When one rank began each of its steps: the first ones, and the latest."""

    def __init__(self) -> None:
        self.latest: Mark = (0.0, "", None)
        self._first: list[Mark] = []
        self._last: deque[Mark] = deque(maxlen=_LAST_KEPT)

    def add(self, mark: Mark) -> None:
        self.latest = mark
        if len(self._last) == _LAST_KEPT:
            self._first[-1] = (self._first[-1][0], "more steps", "loop")
        (self._first if len(self._first) < _FIRST_KEPT else self._last).append(mark)

    def pairs(self, end_s: float) -> Iterator[tuple[Mark, Mark]]:
        marks: list[Mark] = [*self._first, *self._last, (end_s, "", None)]
        return pairwise(marks)


class _Follower(Watcher):
    """Marks the steps of a few ranks."""

    draws_picture = True
    wants_culprits = False

    def __init__(self, ranks: list[int]) -> None:
        self.marks = {rank: _Marks() for rank in ranks}
        self.followed = np.array(ranks, np.int64)

    def attach(self, program: Program, waits: Waits) -> None:
        self._clock = program.clock
        program.ranks.on_leave.add(partial(self._mark, "", None))

    def before(self, step: Step) -> list[Action]:
        if isinstance(step, Loop):
            return []
        return [partial(self._mark, step.label, _kind(step))]

    def crossed(self, step: Step, runners: Mask, starts: Ints) -> None:
        for rank, start in zip(self.followed.tolist(), starts.tolist(), strict=True):
            if runners[rank] and not isinstance(step, Loop):
                self.marks[rank].add((seconds(start), step.label, _kind(step)))

    def stalled(self, ranks: Ints) -> None:
        self._mark("stalled", "stalled", ranks)

    def skipped(self, ranks: Ints, until: int) -> None:
        for marks in self._marks_of(ranks):
            _, label, kind = marks.latest
            marks.add((seconds(self._clock.now), "more iterations", "loop"))
            marks.add((seconds(until), label, kind))

    def _mark(self, label: str, kind: Kind | None, ranks: Ints) -> Ints:
        for marks in self._marks_of(ranks):
            marks.add((seconds(self._clock.now), label, kind))
        return ranks

    def _marks_of(self, ranks: Ints) -> list[_Marks]:
        followed = self.followed[np.isin(self.followed, ranks)]
        return [self.marks[rank] for rank in followed.tolist()]


def _kind(step: Step) -> Kind:
    return "work" if isinstance(step, Work | Checkpoint) else "call"
