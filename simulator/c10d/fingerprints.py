"""What the members of a group must agree on in a call, and what torch calls it."""

from hangsim.scenarios import Step
from hangsim.scenarios.steps import Collective, MonitoredBarrier, Rooted, Transfer

_OP_TYPES = {
    "all_reduce": "ALLREDUCE",
    "barrier": "ALLREDUCE",
    "all_gather": "_ALLGATHER_BASE",
    "reduce_scatter": "_REDUCE_SCATTER_BASE",
    "all_to_all": "ALLTOALL_BASE",
}


def op_type(op: str) -> str:
    return _OP_TYPES.get(op, op.upper())


def is_uneven(step: Step) -> bool:
    return isinstance(step, Collective) and step.uneven


def fingerprint(step: Collective | Rooted | Transfer | MonitoredBarrier) -> str:
    """Equal for calls that belong together."""
    if isinstance(step, MonitoredBarrier) or step.op == "barrier":
        return step.op
    if is_uneven(step):
        return f"{step.op} of {step.dtype}"
    op = "a transfer" if isinstance(step, Transfer) else step.op
    root = f" with root {step.root}" if isinstance(step, Rooted) and step.root else ""
    return f"{op} of {step.numel:,} {step.dtype}{root}"


def numels(step: Collective | Rooted | Transfer, members: int) -> tuple[int, int]:
    """The sizes of a call's input and output."""
    if step.op == "barrier":
        return 1, 1
    if step.op == "all_gather":
        return step.numel, step.numel * members
    return step.numel, step.numel // members if step.op == "reduce_scatter" else step.numel
