"""The two torch modes that every thread of the job runs under.

`placement` sees Python's calls, and takes the device out of them. `dispatch` sees the operators
that they come to, and decides when each runs. A mode is off inside its own handler.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .dispatch import OperatorMode
from .placement import PlacementMode

_C: Any = torch._C


def enter() -> None:
    """For the rest of this thread's life."""
    _C._push_on_torch_function_stack(PlacementMode())
    _C._push_on_torch_dispatch_stack(OperatorMode())  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def entered() -> Iterator[None]:
    enter()
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)
        _C._pop_torch_function_stack()
