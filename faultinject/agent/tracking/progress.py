"""Writes down what a rank's weights were around each optimizer step, and when it saved or loaded.

A job that resumes comes back to weights that it has had before, whatever it keeps them in. That is
how the supervisor finds the steps that were done twice.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ...protocol.record import UNREAD_WEIGHTS

_MOST_TENSORS = 8
_MOST_BYTES = 1024


class ProgressLog:
    """A line for each event: `before N WEIGHTS`, `after N WEIGHTS`, `saved` or `loaded`.

    N tells a rank's optimizers apart, and WEIGHTS is a digest. Those on a real GPU stay unread:
    reading them would make the host wait where the script does not.
    """

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        self._lock = threading.RLock()
        self._optimizers: dict[int, int] = {}

    def note(self, event: str) -> int:
        """Returns where the line ends."""
        with self._lock:
            os.write(self._fd, f"{event}\n".encode())
            return os.lseek(self._fd, 0, os.SEEK_CUR) - 1

    def note_step(self, event: str, optimizer: Any, weights: Sequence[Any]) -> Callable[[], None]:
        """Returns what fills in the weights, which a GPU may not have computed yet."""
        number = self._optimizers.setdefault(id(optimizer), len(self._optimizers))
        blank = self.note(f"{event} {number} {UNREAD_WEIGHTS}") - len(UNREAD_WEIGHTS)

        def fill_in() -> None:
            os.pwrite(self._fd, _digest(weights).encode(), blank)

        return fill_in


def local(tensor: Any) -> Any:
    """This rank's own part of a DTensor."""
    return getattr(tensor, "_local_tensor", tensor)


def sample(optimizer: Any) -> list[Any]:
    """A few of the tensors that it trains."""
    weights = [each for group in optimizer.param_groups for each in group["params"]]
    with sys.modules["torch"]._C.DisableTorchFunction():
        trained = [each for each in weights if each.requires_grad] or weights
    return [local(each) for each in trained[:: -(len(trained) // _MOST_TENSORS + 1)]]


def _digest(weights: Sequence[Any]) -> str:
    """It reads the memory itself, so no dispatch mode or profiler sees an op."""
    torch = sys.modules["torch"]
    digest, read = hashlib.blake2b(digest_size=len(UNREAD_WEIGHTS) // 2), 0
    with torch._C.DisableTorchFunction():
        for tensor in weights:
            with contextlib.suppress(RuntimeError):  # It may be sparse, or have no memory.
                # FSDP frees a storage under its tensor.
                room = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
                size = min(room, tensor.numel() * tensor.itemsize, _MOST_BYTES)
                is_here = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.CPU)
                if is_here and size > 0 and tensor.untyped_storage().data_ptr():
                    digest.update(ctypes.string_at(tensor.data_ptr(), size))
                    read += size
    return digest.hexdigest() if read else UNREAD_WEIGHTS
