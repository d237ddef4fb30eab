"""Finds the tensor in a call's arguments, for the faults that wait for one."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ..effects.tensors import Operand
from ..schedule import Schedule
from ..tracking.progress import local


def offer(schedule: Schedule, arguments: Any, step: str) -> None:
    """The first tensor that can hold a NaN, if there is one."""
    if schedule.waiting["tensor"] and (tensor := next(_floats(arguments), None)) is not None:
        schedule.offer("tensor", Operand(tensor, step))


def _floats(given: Any) -> Iterator[Any]:
    torch = sys.modules.get("torch")
    if torch and isinstance(given, torch.Tensor):
        tensor = local(given)
        if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel():
            yield tensor
    elif isinstance(given, Mapping | list | tuple):
        for each in given.values() if isinstance(given, Mapping) else given:
            yield from _floats(each)
