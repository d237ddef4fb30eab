"""What a restarted job finds in a store that outlives its ranks."""

from dataclasses import dataclass, field

from ..time.arrays import Mask
from ..time.clock import NEVER


@dataclass(frozen=True)
class Leftovers:
    """What earlier attempts have put in the store of torchrun's agent."""

    keys: dict[tuple[str, int], Mask] = field(default_factory=dict)
    """By name and prefix: the ranks that find a value there when they ask."""
    dump_signal_at: int = NEVER
    """When a watchdog first told the monitors to dump."""
