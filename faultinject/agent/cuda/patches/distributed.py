"""What `torch.distributed` says of NCCL, and of the gloo groups that emulate it."""

from __future__ import annotations

import types
import weakref
from typing import Any

import torch
import torch.distributed as dist

from ...system.patching import Original, wrap

_dist: Any = dist
_c10d: Any = dist.distributed_c10d
_only_nccl: weakref.WeakSet[Any] = weakref.WeakSet()


class ProcessGroupNCCL:
    """Stands for the class in a CPU build, where scripts use it only to make options."""

    class Options:
        """They tune NCCL, and change nothing that is emulated."""

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = types.SimpleNamespace()


def install() -> None:
    _c10d._NCCL_AVAILABLE = True
    for module in (_dist, _c10d, torch._C._distributed_c10d):
        vars(module).setdefault("ProcessGroupNCCL", ProcessGroupNCCL)
    group = _dist.ProcessGroup
    device_types = group._device_types.fget
    group._device_types = property(
        lambda it: [torch.device("cuda")] if it in _only_nccl else device_types(it)
    )
    for method in ("name", "_get_backend_name"):
        wrap(group, method, _name)


def present_as(process_group: Any, backend: str, *, has_gloo: bool) -> None:
    """`backend` is what the script asked for."""
    world = _c10d._world
    world.pg_map[process_group] = (backend, world.pg_map[process_group][1])
    world.pg_backend_config[process_group] = "cuda:nccl,cpu:gloo" if has_gloo else "cuda:nccl"
    if not has_gloo:
        _only_nccl.add(process_group)


def _name(original: Original, process_group: Any) -> Any:
    return "nccl" if process_group in _only_nccl else original(process_group)
