"""The places at which a rank's main thread can be."""

from dataclasses import dataclass

from hangsim.scenarios import Step, format_duration
from hangsim.scenarios.steps import Checkpoint, Loop, Spread, Work

from ..time.arrays import Action


@dataclass(frozen=True)
class Instruction:
    """One stage of a step, such as fetching the NCCL id within a first all_reduce."""

    action: Action
    where: str
    loops: tuple[Loop, ...]
    """Those around it, outermost first."""
    step: Step | None

    @property
    def is_work(self) -> bool:
        return isinstance(self.step, Work | Checkpoint)

    @property
    def takes(self) -> str:
        """How long its work takes, in words."""
        if not isinstance(self.step, Work | Checkpoint):
            return ""
        if isinstance(self.step.takes, Spread):
            return f"{format_duration(self.step.takes.median)} at the median"
        return format_duration(self.step.takes)
