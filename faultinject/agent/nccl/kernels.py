"""What each op does on a stream, in the shape that decides who can finish without whom."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from ..backend import OperatorCall
from .communicator import COLLECTIVE_TAG, TRANSFER_TAG, EmulatedCommunicator
from .transport import links

_SAME_SIZE = ("all_reduce", "broadcast", "reduce")
#: NCCL looks only at how many elements their tensors have, and gloo at the shapes too.
_FLAT = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_tensor_coalesced_",
)

_dist: Any = dist


def transfer(call: OperatorCall, communicator: EmulatedCommunicator, peer: int) -> None:
    """NCCL knows no tags: transfers between two ranks match by their order."""
    if call.name == "send":
        links.send(communicator.carrier, peer, TRANSFER_TAG, call.args[0][0], call.size_bytes, 0)
    else:
        communicator.inbox(peer, TRANSFER_TAG).receive(call.args[0][0], 0)


def collective(call: OperatorCall, communicator: EmulatedCommunicator, sequence: int) -> None:
    size = call.size_bytes if call.name in _SAME_SIZE else 0
    mark = zlib.crc32(repr((call.name, sequence, call.peer, size)).encode())
    _CollectiveKernel(call, communicator, mark).run()


class _CollectiveKernel:
    """The kernel of one collective, on one member."""

    def __init__(self, call: OperatorCall, communicator: EmulatedCommunicator, mark: int) -> None:
        self._call = call
        self._communicator = communicator
        self._mark = mark
        self._me, self._size, self._root = communicator.index, communicator.size, call.peer

    def run(self) -> None:
        name = self._call.name
        combine = _combination(self._call.args[2]) if name == "reduce" else None
        if name in ("broadcast", "reduce") and not links.slots_for(self._call.size_bytes):
            self._agree()  # What no buffer holds leaves no member before it reaches the last.
        if name in ("broadcast", "gather", "scatter"):
            getattr(self, f"_{name}")()
        elif combine is not None:
            self._reduce(combine)
        else:
            self._all_together()

    def _broadcast(self) -> None:
        """A chain from the root."""
        tensor = self._call.args[0][0]
        if self._me != self._root:
            self._receive(self._me - 1, tensor)
        if (self._me + 1) % self._size != self._root:
            self._send(self._me + 1, tensor)

    def _reduce(self, combine: Callable[[Any, Any], Any]) -> None:
        """A chain that ends at the root."""
        total = tensor = self._call.args[0][0].data
        if (self._me - 1) % self._size != self._root:
            self._receive(self._me - 1, so_far := torch.empty_like(tensor))
            total = combine(tensor, so_far)
        if self._me == self._root:
            tensor.copy_(total)
        else:
            self._send(self._me + 1, total)

    def _gather(self) -> None:
        output, given = self._call.args[:2]
        is_listed = type(given) is list
        own = given[0] if is_listed else given
        if self._me != self._root:
            self._send(self._root, own)
            return
        pieces = self._call.outputs() if is_listed else output.data.view(self._size, own.numel())
        for peer, piece in enumerate(pieces):
            if peer == self._me:
                piece.data.copy_(own.reshape(piece.shape))
            else:
                self._receive(peer, piece)

    def _scatter(self) -> None:
        own = self._call.args[0][0]
        if self._me != self._root:
            self._receive(self._root, own)
        for peer, piece in enumerate(self._call.args[1][0] if self._me == self._root else ()):
            if peer == self._me:
                own.data.copy_(piece.reshape(own.shape))
            else:
                self._send(peer, piece)

    def _all_together(self) -> None:
        """Every result depends on every member, as on gloo, so gloo can do it."""
        call, communicator = self._call, self._communicator
        self._agree()  # gloo aborts the process on sizes that differ.
        if call.name == "barrier":
            return
        names = (argument.name for argument in call.operator._schema.arguments)
        given: dict[str, Any] = dict(zip(names, call.args, strict=False))
        substitutes = {"process_group": communicator.process_group.boxed(), "timeout": -1}
        op: Any = given.get("reduce_op")
        is_mean = hasattr(op, "op") and op.op() == int(_dist.ReduceOp.AVG)
        if is_mean:
            # A new one is a sum. gloo cannot average integers.
            substitutes["reduce_op"] = torch.classes.c10d.ReduceOp()
        args = [substitutes.get(name, arg) for name, arg in given.items()]
        if call.operator._opname in _FLAT:
            args[:2] = tree_map_only(torch.Tensor, lambda each: each.data.view(-1), args[:2])
        result = call.operator.redispatch(call.keys, *args, **call.kwargs)
        _dist.Work.unbox(result[-1] if type(result) is tuple else result).wait()
        if op is not None and (call.name != "reduce" or self._me == self._root):
            for total in call.outputs():
                _finish(total.data, self._size if is_mean else None)

    def _agree(self) -> None:
        """Waits for every member, and checks that they have all made this call."""
        marks = torch.tensor([self._mark, -self._mark], device="cpu")
        self._communicator.carrier.allreduce([marks], _dist.ReduceOp.MAX).wait()
        if marks[0] != -marks[1]:
            raise links.Mismatch

    def _send(self, peer: int, tensor: Any) -> None:
        carrier, size_bytes = self._communicator.carrier, self._call.size_bytes
        links.send(carrier, peer % self._size, COLLECTIVE_TAG, tensor, size_bytes, self._mark)

    def _receive(self, peer: int, tensor: Any) -> None:
        self._communicator.inbox(peer % self._size, COLLECTIVE_TAG).receive(tensor, self._mark)


def _finish(total: Any, divisor: int | None) -> None:
    """Turns gloo's result into NCCL's, which rounds towards zero, and never adds up bools."""
    if total.dtype == torch.bool:
        total.view(torch.uint8).clamp_(max=1)
    elif divisor:
        total.div_(divisor, rounding_mode=None if total.is_floating_point() else "trunc")


def _combination(boxed_op: Any) -> Callable[[Any, Any], Any] | None:
    """None for the rarer reductions, which are left to gloo."""
    ops = _dist.ReduceOp
    known: dict[Any, Callable[[Any, Any], Any]] = {
        ops.SUM: torch.add,
        ops.PRODUCT: torch.mul,
        ops.MIN: torch.minimum,
        ops.MAX: torch.maximum,
    }
    if hasattr(boxed_op, "op"):
        return {int(op): each for op, each in known.items()}.get(boxed_op.op())
    # An older release does not tell Python which reduction it is, so gloo shows it on two numbers.
    pair = [torch.tensor([each], dtype=torch.float32, device="cpu") for each in (2, 3)]
    results = {each(*pair).item(): each for each in known.values()}
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    try:
        _, work = torch.ops.c10d.allreduce_.default.redispatch(
            keys, pair, _group_of_one().boxed(), boxed_op, None
        )
        _dist.Work.unbox(work).wait()
    except RuntimeError:
        return None
    return results.get(pair[0].item())


@functools.cache
def _group_of_one() -> Any:
    gloo, store = _dist.ProcessGroupGloo, _dist.HashStore()
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    group = _dist.ProcessGroup(store, 0, 1)
    kind = _dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), kind, gloo(store, 0, 1, options))
    return group
