"""Faults of the values that a rank computes with."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from ...protocol.plan import Strike
from .declaring import StruckRank, effect


class Operand(NamedTuple):
    """A tensor that can hold a NaN, and the call that it is for."""

    tensor: Any
    step: str


@effect("nan", in_workers=True, awaits="tensor")
def nan(rank: StruckRank, strike: Strike) -> None:
    tensor = rank.subject.tensor
    # Through `data`, so that autograd neither refuses the change nor notices it.
    with sys.modules["torch"].inference_mode(tensor.is_inference()):
        tensor.data[(0,) * tensor.dim()].fill_(float("nan"))
