"""Python runs no signal handler inside a call into torch. Here such a call is Python itself.

A handler that ran there would find the modes off, and so no GPUs. It waits for the call to return.
"""

from __future__ import annotations

import functools
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ...system.patching import Original, wrap
from ..gpu.devices import this_thread
from ..modes.dispatch import OperatorMode
from ..modes.placement import PlacementMode

_IN_TORCH = (PlacementMode.__torch_function__.__code__, OperatorMode.__torch_dispatch__.__code__)


def install() -> None:
    wrap(signal, "signal", _set)
    wrap(signal, "getsignal", lambda original, number: _unwrapped(original(number)))


class _PatientHandler:
    """Stands for a handler of the script's."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, interrupted: FrameType | None) -> None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code not in _IN_TORCH:
            frame = frame.f_back
        if frame is None:
            with torch._C._EnableTorchFunction():  # It may have come during `tensor.device`.
                self.handler(number, interrupted)
        else:
            this_thread.signals.append(functools.partial(self.handler, number, interrupted))


def _set(original: Original, signalnum: int, handler: Any) -> Any:
    is_pythons = callable(handler) and handler is not signal.default_int_handler
    return _unwrapped(original(signalnum, _PatientHandler(handler) if is_pythons else handler))


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _PatientHandler) else handler
