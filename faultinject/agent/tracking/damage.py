"""What faults have done to a rank and outlasts the strike.

An effect sets a field, and a hook or a backend acts on it. So neither has to know the other.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field


@dataclass
class Damage:
    """What a rank's next step, and its connections, will run into."""

    skips_step: bool = False
    #: Where to look for the store, if a fault has cut the rank off before it connected.
    store_detour: tuple[str, int | None] | None = None
    #: From when and until when, on the monotonic clock, a partition holds the rank.
    cut_off: tuple[float, float] = (0.0, 0.0)
    #: Likewise, each span for which a freeze or a delay keeps it from working.
    holds: list[tuple[float, float]] = field(default_factory=list)

    def takes_step(self) -> bool:
        """False, once, if a fault makes the rank leave its next step out."""
        skips, self.skips_step = self.skips_step, False
        return not skips

    def hold(self, duration_s: float) -> None:
        now = time.monotonic()
        self.holds.append((now, now + duration_s))

    def end_of_work(self, began: float, takes_s: float) -> float:
        """Work needs the processor, so the time for which the rank is held comes on top."""
        end, counted = began + takes_s, began
        for since, until in sorted(self.holds):
            if since < end and until > counted:
                end += until - max(since, counted)
                counted = until
        return end


@dataclass
class DeviceState:
    """A rank's GPU, and the watchdog thread that ProcessGroupNCCL has for it."""

    #: Under emulated NCCL, which acts out the fields below.
    is_emulated: bool = False
    stream_is_stalled: bool = False
    #: The next collective makes an illegal access.
    is_doomed: bool = False
    watchdog_is_stalled: bool = False
