"""The GPUs of a node, and which of them a thread is using."""

from __future__ import annotations

import os
import threading
from typing import Any

import torch

#: Where a storage is: the index of a GPU, or one of the three below.
Place = int
HOST, PINNED = -1, -2
#: C++ made it for `cpu`, which may have meant either side. The first write decides.
UNPLACED = -3

MEMORY_BYTES = 80 << 30
CPU = torch.device("cpu")


class ThreadState(threading.local):
    """What CUDA keeps for each thread, and what the thread's present call into torch is about."""

    index = 0
    #: What `cpu` means to C++ in this call, if Python named a device.
    destination: Place | None = None
    #: The call's arguments. None in C++ that was reached past torch's functions, such as DDP's.
    operands: Any = None

    def __init__(self) -> None:
        #: The current stream of each GPU, where it is not the default one.
        self.streams: dict[int, Any] = {}
        #: Collectives that autograd waits for, out of Python's sight, when backward ends.
        self.reductions: list[Any] = []
        #: Signal handlers that wait for the present call into torch to return.
        self.signals: list[Any] = []


class FakeNode:
    """The machine, as the CUDA driver would describe it."""

    def __init__(self) -> None:
        self.gpus = 0
        #: The one that any thread chose last: the rank's own.
        self.chosen = 0

    def count(self) -> int:
        """CUDA reads the list of visible devices up to the first that does not exist."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None:
            return self.gpus
        exists = [each.strip().isdecimal() and int(each) < self.gpus for each in listed.split(",")]
        return [*exists, False].index(False)

    def checked(self, index: int) -> int:
        if index >= self.count():
            kind = getattr(torch, "AcceleratorError", RuntimeError)
            raise kind(
                "CUDA error: invalid device ordinal\n"
                "GPU device may be out of range, do you have enough GPUs?"
            )
        torch.cuda._initialized = True
        return index

    def choose(self, index: int) -> int:
        """Returns the one that was current. A negative index changes nothing."""
        if index < 0:
            return -1
        before = this_thread.index
        this_thread.index = self.chosen = self.checked(index)
        return before


this_thread = ThreadState()
node = FakeNode()


def place_for(device: Any) -> Place | None:
    """For anything that `device=` takes. None if that is neither a GPU nor the host, as `meta`."""
    if type(device) is int:
        return node.checked(device)
    if type(device) is not torch.device:
        device = torch.device(device)
    if device.type == "cuda":
        return node.checked(this_thread.index if device.index is None else device.index)
    return HOST if device.type == "cpu" else None


def index_for(device: Any) -> int:
    """For an argument that names a GPU, or leaves it to the current one."""
    place = None if device is None or device == -1 else place_for(device)
    return this_thread.index if place is None or place < 0 else place


def name_of(place: Place) -> str:
    return f"cuda:{place}" if place >= 0 else "cpu"
