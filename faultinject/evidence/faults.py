"""The faults that struck one process, and for how long they held it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class StrikeHistory:
    """What hangsim did to a process. Its spans of time may end at infinity."""

    #: When each struck, its index, and the step that it struck at.
    struck: list[tuple[float, int, str]] = field(default_factory=list)
    #: Why a fault could not be done, by its index.
    impossible: dict[int, str] = field(default_factory=dict)
    frozen: list[tuple[float, float]] = field(default_factory=list)
    #: With whether it was only from the store.
    severed: list[tuple[float, float, bool]] = field(default_factory=list)

    def take(self, event: str, time: float, fields: dict[str, Any]) -> None:
        match event:
            case "fault":
                self.struck.append((time, fields["index"], fields["label"]))
            case "impossible":
                self.impossible[fields["index"]] = fields["reason"]
            case "severed":
                self.severed.append((time, _until(time, **fields), fields["store_only"]))
            case "frozen":
                self.frozen.append((time, _until(time, **fields)))

    def forget_after(self, cutoff: float) -> None:
        self.struck = [each for each in self.struck if each[0] <= cutoff]

    def is_frozen(self, at: float) -> bool:
        return any(since <= at < until for since, until in self.frozen)

    def is_severed(self, at: float, *, from_store: bool, since: float | None = None) -> bool:
        """At that time, or at any since an earlier one."""
        return any(
            began <= at and (since or at) < until and (from_store or not store_only)
            for began, until, store_only in self.severed
        )


def _until(since: float, duration_s: float | None, **_: object) -> float:
    return float("inf") if duration_s is None else since + duration_s
