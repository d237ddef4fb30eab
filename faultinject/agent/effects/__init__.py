"""What each fault does to a rank, and what it needs of a backend or a host.

A fault is one function under `@effect`, in the module for what it strikes: `process`, `node`,
`device`, `tensors`, `memory`, `storage` or `network`. Nothing else in `faultinject` knows a fault
by its name.

May import `tracking`, `system` and `protocol`. It never imports torch, since the supervisor too
reads `EFFECTS`.
"""

from . import device, memory, network, node, process, storage, tensors
from .declaring import EFFECTS, StruckRank, apply

__all__ = [
    "EFFECTS",
    "StruckRank",
    "apply",
    "device",
    "memory",
    "network",
    "node",
    "process",
    "storage",
    "tensors",
]
