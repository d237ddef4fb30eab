"""Launches an operator on a GPU: it runs now, is queued, or blocks the host."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from ..gpu import memory, streams
from ..gpu.devices import CPU, HOST, PINNED, UNPLACED, Place, name_of, place_for, this_thread
from ..gpu.generators import default_generator
from ..gpu.limits import limits
from ..gpu.memory import place_of, tensors_in
from ..gpu.streams import engine
from .deferral import Unforeseeable, defer
from .traits import Traits

_C: Any = torch._C

traits_of = functools.cache(Traits)


def launch(traits: Traits, args: Any, kwargs: dict[str, Any], operands: list[Any]) -> Any:
    places = [place_of(each) for each in operands]
    place = max(places, default=HOST)
    if traits.name == "copy_" and len(operands) == 2:
        return _copy(*args, **kwargs)
    is_move = traits.name == "_to_copy" and this_thread.destination is not None
    if is_move or "device" in kwargs or not operands:
        return _make(traits, args, kwargs, operands)
    if place < 0:
        if UNPLACED not in places:
            return traits.call(*args, **kwargs)
        # Its C++ owner has waited for any collective on it, where Python could not see that.
        engine.block(memory.conflicts((), operands))
        return memory.mark(traits.call(*args, **kwargs), UNPLACED)
    written = traits.written(args, kwargs)
    _check_devices(traits, operands, places, written)
    memory.mark([each for each in written if place_of(each) == UNPLACED], place)
    return _enqueue(traits, args, kwargs, operands, place)


def call(kernel: Any, name: object, args: Any, kwargs: dict[str, Any]) -> Any:
    """On the CPU, and now."""
    try:
        return kernel(*args, **kwargs)
    except NotImplementedError as error:
        said = str(error)
        if "'CPU' backend" in said or "not implemented for" in said:
            limits.refuse(f"{name}, for which torch has no CPU kernel of these types")
        raise


def _enqueue(
    traits: Traits, args: Any, kwargs: dict[str, Any], operands: list[Any], place: Place
) -> Any:
    stream = streams.current(place)
    lent: Any = contextlib.nullcontext()
    if traits.is_random and not traits.takes_generator:
        lent = default_generator(place).lent()
    elif traits.is_random and kwargs.get("generator") is None:
        kwargs = {**kwargs, "generator": default_generator(place).begun()}
    if engine.unfinished or engine.error:
        used = [] if traits.is_shape_only else operands
        after = memory.conflicts(used, traits.written(args, kwargs))
        if traits.reads_back(args, kwargs):
            engine.block([stream.tail, *after])
        elif traits.launches:
            stream.count_launch()
        if not engine.finish_soon(after):
            with contextlib.suppress(Unforeseeable):
                return defer(traits, args, kwargs, stream, after, place)
            limits.note(f"The host waited for the inputs of {traits.op}. A GPU's might not have.")
            engine.block(after)
    with lent:
        result = call(traits.call, traits.op, args, kwargs)
    return memory.mark(result, place) if traits.returns_new else result


def _make(traits: Traits, args: Any, kwargs: dict[str, Any], operands: list[Any]) -> Any:
    """An operator that is told where to put its result."""
    place = _destination(kwargs.get("device"), operands)
    if place is None:
        return traits.call(*args, **kwargs)
    if "device" in kwargs:
        kwargs = {**kwargs, "device": CPU}
    if kwargs.get("pin_memory"):
        kwargs, place = {**kwargs, "pin_memory": False}, PINNED
    if traits.name == "_to_copy" and max(place, HOST) != max(place_of(args[0]), HOST):
        non_blocking = kwargs.pop("non_blocking", False)
        place = PINNED if place == HOST and non_blocking else place
        return _copy(memory.mark(torch.empty_like(args[0], **kwargs), place), args[0], non_blocking)
    if place >= 0:
        return _enqueue(traits, args, kwargs, operands, place)
    result = traits.call(*args, **kwargs)
    return result if place == HOST else memory.mark(result, place)


def _destination(device: Any, operands: list[Any]) -> Place | None:
    if device is not None and device.type != "cpu":
        return place_for(device)
    if this_thread.destination is not None:
        return this_thread.destination
    # C++ asked for the device of one of its tensors.
    if not operands and this_thread.operands is None:
        return UNPLACED
    operands = operands or tensors_in(this_thread.operands, [])
    place = max(map(place_of, operands), default=HOST)
    return HOST if place == PINNED else place


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    traits = traits_of(torch.ops.aten.copy_.default)
    to, origin = place_of(target), place_of(source)
    if to == UNPLACED and origin >= 0:
        to = place_of(memory.mark(target, origin))
    place = to if to >= 0 else origin
    if place < 0 or target.is_meta or source.is_meta:
        engine.block(memory.conflicts([source] * (origin == UNPLACED), [target] * (to == UNPLACED)))
        return traits.call(target, source)
    # A copy to memory that is not pinned blocks even when it is asked not to.
    if to == HOST or (not non_blocking and (to < 0 or origin in (HOST, PINNED))):
        engine.block([streams.current(place).tail, *memory.conflicts([source], [target])])
    if origin == PINNED and not memory.conflicts([source]) and memory.conflicts((), [target]):
        source = source.clone()
    return _enqueue(traits, (target, source), {}, [target, source], place)


def _check_devices(
    traits: Traits, operands: list[Any], places: list[Place], written: list[Any]
) -> None:
    """Backward is spared, since C++ there moves tensors out of Python's sight."""
    gpu = max(places)
    if min(places) == gpu or _C._current_graph_task_id() != -1:
        return
    if traits.is_indexing and places[0] in (HOST, PINNED):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    for tensor, place in zip(operands, places, strict=True):
        is_scalar = place < 0 and not tensor.dim() and all(tensor is not each for each in written)
        is_exempt = place in (gpu, UNPLACED) or is_scalar or tensor.is_meta or not tensor.numel()
        if traits.needs_one_device and not is_exempt:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{name_of(gpu)} and {name_of(place)}!"
            )
