"""Code that is made for a GPU: `torch.compile` runs eagerly, and custom kernels stop the job."""

from __future__ import annotations

import importlib.machinery
import re
import types
from typing import Any

import torch

from ...system.patching import Original, after_import, wrap
from ..gpu.limits import limits

#: A library names those that it links to near its start.
_HEAD_BYTES = 4 << 20
_USES_CUDA = re.compile(rb"libc10_cuda\.so|libtorch_cuda\.so")


def install() -> None:
    wrap(torch, "compile", _compile)
    wrap(importlib.machinery.ExtensionFileLoader, "exec_module", _load_extension)
    after_import("torch._dynamo", lambda dynamo: dynamo.set_stance("force_eager"))
    after_import("torch.utils.cpp_extension", lambda module: wrap(module, "_jit_compile", _build))
    after_import(
        "triton.runtime.jit", lambda jit: wrap(jit.KernelInterface, "__getitem__", _launch)
    )


def _compile(original: Original, *args: Any, **kwargs: Any) -> Any:
    """The real wrapper stays, since it changes the names in a module's `state_dict`."""
    if kwargs.get("backend") != "eager":
        limits.note("torch.compile compiled nothing: on fake GPUs the code runs eagerly.")
    return original(*args, **{**kwargs, "backend": "eager", "mode": None, "options": None})


def _launch(original: Original, kernel: Any, grid: Any) -> Any:
    name = getattr(getattr(kernel, "base_fn", None) or kernel.fn, "__name__", "")
    return limits.refusing(f"the Triton kernel {name}")


def _build(original: Original, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
    listed = [sources] if isinstance(sources, str) else sources
    if kwargs.get("with_cuda") or any(str(each).endswith((".cu", ".cuh")) for each in listed):
        limits.refuse(f"the CUDA extension {name}")
    return original(name, sources, *args, **kwargs)


def _load_extension(original: Original, loader: Any, module: Any) -> None:
    """Its kernels would be launched on no device, and few check whether that worked."""
    original(loader, module)
    if module.__name__.partition(".")[0] == "torch":
        return
    with open(loader.path, "rb") as file:
        if not _USES_CUDA.search(file.read(_HEAD_BYTES)):
            return
    for name, value in list(vars(module).items()):
        if isinstance(value, types.BuiltinFunctionType):
            setattr(module, name, _guarded(value, f"{module.__name__}.{name}, a CUDA extension"))


def _guarded(function: Original, name: str) -> Original:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if any(getattr(each, "is_cuda", False) for each in (*args, *kwargs.values())):
            limits.refuse(name)
        return function(*args, **kwargs)

    return guarded
