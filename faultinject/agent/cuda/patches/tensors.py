"""What a tensor says of its device, and how it moves to another.

These replace the methods themselves, so they hold inside the modes' handlers too.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _device

from ...system.patching import Original, wrap
from ..gpu import memory
from ..gpu.devices import CPU, HOST, PINNED, Place, index_for, name_of, place_for
from ..gpu.memory import PLAIN, Tensor, place_of
from ..modes.placement import PlacementMode, call_placed, placing, where

_C: Any = torch._C
_Base = _C.TensorBase
_functions_off = _C.DisableTorchFunction
_real_device, _parse_to = _Base.device.__get__, _C._nn._parse_to
_real_grad = _Base.grad
_LEGACY_TYPES = (
    "Double",
    "Float",
    "Half",
    "BFloat16",
    "Long",
    "Int",
    "Short",
    "Char",
    "Byte",
    "Bool",
)


def install() -> None:
    Tensor.device = property(_device_of)
    Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    grad = property(_grad_of, _set_grad, _real_grad.__delete__)
    setattr(torch.nn.Parameter, "grad", grad)  # noqa: B010
    Tensor.get_device = lambda tensor: tensor.device.index if tensor.is_cuda else -1
    Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type = _to, _cuda, _cpu, _type
    Tensor.type_as = lambda tensor, other: tensor.to(other)
    Tensor.new = lambda tensor, *args, device=None, **kwargs: _Base.new(tensor, *args, **kwargs).to(
        device or tensor.device
    )
    Tensor.pin_memory, Tensor.numpy = _pin, _numpy
    Tensor.is_pinned = lambda tensor, device=None: where(tensor) == PINNED
    Tensor.record_stream = lambda tensor, stream: None
    for name in ("tolist", "__repr__"):
        wrap(Tensor, name, _reading_back)
    Tensor._make_wrapper_subclass = staticmethod(_wrapper_maker(Tensor._make_wrapper_subclass))
    wrap(Tensor, "__new__", _construct)
    _C._nn._parse_to = _parse
    wrap(_C, "_group_tensors_by_device_and_dtype", _group)
    wrap(_C, "_set_default_tensor_type", _set_default_type)
    setattr(_device.DeviceContext, "__torch_function__", _by_default)  # noqa: B010
    for name in _LEGACY_TYPES:
        dtype = getattr(torch, f"{name}Tensor").dtype
        attributes = {"dtype": dtype, "is_cuda": True, "__module__": "torch.cuda"}
        setattr(torch.cuda, f"{name}Tensor", _LegacyType(f"{name}Tensor", (), attributes))


@functools.cache
def _gpu(index: int) -> torch.device:
    return torch.device("cuda", index)


def _device_of(tensor: Any) -> Any:
    with _functions_off():
        real, place = _real_device(tensor), place_of(tensor)
        return _gpu(place) if place >= 0 and real == CPU else real


def _grad_of(parameter: Any) -> Any:
    """A step asks for each one several times, and the mode would only hand the question on."""
    if not _is_plain(parameter):
        return _real_grad.__get__(parameter)
    with _functions_off():
        return _real_grad.__get__(parameter)


def _set_grad(parameter: Any, grad: Any) -> None:
    is_unseen = grad is None and _is_plain(parameter)
    with _functions_off() if is_unseen else contextlib.nullcontext():
        _real_grad.__set__(parameter, grad)


def _is_plain(tensor: Any) -> bool:
    """Whether neither a subclass nor a mode of the script's would hear of a call on it."""
    return type(tensor) in PLAIN and _C._len_torch_function_stack() <= 1


