"""The mode that sees Python's calls into torch, and takes the GPU out of their `device=`."""

from __future__ import annotations

import contextlib
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from ....protocol.wording import NO_CUDA
from ...system import gil
from ..gpu import memory
from ..gpu.devices import CPU, HOST, PINNED, UNPLACED, Place, name_of, place_for, this_thread
from ..gpu.limits import limits
from ..gpu.memory import Tensor
from ..gpu.streams import engine
from .launching import call

_C: Any = torch._C
#: Those that hand `device=` straight to C++. A function in Python is left to pass it on.
_NATIVE = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    torch._ops.OpOverload,
    torch._ops.OpOverloadPacket,
)


class PlacementMode(TorchFunctionMode):
    """Says what `cpu` is to mean to C++ for the length of each call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        state = this_thread
        outer, state.operands = state.operands, args
        try:
            if kwargs:
                return call_placed(func, args, kwargs)
            return _SPECIAL[func](func, *args) if func in _SPECIAL else func(*args)
        except RuntimeError as error:
            if NO_CUDA.search(str(error)):
                limits.refuse(getattr(func, "__name__", "this call") + ", whose C++ needs CUDA")
            raise
        finally:
            state.operands = outer
            while outer is None and state.signals:
                with self:
                    state.signals.pop(0)()


@contextlib.contextmanager
def placing(destination: Place | None, operands: Any) -> Iterator[None]:
    state = this_thread
    outer = state.destination, state.operands
    state.destination, state.operands = destination, operands
    try:
        yield
    finally:
        state.destination, state.operands = outer


def call_placed(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if special := _SPECIAL.get(func):
        return special(func, *args, **kwargs)
    device, is_pinned = kwargs.get("device"), kwargs.get("pin_memory")
    if (device is None and not is_pinned) or not isinstance(func, _NATIVE) or func in _UNPLACED:
        return func(*args, **kwargs)
    if (place := PINNED if is_pinned else place_for(device)) is None:
        return func(*args, **kwargs)
    kwargs = {**kwargs, "device": CPU, **({"pin_memory": False} if is_pinned else {})}
    with placing(place, args):
        return func(*args, **kwargs)


def where(tensor: Any) -> Place:
    with _C.DisableTorchFunction():
        return memory.place_of(tensor)


def _from_data(func: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor` and its kin read their data, and move it, past every mode."""
    owner = args[0] if func is _C.TensorBase.new_tensor else None
    data = [*args[owner is not None :], kwargs.get("data", kwargs.get("obj"))][0]
    if func is torch.as_tensor and args[2:]:
        args, kwargs = args[:2], {**kwargs, "device": args[-1]}
    like = data if owner is None else owner
    device = kwargs.pop("device", None)
    device = like.device if device is None and isinstance(like, Tensor) else device
    is_pinned, requires_grad = kwargs.pop("pin_memory", False), kwargs.pop("requires_grad", False)
    device = _device.CURRENT_DEVICE or CPU if device is None else device
    place = place_for(device)
    if engine.unfinished and not isinstance(data, Tensor):
        with _C.DisableTorchFunction(), gil.kept():
            memory.read_back(memory.tensors_in([data], []))
    if isinstance(data, Tensor):
        with _C.DisableTorchFunction():
            made = func(*args, **kwargs)
    else:
        with placing(HOST, ()):
            made = func(*args, **kwargs, device=device if place is None else CPU)
    made = made.pin_memory() if is_pinned else made.to(device)
    return made.requires_grad_() if requires_grad else made


def _named(func: Any, *args: Any, **kwargs: Any) -> Any:
    """A bare number is the accelerator's, and C++ knows of none."""
    return (
        func(name_of(args[0])) if len(args) == 1 and type(args[0]) is int else func(*args, **kwargs)
    )


def _one_hot(func: Any, tensor: Any, num_classes: int = -1) -> Any:
    """The CPU's version reads the values, to check them."""
    if num_classes < 0 or where(tensor) < 0:
        return func(tensor, num_classes)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)


def _updating(func: Any, *args: Any, **kwargs: Any) -> Any:
    """An optimizer's calls make no memory. With nothing queued they need no operator mode."""
    is_alone = _C._len_torch_dispatch_stack() == 1 and not torch.is_grad_enabled()
    if is_alone and not (engine.unfinished or engine.error):
        with _C.DisableTorchFunction():
            place = memory.common_place((*args, *kwargs.values()))
        if place != UNPLACED:
            with _C._DisableTorchDispatch():
                if place == HOST:
                    return func(*args, **kwargs)
                return call(func, func.__name__, args, kwargs)
    return func(*args, **kwargs)


def _histc(func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """The CPU's version takes no integers."""
    if tensor.is_floating_point() or where(tensor) < 0:
        return func(tensor, *args, **kwargs)
    return func(tensor.double(), *args, **kwargs).to(tensor.dtype)


def _with_lengths(func: Any, *args: Any, **kwargs: Any) -> Any:
    """The lengths of packed sequences are on the host, wherever their data is."""
    data, lengths = func(*args, **kwargs)
    with _C.DisableTorchFunction():
        memory.storage_of(lengths).hangsim_block = None
    return data, lengths


def _lstm(func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Autocast hands oneDNN's version a type that only some processors have."""
    if where(tensor) < 0 or not torch.is_autocast_enabled("cpu"):
        return func(tensor, *args, **kwargs)
    was_enabled = _C._get_mkldnn_enabled()
    _C._set_mkldnn_enabled(False)
    try:
        return func(tensor, *args, **kwargs)
    finally:
        _C._set_mkldnn_enabled(was_enabled)


_UNPLACED = {_C._nn._parse_to}
_SPECIAL: dict[Any, Callable[..., Any]] = {
    torch.tensor: _from_data,
    torch.as_tensor: _from_data,
    torch.asarray: _from_data,
    _C.TensorBase.new_tensor: _from_data,
    torch.device: _named,
    _C.TensorBase.item: _updating,
    **{getattr(torch, name): _updating for name in dir(torch) if re.match("_foreach_.*_$", name)},
    torch._pack_padded_sequence: _with_lengths,
    torch._pad_packed_sequence: _with_lengths,
    torch.lstm: _lstm,
    torch.histc: _histc,
    _C.TensorBase.histc: _histc,
    torch.nn.functional.one_hot: _one_hot,
}
