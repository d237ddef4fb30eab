"""The faults that struck one process, and for how long they held it."""

from dataclasses import dataclass, field
from typing import Any

from .stacks import Frame, frames


@dataclass
class StrikeHistory:
    """What hangsim did to a process. Its spans of time may end at infinity."""

    #: When each struck, its index, and the step that it struck at.
    struck: list[tuple[float, int, str]] = field(default_factory=list)
    #: Of the thread or the worker that each struck, by its time.
    stacks: dict[float, list[Frame]] = field(default_factory=dict)
    #: Why a fault could not be done, by its index.
    impossible: dict[int, str] = field(default_factory=dict)
    #: When the last of the faults that it has left to the keeper is due.
    deferred_until: float = 0.0
    frozen: list[tuple[float, float]] = field(default_factory=list)
    gil_held: list[tuple[float, float]] = field(default_factory=list)
    #: With whether it was only from the store.
    severed: list[tuple[float, float, bool]] = field(default_factory=list)

    def take(self, event: str, time: float, fields: dict[str, Any]) -> None:
        match event:
            case "fault":
                self.struck.append((time, fields["index"], fields["label"]))
                self.stacks[time] = frames(fields.get("own", ()))
            case "impossible":
                self.impossible[fields["index"]] = fields["reason"]
            case "deferred":
                self.deferred_until = max(self.deferred_until, fields["due"])
            case "severed":
                self.severed.append((time, _until(time, **fields), fields["store_only"]))
            case "gil_held":
                self.gil_held.append((time, _until(time, **fields)))
            case "frozen":
                self.frozen.append((time, _until(time, **fields)))

    def forget_after(self, cutoff: float) -> None:
        self.struck = [each for each in self.struck if each[0] <= cutoff]

    def is_frozen(self, at: float) -> bool:
        return any(since <= at < until for since, until in self.frozen)

    def stops_python(self, at: float) -> bool:
        return any(since <= at < until for since, until in self.frozen + self.gil_held)

    def is_severed(self, at: float, *, from_store: bool, since: float | None = None) -> bool:
        """At that time, or at any since an earlier one."""
        return any(
            began <= at and (since or at) < until and (from_store or not store_only)
            for began, until, store_only in self.severed
        )


def _until(since: float, duration_s: float | None, **_: object) -> float:
    return float("inf") if duration_s is None else since + duration_s
