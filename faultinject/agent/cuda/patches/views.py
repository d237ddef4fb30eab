"""Keeps views from the operator mode, for as long as nothing else in Python wants to see them.

Half of a step's operators are views. The mode has nothing to do for one, but the way there and back
costs more than a small kernel. Tensor subclasses and other modes are reached by the same dispatch
key, so the first of those opens the way again, for good.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...system.patching import Original, after_import, wrap
from ..gpu.memory import Tensor

#: The commonest operators that launch nothing. The profiler's stand around each optimizer step.
_INERT = {
    "aten": (
        *("view", "_unsafe_view", "_reshape_alias", "as_strided", "alias", "expand", "t"),
        *("transpose.int", "permute", "unsqueeze", "squeeze.dim", "select.int", "slice.Tensor"),
    ),
    "profiler": ("_record_function_enter_new", "_record_function_exit._RecordFunction"),
}
#: Holds the kernels that pass them on, until it is closed.
_bypass = contextlib.ExitStack()


def install() -> None:
    for namespace, names in _INERT.items():
        library = _bypass.enter_context(torch.library._scoped_library(namespace, "IMPL"))
        for name in names:
            library.impl(name, torch.library.fallthrough_kernel, "Python")
    wrap(TorchDispatchMode, "__enter__", _enter_mode)
    wrap(Tensor, "as_subclass", _convert)
    for name in ("_make_subclass", "_make_wrapper_subclass"):
        _watch(Tensor, name)
    after_import("torch.distributed.tensor", lambda module: _watch(module.DTensor, "__new__"))


def _watch(owner: Any, maker: str) -> None:
    wrap(owner, maker, _make)
    setattr(owner, maker, staticmethod(getattr(owner, maker)))


def _enter_mode(original: Original, mode: Any) -> Any:
    _bypass.close()
    return original(mode)


def _make(original: Original, cls: Any, *args: Any, **kwargs: Any) -> Any:
    _admit(cls)
    return original(cls, *args, **kwargs)


def _convert(original: Original, tensor: Any, cls: Any) -> Any:
    _admit(cls)
    return original(tensor, cls)


def _admit(kind: Any) -> None:
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        _bypass.close()
