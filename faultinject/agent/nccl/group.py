"""A process group of the emulated backend."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from ...protocol.profile import BackendProfile
from .communicator import EmulatedCommunicator

#: The key of a group's own communicator: the number of its device, as in torch's messages.
OWN = "0"

_dist: Any = dist


@dataclass
class EmulatedGroup:
    """What ProcessGroupNCCL keeps for a group."""

    #: torch's PG ID: how many groups this rank had before it.
    number: int
    members: list[int]
    #: This rank's place among them.
    index: int
    store: Any
    #: How the log names the group and this rank in it.
    prefix: str
    #: What the backend string that it was made with gives it.
    backend: BackendProfile
    #: By the key of their id: `OWN`, or "low:high" for a pair's.
    communicators: dict[str, EmulatedCommunicator] = field(default_factory=dict)
    transfers: int = 0


def is_checked() -> bool:
    """Whether TORCH_DISTRIBUTED_DEBUG=DETAIL has torch compare the members' calls."""
    return bool(_dist.get_debug_level() == _dist.DebugLevel.DETAIL)
