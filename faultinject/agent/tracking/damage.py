"""What faults have done to a rank and outlasts the strike.

An effect sets a field, and a hook or a backend acts on it. So neither has to know the other.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Damage:
    """What a rank's next step, and its connections, will run into."""

    skips_step: bool = False
    #: Where to look for the store, if a fault has cut the rank off before it connected.
    store_detour: tuple[str, int | None] | None = None
    #: From when and until when, on the monotonic clock, a partition holds the rank.
    cut_off: tuple[float, float] = (0.0, 0.0)


@dataclass
class DeviceState:
    """A rank's GPU, and the watchdog thread that ProcessGroupNCCL has for it."""

    #: From the first init under emulated NCCL on. That then acts out the fields below.
    is_emulated: bool = False
    stream_is_stalled: bool = False
    #: The next collective makes an illegal access.
    is_doomed: bool = False
    watchdog_is_stalled: bool = False
