"""Backward, which runs the script's hooks from C++, and the places where DDP waits for the GPU."""

from __future__ import annotations

from typing import Any

import torch

from ...system.patching import Original, wrap
from ..gpu import streams
from ..gpu.devices import this_thread
from ..modes.placement import PlacementMode, placing

#: DDP times these first iterations, and then one in every `_ddp_runtime_logging_sample_rate`.
_TIMED_AT_FIRST = 10


def install() -> None:
    wrap(torch.autograd, "_engine_run_backward", _backward)
    wrap(torch.nn.parallel.DistributedDataParallel, "_pre_forward", _read_timers)
    wrap(
        torch.nn.parallel.DistributedDataParallel, "_set_ddp_runtime_logging_sample_rate", _set_rate
    )


def _backward(original: Original, roots: Any, *args: Any, **kwargs: Any) -> Any:
    """It is called from inside the mode's handler, so hooks would run without the mode."""
    is_outermost = torch._C._current_graph_task_id() == -1
    with placing(None, roots), PlacementMode():
        result = original(roots, *args, **kwargs)
    while is_outermost and this_thread.reductions:
        task = this_thread.reductions.pop()
        streams.current(task.index).follow(task)
    return result


def _read_timers(original: Original, ddp: Any, *args: Any, **kwargs: Any) -> Any:
    """DDP's statistics wait for CUDA events of the iteration before."""
    if ddp.device_type == "cuda" and torch.is_grad_enabled() and ddp.require_backward_grad_sync:
        done = vars(ddp)["_hangsim_iterations"] = vars(ddp).get("_hangsim_iterations", -1) + 1
        if done and (done <= _TIMED_AT_FIRST or done % vars(ddp).get("_hangsim_rate", 100) == 0):
            streams.current(ddp.device.index).synchronize()
    return original(ddp, *args, **kwargs)


def _set_rate(original: Original, ddp: Any, sample_rate: int) -> None:
    original(ddp, sample_rate)
    vars(ddp)["_hangsim_rate"] = sample_rate
