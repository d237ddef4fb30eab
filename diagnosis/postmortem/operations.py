"""The scenario language's op for each name that torch gives a call."""

import re

_SPELLINGS = (
    ("monitoredbarrier", "monitored_barrier"),
    ("barrier", "barrier"),
    ("allreduce", "all_reduce"),
    ("allgather", "all_gather"),
    ("reducescatter", "reduce_scatter"),
    ("alltoall", "all_to_all"),
    ("broadcast", "broadcast"),
    ("reduce", "reduce"),
    ("gather", "gather"),
    ("scatter", "scatter"),
    ("send", "send"),
    ("recv", "recv"),
    ("coalesced", "coalesced"),
)
POINT_TO_POINT = ("send", "recv", "coalesced")
"""A batch of transfers is logged as `coalesced`."""
SAME_SIZE_EVERYWHERE = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")
"""On NCCL, which makes an uneven all_gather or reduce_scatter out of other calls."""


def op_named(name: str) -> str | None:
    """`all_gather` for `_ALLGATHER_BASE`, `all_gather_into_tensor` or `nccl:_all_gather_base`."""
    letters = re.sub(r"[^a-z]", "", name.lower())
    return next((op for spelling, op in _SPELLINGS if spelling in letters), None)
