"""Marks storages with the place where they pretend to be, and with the queued work that uses them.

The mark is on the storage, so views, `.data` and parameters share it. All of this expects torch
functions to be off.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .devices import HOST, UNPLACED, Place
from .streams import Task, current, engine

Tensor: Any = torch.Tensor
PLAIN = (Tensor, torch.nn.Parameter)

_untyped_storage: Any = torch._C.TensorBase.untyped_storage
_functorch: Any = torch._C._functorch


class Access(NamedTuple):
    """Queued work's use of some bytes of a storage."""

    task: Task
    start: int
    end: int
    is_write: bool


class Usage:
    """The caching allocator's account of one GPU, in bytes."""

    def __init__(self) -> None:
        self.current = self.peak = self.freed = 0
        #: What had been freed when the cache was last emptied.
        self.returned = 0


usage: defaultdict[Place, Usage] = defaultdict(Usage)


class Block:
    """The mark on a storage. One without a mark is on the host."""

    __slots__ = ("_size_bytes", "_usage", "accesses", "place")

    def __init__(self, place: Place, size_bytes: int) -> None:
        self.place = place
        self.accesses: list[Access] | None = None
        self._size_bytes = size_bytes
        self._usage = account = usage[place]
        account.current += size_bytes
        if account.current > account.peak:
            account.peak = account.current

    def resize(self, size_bytes: int) -> None:
        account = self._usage
        account.current += size_bytes - self._size_bytes
        account.peak = max(account.peak, account.current)
        self._size_bytes = size_bytes

    def __del__(self) -> None:
        self._usage.current -= self._size_bytes
        self._usage.freed += self._size_bytes


setattr(torch.UntypedStorage, "hangsim_block", None)  # noqa: B010


def storage_of(tensor: Any) -> Any:
    """That of the data, within any wrapper. None for a tensor that has none."""
    while type(tensor) not in PLAIN and hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    try:
        return _untyped_storage(tensor)
    except (RuntimeError, NotImplementedError):
        if _functorch.is_functorch_wrapped_tensor(tensor):
            return storage_of(_functorch.get_unwrapped(tensor))
        with torch._C._DisableTorchDispatch():
            return _untyped_storage(tensor._values()) if tensor.is_sparse else None


def place_of(tensor: Any) -> Place:
    if (storage := storage_of(tensor)) is None:
        return UNPLACED
    return HOST if (block := storage.hangsim_block) is None else block.place


def mark_storage(storage: Any, place: Place) -> None:
    block = storage.hangsim_block
    if block is None or (block.place == UNPLACED != place):
        storage.hangsim_block = Block(place, storage.nbytes())
        storage.hangsim_block.accesses = block and block.accesses


def mark(result: Any, place: Place) -> Any:
    """Puts what an operator returned in the place, unless it already is somewhere."""
    if isinstance(result, Tensor):
        if (storage := storage_of(result)) is not None:
            mark_storage(storage, place)
    elif isinstance(result, list | tuple):
        for each in result:
            mark(each, place)
    return result


def tensors_in(values: Iterable[Any], found: list[Any]) -> list[Any]:
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) is list or type(value) is tuple:
            tensors_in(value, found)
    return found


def common_place(values: Iterable[Any], place: Place | None = None) -> Place | None:
    """Where the tensors all are: None with no tensor, `UNPLACED` unless plain and in one place."""
    for value in values:
        kind = type(value)
        if kind in PLAIN:
            try:
                block = _untyped_storage(value).hangsim_block
            except RuntimeError:  # It is sparse.
                return UNPLACED
            own = HOST if block is None else block.place
            if own != place and place is not None:
                return UNPLACED
            place = own
        elif kind is list or kind is tuple:
            place = common_place(value, place)
        elif issubclass(kind, Tensor):
            return UNPLACED
    return place


def conflicts(read: Iterable[Any], written: Iterable[Any] = ()) -> set[Task]:
    """The queued work that must be over before these tensors are used so."""
    return {
        each.task
        for tensors, is_write in ((read, False), (written, True))
        for block, start, end in _extents(tensors, only_busy=True)
        for each in block.accesses or ()
        if (is_write or each.is_write) and each.start < end and start < each.end
        if not each.task.is_done
    }


def reserve(task: Task, read: Iterable[Any], written: Iterable[Any]) -> None:
    """For work that comes after all its `conflicts`: its writes then stand for their accesses."""
    for tensors, is_write in ((read, False), (written, True)):
        for block, start, end in _extents(tensors, only_busy=False):
            covers = is_write and not task.is_collective
            kept = [
                each
                for each in block.accesses or ()
                if not (each.task.is_done or (covers and start <= each.start <= each.end <= end))
            ]
            block.accesses = [*kept, Access(task, start, end, is_write)]


def users_of(storage: Any) -> list[Task]:
    accesses = storage.hangsim_block and storage.hangsim_block.accesses
    return [each.task for each in accesses or () if not each.task.is_done]


def read_back(tensors: list[Any]) -> None:
    """Blocks as a copy to the host does: for the current stream, and so for all ahead on it."""
    tails = [current(place).tail for place in set(map(place_of, tensors)) if place >= 0]
    engine.block([*tails, *conflicts(tensors)])


def peek(tensors: list[Any], look: Callable[[], None]) -> None:
    """Has `look` see the values that the work queued so far gives them. The host does not wait."""
    if after := conflicts(tensors):
        reserve(Task(next(iter(after)).index, after, look), tensors, ())
    else:
        look()


def alias(tensor: Any) -> Any:
    """Queued work keeps its own sizes and storage, since `p.data = x` may come before it runs."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return torch.ops.aten.alias.default(tensor)


def span_of(tensor: Any) -> int:
    """From its first element to its last, in elements."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def _extents(tensors: Iterable[Any], only_busy: bool) -> Iterator[tuple[Block, int, int]]:
    for tensor in tensors:
        storage = storage_of(tensor)
        block = None if storage is None else storage.hangsim_block
        if block is None or (only_busy and not block.accesses):
            continue
        if tensor.layout != torch.strided or hasattr(tensor, "__tensor_flatten__"):
            yield block, 0, storage.nbytes()
        else:
            start = tensor.storage_offset() * tensor.itemsize
            yield block, start, start + span_of(tensor) * tensor.itemsize
