"""What each reduction makes of each type on two ranks: rank 0's result, or the error's class."""

import json

import torch
import torch.distributed as dist
from common import LOCAL_RANK, RANK

TYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float64", "complex64"]


def all_reduce(given, op):
    dist.all_reduce(given, op)
    return given


def reduce(given, op):
    dist.reduce(given, 0, op)
    return given


def reduce_scatter(given, op):
    dist.reduce_scatter_tensor(part := given.new_empty(4), given.repeat(2), op)
    return part


def outcome(call, op, dtype):
    values = torch.tensor([[1, 0, -3, 8], [2, 0, 0, 7]][RANK])
    given = (values.abs() if dtype == "uint8" else values).to(getattr(torch, dtype)).cuda()
    try:
        result = call(given, getattr(dist.ReduceOp, op))
    except (TypeError, ValueError, RuntimeError) as error:
        return type(error).__name__
    return str((result.view(torch.uint8) if dtype == "bool" else result).tolist())


torch.cuda.set_device(LOCAL_RANK)
dist.init_process_group("nccl")
found = {
    f"{call.__name__} {op} {dtype}": outcome(call, op, dtype)
    for call in (all_reduce, reduce, reduce_scatter)
    for op in ("SUM", "AVG", "PRODUCT", "MAX")
    for dtype in TYPES
    if dtype != "complex64" or call is all_reduce
}
if RANK == 0:
    print(json.dumps(found))
dist.destroy_process_group()
