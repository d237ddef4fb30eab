"""The timeouts that a job asked for, and what its keeper saw of its clock."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .stacks import Frame


class AskedTimeout(NamedTuple):
    """A timeout of torch's, as the script gave it or left it at its default."""

    name: str
    value_s: float
    stack: list[Frame]


class PythonThread(NamedTuple):
    """One of a rank's threads, when the job was stopped."""

    name: str
    stack: list[Frame]


class RunningTimer(NamedTuple):
    """A wait with a timeout, or an alarm, that had not run out."""

    pid: int
    tid: int
    value_s: float
    left_s: float


class ClockHold(NamedTuple):
    """A spell for which something kept the clock at real speed. The keeper's `Hold` says more."""

    kind: str
    pid: int
    tid: int
    detail: str
    #: The name that the kernel has for the thread.
    name: str
    since: float
    held_s: float
    is_current: bool


@dataclass(frozen=True)
class ClockReading:
    """The end of a fast-forwarded job."""

    timers: list[RunningTimer]
    holds: list[ClockHold]
    #: Since when the job's own loops were woken late, and by how many seconds at most.
    slack: tuple[float, float] | None

    @classmethod
    def of(cls, timers: list[Any], holds: list[Any], slack: Any) -> "ClockReading":
        return cls(
            [RunningTimer(*each) for each in timers],
            [ClockHold(*each) for each in holds],
            slack and tuple(slack),
        )
