"""Exploration: what a search tried, and what it found."""

from typing import Literal

from hangsim.diagnosis.run import Record, read_saved

Kind = Literal["silent_hang", "failed_recovery", "wrong_result", "false_success"]
Outcome = Literal[Kind, "recovered", "unharmed", "failed", "not_fired", "unknown"]
Phase = Literal["start-up", "first", "later", "last", "once", "resume"]


class Weakness(Record):
    """A finding: one cause of trouble, with a trial that shows it."""

    kind: Kind
    stock: bool
    """Any plain PyTorch job has this weakness."""
    fault: str
    after_fault: str | None = None
    """The fault that caused a restart, if `fault` strikes the restarted job."""
    where: str
    trials: int
    explanation: str
    advice: str
    command: str
    confirmed: bool
    """The trial did the same in freshly started processes. Only Ctrl-C leaves one unconfirmed."""
    env: dict[str, str]
    """Variables that the trial had, to get past torchrun's own trouble with restarts."""
    logs: str | None = None


class Point(Record):
    """One trial: a place, the fault that struck there, and what came of it."""

    where: str
    within: str | None
    """The line of a framework or of torch that the user's line had led to."""
    op: str
    rank: int
    phase: Phase
    order: int
    """Sorts places as the job comes to them, with a resumed job's last."""
    fault: str
    after_fault: str | None = None
    outcome: Outcome
    stock: bool = False
    detected_after_s: float | None = None
    """From the fault to the job's first error."""
    gone_after_s: float | None = None
    """From the fault until no rank of that attempt was left."""
    steps_lost: int | None = None


class Exploration(Record):
    """The findings of a search, the job's own first, and every trial that it made."""

    version: Literal[1] = 1
    job: str
    trials: int
    untried: int
    """Trials that the budget, or Ctrl-C, left no time for."""
    real_s: float
    findings: list[Weakness]
    points: list[Point]
    """In the order in which the search planned them."""
    notes: list[str]

    @property
    def own(self) -> list[Weakness]:
        """The findings that are not stock."""
        return [each for each in self.findings if not each.stock]

    def to_json(self) -> str:
        return self.model_dump_json(indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Exploration":
        return read_saved(cls, text)
