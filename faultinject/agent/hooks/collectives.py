"""Sees every collective, from Python or C++, by a kernel on each `c10d` operator.

The kernels sit at the BackendSelect key, which no dispatch mode or inference mode skips. They
must pass calls on with `redispatch`, which releases the GIL: queueing gloo work while holding it
deadlocks, once in some thousand calls.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ...protocol.record import DONE, NO_PEER
from ..backend import OperatorCall
from ..rank import Rank
from ..tracking.frames import trail
from ..tracking.groups import TrackedGroup
from . import tensors

#: The scenario language's name for each operator.
OPERATORS = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "gather_": "gather",
    "gather_into_tensor_": "gather",
    "scatter_": "scatter",
    "barrier": "barrier",
    "monitored_barrier_": "monitored_barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv",
}
_SENDS_NOTHING = ("barrier", "monitored_barrier", "recv")

_MILLISECOND = timedelta(milliseconds=1)
_torch: Any = torch
_dist: Any = dist
_PYTHON_CALLS = vars(dist.distributed_c10d)


@functools.cache
def install() -> Any:
    """Returns the library, which the cache keeps alive: its kernels go when it does."""
    library = _torch.library.Library("c10d", "IMPL")
    for operator_name, name in OPERATORS.items():
        if hasattr(torch.ops.c10d, operator_name):
            kernel = _kernel(name, getattr(torch.ops.c10d, operator_name).default)
            _hide_from_compiler(kernel)
            library.impl(operator_name, kernel, "BackendSelect", with_keyset=True)
    _dist.Work.wait = _waiter(_dist.Work.wait)
    _hide_from_compiler(_dist.Work.wait)
    return library


def _kernel(name: str, operator: Any) -> Callable[..., Any]:
    places = {argument.name: at for at, argument in enumerate(operator._schema.arguments)}
    group_at = places["process_group"]
    tensor_at = 0 if name == "scatter" else group_at - 1
    peer_at = places.get("root_rank", places.get("dst", places.get("src")))
    timeout_at = places.get("timeout")
    async_at = places.get("async_op")
    is_transfer = name in ("send", "recv")
    below = _torch._C._dispatch_keyset_full_after(_torch._C.DispatchKey.BackendSelect)
    meta = _torch._C.DispatchKey.Meta
    # Bound once: this path has a budget of microseconds.
    unbox, redispatch = _dist.ProcessGroup.unbox, operator._handle.redispatch_boxed

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        rank = Rank.current
        keys = keys & below
        if rank is None or keys.has(meta):
            return redispatch(keys, *args, **kwargs)
        process_group = unbox(args[group_at])
        group = rank.groups.get(process_group) or _adopt(rank, process_group)
        peer = NO_PEER if peer_at is None else args[peer_at]
        if timeout_at is not None and timeout_at < len(args) and args[timeout_at] > 0:
            timeout = rank.timeouts.capped(name, args[timeout_at] * _MILLISECOND)
            args = (*args[:timeout_at], round(timeout / _MILLISECOND), *args[timeout_at + 1 :])
        calls = rank.calls
        size_bytes = round(_size(args[tensor_at]) * calls.magnification)
        call = OperatorCall(
            name, 0, process_group, group, peer, size_bytes, operator, keys, args, kwargs
        )
        calls.sweep()
        if not rank.reach(name, group.members):
            done: Any = _torch.futures.Future()
            done.set_result(call.outputs())
            return call.outcome(done)[1]
        if rank.schedule.waiting["tensor"] and name not in _SENDS_NOTHING:
            tensors.offer(rank.schedule, args[group_at - 1], name)
        sequence = group.advance((name, peer) if is_transfer else None)
        call.number = calls.ring.begin(name, calls.label, group.number, sequence, peer, size_bytes)
        if name == "monitored_barrier" and timeout_at is not None:
            rank.journal.write("limit", call=call.number, timeout_s=args[timeout_at] / 1000)
        try:
            result = rank.backend.dispatch(call)
        except Exception as error:
            calls.fail(call.number, error)
            raise
        # Done last, since by now the backend works alongside.
        caller = sys._getframe().f_back
        # Older operators have no such argument, and the dispatcher leaves out its default, True.
        may_be_async = async_at is None or async_at >= len(args) or args[async_at]
        if caller and (may_be_async or caller.f_globals is not _PYTHON_CALLS):
            calls.note_origin(call.number, trail(caller))
        return result

    return kernel


def _waiter(original: Callable[..., Any]) -> Callable[..., Any]:
    def wait(work: Any, timeout: timedelta | None = None) -> Any:
        rank = Rank.current
        if rank is None:
            return original(work) if timeout is None else original(work, timeout)
        has_own_limit = bool(timeout)
        if timeout:
            timeout = rank.timeouts.capped("wait", timeout)
        # A send or recv on gloo keeps the timeout that its group was born with.
        if not timeout and rank.plan.cap_s and rank.calls.is_transfer(work):
            timeout = timedelta(seconds=rank.plan.cap_s)
        call = rank.calls.awaits(work)
        try:
            result = rank.backend.wait(original, work, timeout)
        except Exception as error:
            if call and timeout and has_own_limit:
                rank.journal.write("limit", call=call, timeout_s=timeout.total_seconds())
            if call:
                rank.calls.note_origin(call, trail(sys._getframe()))
                rank.calls.fail(call, error)
            # A work keeps its group's connections open, and the handler may want them closed.
            traceback.clear_frames(error.__traceback__)
            del work
            raise
        if call:
            rank.calls.ring.mark(call, DONE)
        return result

    return wait


def _size(given: Any) -> int:
    while type(given) is list:
        if len(given) != 1:
            return sum(map(_size, given))
        given = given[0]
    size: int = given.numel() * given.itemsize
    return size


def _adopt(rank: Rank, process_group: Any) -> TrackedGroup:
    """Records a group that was not made by `new_group`: a split one, or one built by hand."""
    try:
        members = dist.get_process_group_ranks(process_group)
        key, backend = process_group.group_name, str(dist.get_backend(process_group))
    except (KeyError, ValueError, RuntimeError):
        members = list(range(process_group.size()))
        key, backend = f"unregistered {len(rank.groups)}", process_group.name()
    rank.groups[process_group] = group = rank.groups.introduce(
        f"{key} {members}", members, backend=backend
    )
    return group


def _hide_from_compiler(function: Callable[..., Any]) -> None:
    """At a graph break, torch.compile would otherwise trace the function and all that it calls."""
    frames = _torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)