def _parse(*args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    elif args and type(args[0]) is int:
        args = (name_of(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = name_of(kwargs["device"])
    with _functions_off():
        return _parse_to(*args, **kwargs)


def _to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and type(args[0]) is torch.dtype:
        return _Base.to(tensor, *args, **kwargs)
    flags = [each for each in args if type(each) is bool]
    copy = kwargs.pop("copy", len(flags) == 2 and flags[1])
    args = (kwargs.pop("tensor"), *args) if "tensor" in kwargs else args
    device, dtype, non_blocking, layout = _parse(*args[: len(args) - (len(flags) == 2)], **kwargs)
    options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": layout}
    options = {name: value for name, value in options.items() if value is not None}
    place = None if device is None else place_for(device)
    if place is None or (place == max(where(tensor), HOST) and not tensor.is_meta):
        return _Base.to(tensor, device if place is None else None, copy=copy, **options)
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Move.apply(tensor, place, options)  # type: ignore[no-untyped-call]
    return _moved(tensor, place, options)


def _cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    return _to(tensor, _gpu(index_for(device)), non_blocking=non_blocking, **options)


def _cpu(tensor: Any, **options: Any) -> Any:
    return _to(tensor, CPU, **options)


def _moved(tensor: Any, place: Place, options: dict[str, Any]) -> Any:
    """The mode hands this call back to `_to`, which would take `cpu` for the host."""
    with placing(place, (tensor,)):
        return _Base.to(tensor, CPU if tensor.is_meta else None, copy=True, **options)


class _Move(torch.autograd.Function):
    """A copy to another device. C++ would not move the gradient back, since it sees only one."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, place: Place, options: dict[str, Any]) -> Any:
        ctx.origin = tensor.device, tensor.dtype
        return _moved(tensor, place, options)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0].to(*ctx.origin), None, None


def _pin(tensor: Any, device: Any = None) -> Any:
    if tensor.is_cuda:
        raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
    if tensor.is_pinned():
        return tensor
    pinned = tensor.clone()
    with _functions_off():
        return memory.mark(pinned, PINNED)


def _numpy(tensor: Any, *, force: bool = False) -> Any:
    if tensor.is_cuda and not force:
        raise TypeError(
            f"can't convert {tensor.device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return _Base.numpy(tensor.cpu(), force=force)


def _reading_back(method: Original, tensor: Any, **kwargs: Any) -> Any:
    """These read the memory directly, past the dispatcher."""
    with _functions_off():
        if place_of(tensor) >= 0:
            memory.read_back([tensor])
    return method(tensor, **kwargs)


class _LegacyType(type):
    """Stands for the class of `torch.cuda.FloatTensor` and its kin."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return getattr(torch, cls.__name__)(*args).cuda(device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.is_cuda and instance.dtype == cls.dtype


def _type(tensor: Any, dtype: Any = None, non_blocking: bool = False) -> Any:
    if dtype is None:
        name = _Base.type(tensor)
        return name.replace("torch.", "torch.cuda.") if tensor.is_cuda else name
    if isinstance(dtype, torch.dtype):
        return _Base.type(tensor, dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    device = (tensor.device if tensor.is_cuda else "cuda") if ".cuda." in name else CPU
    kind = getattr(torch, name.rpartition(".")[2])
    return tensor.to(
        device, torch.get_default_dtype() if kind is Tensor else kind.dtype, non_blocking
    )


def _set_default_type(original: Original, kind: Any) -> None:
    if isinstance(kind, _LegacyType):
        torch.set_default_dtype(kind.dtype)
    else:
        original(kind)
    torch.set_default_device("cuda" if isinstance(kind, _LegacyType) else None)


def _construct(original: Original, cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Under a mode, torch cannot give the class of a subclass to the tensor that it has made."""
    made = original(Tensor, *args, **kwargs)
    return made if cls is Tensor else Tensor.as_subclass(made, cls)


def _wrapper_maker(original: Original) -> Callable[..., Any]:
    def make(*args: Any, **kwargs: Any) -> Any:
        place = place_for(kwargs.get("device") or CPU)
        if place is None or place < 0:
            return original(*args, **kwargs)
        made = original(*args, **{**kwargs, "device": CPU})
        with _functions_off():
            _Base.untyped_storage(made).hangsim_block = memory.Block(place, 0)
        return made

    return make


def _group(original: Original, lists: list[list[Any]], with_indices: bool = False) -> Any:
    """Optimizers move their other operands to the device that this names."""
    groups: dict[Any, tuple[list[list[Any]], list[int]]] = {}
    for (device, dtype), (members, indices) in original(lists, True).items():
        with _functions_off():
            place = memory.common_place(members[0])
        if device == CPU and place is not None and place >= 0 and len(indices) == len(lists[0]):
            return {(_gpu(place), dtype): (members, indices if with_indices else [])}
        for at, index in enumerate(indices):
            key = (members[0][at].device, dtype)
            columns, own = groups.get(key) or groups.setdefault(key, ([[] for _ in members], []))
            own += [index] * with_indices
            for column, given in zip(columns, members, strict=True):
                column += given[at : at + 1]
    return groups


def _by_default(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """`with torch.device(...)` stands above the other modes, and `set_default_device` below."""
    kwargs = kwargs or {}
    if func in _device._device_constructors() and kwargs.get("device") is None:
        kwargs = {**kwargs, "device": mode.device}
        below = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
        if not any(isinstance(each, PlacementMode) for each in below):
            return call_placed(func, args, kwargs)
    return func(*args, **kwargs)
