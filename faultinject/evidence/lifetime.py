"""When one process began and ended, and how."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hangsim.diagnosis import Fate

from .failures import RecordedError

_SIGABRT = 6


@dataclass
class Lifetime:
    """A worker from its start to its exit status, as it and its launcher saw that."""

    started: float = 0.0
    ready: float | None = None
    #: When it began to end of its own accord.
    leaving: float | None = None
    #: When it left its work unfinished, by `exit`.
    quit: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    #: Its parent was a launcher, which saw it end.
    is_reported: bool = False
    signals: list[tuple[float, int]] = field(default_factory=list)
    #: Since when nothing that it does can change anything.
    idle_since: float | None = None

    def take(self, event: str, time: float, fields: dict[str, Any]) -> None:
        match event:
            case "ready" | "leaving" | "quit":
                setattr(self, event, time)
            case "idle":
                self.idle_since = time if fields["idle"] else None
            case "signalled":
                self.signals.append((time, fields["signal"]))
            case "reaped" | "gone":
                self.ended = min(time, self.ended or time)
                self.is_reported |= fields.get("by_launcher", False)
                self.exit_code = fields["code"] if self.exit_code is None else self.exit_code

    def forget_after(self, cutoff: float, has_raised: bool) -> None:
        """Also fills in an exit status that no parent saw."""
        self.signals = [each for each in self.signals if each[0] <= cutoff]
        if self.ended is None or self.ended > cutoff:
            self.ended = self.exit_code = None
        elif self.exit_code is None and self.leaving:
            self.exit_code = int(has_raised)

    def fate(self, fatal: Sequence[RecordedError]) -> Fate:
        """`fatal` are the errors that reached the top of its script."""
        code = self.exit_code
        if self.ended is None:
            return "stuck"
        if code is not None and any(code == -number for _, number in self.signals):
            return "terminated"
        if code == -_SIGABRT:
            return "aborted"
        if code is None or code < 0:
            return "terminated" if code is None and self.signals else "killed"
        own_ends = [error.time for error in fatal]
        own_ends += [time for time in (self.quit, self.leaving) if time]
        if self.signals and self.signals[0][0] < min(own_ends, default=self.ended):
            return "terminated"  # It handled the signal, and then exited.
        if code and fatal:
            return "raised"
        return "exited" if code or self.quit else "completed"
