"""Where NCCL and gloo differ in the arguments that they take."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from ...backend import OperatorCall
from ...cuda.gpu.memory import tensors_in

_dist: Any = dist
_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")
_BITWISE = {int(getattr(_dist.ReduceOp, name)): name for name in ("BAND", "BOR", "BXOR")}
_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
#: Where the tensors stand that NCCL is handed as they are. It copies those of a list.
_USED_IN_PLACE = {
    "allreduce_": slice(1),
    "broadcast_": slice(1),
    "reduce_": slice(1),
    "allgather_": slice(1, 2),
    "_allgather_base_": slice(2),
    "alltoall_base_": slice(2),
}


def check_operands(call: OperatorCall) -> None:
    name, size = call.operator._opname, len(call.group.members)
    for tensor in tensors_in(call.args[_USED_IN_PLACE.get(name, slice(0))], []):
        if not (tensor.is_sparse or any(tensor.is_contiguous(memory_format=it) for it in _LAYOUTS)):
            raise ValueError("Tensors must be contiguous")
    if name == "_allgather_base_" and call.args[0].numel() != call.args[1].numel() * size:
        raise ValueError("output tensor size must be equal to world_size times input tensor size")
    if name == "_reduce_scatter_base_" and call.args[0].numel() * size != call.args[1].numel():
        raise ValueError("input tensor must be the same size as output size times world size")
    if call.name not in _REDUCTIONS:
        return
    types = {each.dtype for each in call.outputs()}
    if torch.int16 in types:
        raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
    for boxed in (each for each in call.args if hasattr(each, "op")):
        if bitwise := _BITWISE.get(boxed.op()):
            raise ValueError(f"Cannot use ReduceOp.{bitwise} with NCCL")
        if boxed.op() == int(_dist.ReduceOp.AVG) and torch.bool in types:
            raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")


def premultiplied(method: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments of a ProcessGroup's method, with NCCL's PREMUL_SUM turned into a plain sum."""
    op: Any = getattr(args[-1], "reduceOp", None) if args else None
    if op is None or op != _dist.ReduceOp.PREMUL_SUM:
        return args
    _, factor = op.__getstate__()
    args[-1].reduceOp = _dist.ReduceOp.SUM
    if "scatter" in method:
        return (
            args[0],
            tree_map_only(torch.Tensor, lambda it: it.detach() * factor, args[1]),
            args[2],
        )
    for tensor in tensors_in(args[:1], []):
        tensor.data.mul_(factor)
    return args
