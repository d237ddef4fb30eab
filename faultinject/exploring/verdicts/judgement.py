"""The verdict on one trial."""

from collections.abc import Hashable
from dataclasses import dataclass

from ..result import Outcome
from ..trials.trial import Blow
from ..trials.visits import STEP

_DEEDS = {
    "hang": "hung",
    "kill": "was killed",
    "error": "raised an error",
    "signal": "got SIG{name}",
    "nan": "got a NaN",
    "cuda_error": "had a CUDA error",
    "kernel_hang": "had its GPU hang",
}
_WRITING = {
    "torn_write": "was killed part-way through a write",
    "disk_full": "found the disk full",
    "storage_stall": "was stuck in a write",
}
_FILE_OPS = {
    "open": "writing a file",
    "create": "creating a file",
    "rename": "renaming a file",
    "remove": "removing a file",
    "link": "linking a file",
    "checkpoint": "a save",
    "dataloader": "a batch",
}


@dataclass(frozen=True)
class Judgement:
    """Trials with one outcome and one `cause` make one finding. Without a cause there is none."""

    outcome: Outcome
    cause: Hashable = None
    where: str = ""
    explanation: str = ""
    advice: str = ""
    stock: bool = False

    @property
    def key(self) -> Hashable:
        return self.outcome, self.cause

    @property
    def summary(self) -> str | None:
        """Of a finding, or of a trial that had no end."""
        if self.outcome == "unknown":
            return f"there is no verdict. {self.explanation}"
        heading = f"{self.outcome}{' (stock)' * self.stock} at {self.where}"
        return None if self.cause is None else f"{heading}\n{self.explanation}\n{self.advice}"


def told(blow: Blow) -> str:
    """What the fault did, as a sentence."""
    fault, visit = blow.fault, blow.visit
    who = "Every rank" if fault.ranks is None else f"Rank {blow.trace.process.rank}"
    who = "The whole job" if getattr(fault, "to", None) == "all" else who
    who = f"After a restart, {who.lower()}" if blow.attempt else who
    if fault.fault in _WRITING:
        return f"{who} {_WRITING[fault.fault]} at {blow.where}."
    deed = _DEEDS.get(fault.fault, f"was struck by {fault.fault}").format(**dict(fault))
    if visit is None:
        return f"{who} {deed}."
    if visit.site.at == STEP:
        return f"{who} {deed} after step {visit.nth}."
    return f"{who} {deed} before {_FILE_OPS.get(visit.site.op, visit.site.op)} at {blow.where}."
