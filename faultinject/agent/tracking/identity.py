"""Who a rank is."""

from __future__ import annotations

import os
from dataclasses import dataclass, field


@dataclass
class Identity:
    """What `get_rank` and `get_world_size` say, or before init the launcher's variables."""

    number: int
    world_size: int
    #: torchrun's restart count.
    attempt: int
    #: What the Run and the faults call this rank, whatever number a later init gives it.
    first_number: int
    #: The size of the world in which it got that number. 0 until init has been called.
    first_world_size: int = 0
    pid: int = field(default_factory=os.getpid)

    @property
    def is_worker(self) -> bool:
        """Whether this process is not the rank, but one that it has started."""
        return self.pid != os.getpid()
