"""Saving, loading, copying and resizing storages, all of which go past the dispatcher."""

from __future__ import annotations

from typing import Any

import torch

from ...system import gil
from ...system.patching import Original, wrap
from ..gpu import memory, streams
from ..gpu.devices import name_of, place_for
from ..gpu.streams import engine

_Storage: Any = torch.UntypedStorage
_serialization: Any = torch.serialization
#: torch's own handlers begin at 10, with the CPU's.
_PRIORITY = 5
_SIZE_QUERIES = ("size", "nbytes")


def install() -> None:
    torch.serialization.register_package(_PRIORITY, _tag, _restore)
    wrap(_Storage, "clone", _clone)
    wrap(_Storage, "resize_", _resize)


def save_as_hosts() -> None:
    """From now on a tensor is saved as if it were on the host."""
    torch.serialization.register_package(_PRIORITY - 1, lambda it: _tag(it) and "cpu", _restore)


def _tag(storage: Any) -> str | None:
    """`torch.save` asks this of each storage that it is about to read."""
    block = storage.hangsim_block
    if block is None or block.place < 0:
        return None
    with gil.kept():
        engine.block([streams.current(block.place).tail, *memory.users_of(storage)])
    return name_of(block.place)


def _restore(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    index = _serialization._validate_device(location, "cuda").index
    place = place_for("cuda" if index is None else index)
    assert place is not None
    with gil.kept():
        streams.current(place).synchronize()
    memory.mark_storage(storage, place)
    return storage


def _clone(original: Original, storage: Any) -> Any:
    block = storage.hangsim_block
    if block is None or block.place < 0:
        return original(storage)
    copy = _Storage(storage.nbytes())
    memory.mark_storage(copy, block.place)
    return copy.copy_(storage)


def _resize(original: Original, storage: Any, size_bytes: int) -> Any:
    """FSDP frees memory that queued work still uses. Then it is kept, and only seems to shrink."""
    for name in _SIZE_QUERIES:
        vars(storage).pop(name, None)
    if block := storage.hangsim_block:
        block.resize(size_bytes)
    if (users := memory.users_of(storage)) and size_bytes <= storage.nbytes():
        vars(storage).update(dict.fromkeys(_SIZE_QUERIES, lambda: size_bytes))
        return storage
    engine.block(users)
    return original(storage, size_bytes)
