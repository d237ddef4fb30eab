"""One-way links with NCCL's buffers, so that a sender can run ahead of a late receiver.

A send on gloo ends only when the receiver has asked for it. Here a proxy thread asks in advance.
"""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

import torch

_SLOTS = 8
_BUFFER_BYTES = 4 << 20


class Mismatch(Exception):
    """The members made different calls. NCCL checks nothing: its kernels just never finish."""


def slots_for(size_bytes: int) -> int:
    """How many such calls fit a link's buffer."""
    return min(_SLOTS, _BUFFER_BYTES // max(size_bytes, 1))


def send(carrier: Any, peer: int, tag: int, tensor: Any, size_bytes: int, mark: int) -> None:
    """`size_bytes` is the size that the tensor stands for, and `mark` identifies the call."""
    payload = tensor.data.contiguous().reshape(-1).view(torch.uint8)
    slots = slots_for(size_bytes)
    for part in (torch.tensor([payload.numel(), slots, mark], device="cpu"), payload):
        carrier.send([part], peer, tag).wait()


class Inbox:
    """The receiving end of a link: NCCL's buffer, and the proxy thread that fills it."""

    def __init__(self, carrier: Any, peer: int, tag: int) -> None:
        self._carrier, self._peer, self._tag = carrier, peer, tag
        self._changed = threading.Condition()
        self._arrived: deque[tuple[int, Any]] = deque()
        self._is_wanted = False
        self._error: Exception | None = None
        self.thread = threading.Thread(target=self._proxy, name="hangsim-proxy", daemon=True)
        self.thread.start()

    def receive(self, tensor: Any, mark: int) -> None:
        with self._changed:
            self._is_wanted = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._arrived or self._error)
            if not self._arrived:
                raise RuntimeError(str(self._error))
            their_mark, payload = self._arrived.popleft()
            self._is_wanted = False
            self._changed.notify_all()
        if their_mark != mark or payload.numel() != tensor.numel() * tensor.element_size():
            raise Mismatch
        if payload.numel():
            tensor.data.copy_(payload.view(tensor.dtype).view(tensor.shape))

    def close(self, error: Exception) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def _proxy(self) -> None:
        try:
            while self._error is None:
                self._take_one()
        except RuntimeError as error:
            self.close(RuntimeError(str(error)))
        self._carrier = None

    def _take_one(self) -> None:
        header = torch.empty(3, dtype=torch.int64, device="cpu")
        self._carrier.recv([header], self._peer, self._tag).wait()
        size_bytes, slots, mark = header.tolist()
        with self._changed:
            self._changed.wait_for(
                lambda: self._error or len(self._arrived) < max(slots, self._is_wanted)
            )
        payload = torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
        self._carrier.recv([payload], self._peer, self._tag).wait()
        with self._changed:
            self._arrived.append((mark, payload))
            self._changed.notify_all()
