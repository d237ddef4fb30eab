"""Autocast for `cuda` is the CPU's, with what CUDA's keeps in float32 added to it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ...system.patching import Original, wrap

_C: Any = torch._C
_SWITCHES = (
    "is_autocast_enabled",
    "set_autocast_enabled",
    "get_autocast_dtype",
    "set_autocast_dtype",
)
_IN_FLOAT32 = (
    *("softmax", "log_softmax", "layer_norm", "native_layer_norm", "group_norm", "softplus"),
    *("sum", "cumsum", "cumprod", "logsumexp", "norm", "linalg_vector_norm", "dist", "renorm"),
    *("pow", "exp", "expm1", "log", "log10", "log2", "log1p", "reciprocal", "rsqrt", "erfinv"),
    *("acos", "asin", "cosh", "sinh", "tan", "cosine_similarity", "pdist"),
)


@functools.cache
def install() -> Any:
    """Returns the library, which the cache keeps alive: its kernels go when it does."""
    for name in _SWITCHES:
        wrap(torch, name, _switch)
    torch.get_autocast_gpu_dtype = lambda: torch.get_autocast_dtype("cpu")
    torch.set_autocast_dtype("cpu", torch.float16)
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    for packet in (getattr(torch.ops.aten, name) for name in _IN_FLOAT32):
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            is_known = _C._dispatch_has_kernel(op.name()) and has_kernel(op.name(), "AutocastCUDA")
            if is_known and not has_kernel(op.name(), "AutocastCPU"):
                library.impl(op, functools.partial(_in_float32, op), "AutocastCPU")
    return library


def _switch(original: Original, *args: Any, **kwargs: Any) -> Any:
    """With no device named, these mean `cuda` too."""
    device = kwargs.pop("device_type", "cuda")
    if args and isinstance(args[0], str):
        device, args = args[0], args[1:]
    return original("cpu" if device == "cuda" else device, *args, **kwargs)


def _in_float32(op: Any, *args: Any, **kwargs: Any) -> Any:
    def widened(tensor: Any) -> Any:
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastCPU)):
        return op(*tree_map_only(torch.Tensor, widened, args), **kwargs)
