"""The Run of real processes."""

from pydantic import BaseModel, ConfigDict, Field

from hangsim.diagnosis import Run
from hangsim.scenarios import Expectation, RankSet, Symptom

from . import stacks, timers
from .stacks import StackRow


class ErrorRow(BaseModel):
    """An error that a rank raised or logged."""

    model_config = ConfigDict(frozen=True)

    rank: int
    attempt: int
    at_s: float
    symptom: Symptom
    message: str
    where: str | None
    caught: bool
    """It was raised, and did not reach the top of the script."""


class ObservedRun(Run):
    """A Run of real processes, with the evidence that only they leave."""

    errors: list[ErrorRow] = Field(default_factory=list)
    stacks: list[StackRow] = Field(default_factory=list)
    restart_error: ErrorRow | None = None
    """The first error of the last attempt, if that is a restart which failed too."""
    unseen: list[int] = Field(default_factory=list)
    """Ranks that the job's world size implies, and of which nothing was seen."""
    real_s: float | None = None
    """What the run took by the wall clock, start-up included."""
    capped: list[timers.TimeoutRow] = Field(default_factory=list)
    """The timeouts that `cap_timeouts` cut."""
    timers_left: list[timers.TimeoutRow] = Field(default_factory=list)
    """The timeouts that were still running in a fast-forwarded job that hung."""

    def unmet(self, expected: Expectation) -> list[str]:
        """That all went well cannot be told from some of the ranks."""
        lines = super().unmet(expected)
        all_well = (expected.status == "completed", expected.symptom == "none")
        if self.unseen and (any(all_well) or expected.culprits == RankSet()):
            lines.append(
                f"nothing was seen of {RankSet(self.unseen).label}, so the job may have failed "
                "there. Run inject on each node with one --run-dir, and Python without -I, -E or -S"
            )
        return lines

    def story(self) -> str:
        return "\n\n".join([super().story(), *map("\n".join, self.stack_reports())])

    def stack_reports(self) -> list[list[str]]:
        """For the culprits and then the victims: a heading, and their innermost frames."""
        return stacks.reports(self.stacks, RankSet(self.culprits))
