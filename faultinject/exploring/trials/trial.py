"""What is kept of one trial, and of the healthy run that it is held against."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hangsim.scenarios import Fault

from ...report import ObservedRun
from .visits import STEP, Trace, Traces, Visit, named


class Blow(NamedTuple):
    """A fault as it fell."""

    fault: Fault
    #: Counted from 0.
    attempt: int
    trace: Trace
    time: float

    @property
    def visit(self) -> Visit | None:
        at = STEP if self.fault.optimizer_step else self.fault.at_op or self.fault.at
        before = [each for each in self.trace.visits if each.time <= self.time]
        aim = (at, self.fault.optimizer_step or self.fault.nth)
        aimed = [each for each in before if (each.site.at, each.nth) == aim]
        return next(reversed(aimed or before), None)

    @property
    def where(self) -> str:
        return self.visit.site.where if self.visit else named(None)


@dataclass(frozen=True)
class TrialRun:
    """One run of the command, with its restarts and its rerun."""

    faults: Sequence[Fault]
    run: ObservedRun
    attempts: list[Traces]
    #: Its `{dir}`.
    folder: Path
    #: The command's. None if it had to be stopped.
    exit_code: int | None
    #: Why the supervisor stopped the job, if it did.
    stopped: str | None
    #: When the command failed, if it was then run again.
    requeued: float | None
    #: How stock torchrun got in the way of a restart, if it seems to have.
    restart_warning: str | None
    #: The end of its standard error.
    last_words: str
    #: By rank, the optimizer steps that its last weights have had, where those show it.
    steps_kept: dict[int, int]
    #: Which of the `same` files it did not leave, and how `same` or `check` fails otherwise.
    missing: str | None = None
    wrong: str | None = None

    @property
    def traces(self) -> list[Trace]:
        return [trace for attempt in self.attempts for trace in attempt.values()]

    @property
    def steps(self) -> int:
        """All the optimizer steps that it took, those that it took twice too."""
        return sum(max((it.steps for it in each.values()), default=0) for each in self.attempts)

    @property
    def collectives(self) -> int:
        counts = ([len(it.collectives) for it in each.values()] for each in self.attempts)
        return sum(max(each, default=0) for each in counts)

    @property
    def blow(self) -> Blow | None:
        """The last that fell. None unless every fault did."""
        if any(each.fired_at_s is None for each in self.run.faults):
            return None
        blows = [
            Blow(self.faults[index], number, trace, time)
            for number, attempt in enumerate(self.attempts)
            for trace in attempt.values()
            for time, index, _ in trace.process.faults.struck
        ]
        return max(blows, key=lambda each: each.time, default=None)

    def has_restarted_since(self, blow: Blow) -> bool:
        return blow.attempt < len(self.attempts) - 1 or (self.requeued or 0) > blow.time
