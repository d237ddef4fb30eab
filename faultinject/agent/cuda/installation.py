"""Puts the fakes in place, once torch has been imported."""

from __future__ import annotations

import atexit
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from ...protocol.plan import Plan
from ..system.patching import Original, wrap
from . import modes
from .gpu.devices import node
from .gpu.generators import default_generator
from .gpu.limits import limits
from .gpu.streams import engine
from .patches import (
    autocast,
    autograd,
    batchnorm,
    compilers,
    distributed,
    runtime,
    signals,
    storages,
    tensors,
    views,
)


def install(plan: Plan, note: Callable[[str], None]) -> None:
    """A fork of a process that has them only takes on the plan of its own job, and new seeds."""
    limits.plan, limits.note = plan, functools.cache(note)
    prepare(plan.fake_gpus)
    for index in range(plan.fake_gpus):
        default_generator(index).manual_seed(torch.initial_seed())


def prepare(count: int) -> None:
    """All that a fork server can do, which has no plan yet."""
    node.gpus = count
    _patch()


@functools.cache
def _patch() -> None:
    families = (runtime, tensors, storages, autocast, autograd, batchnorm, distributed, compilers)
    for family in (*families, signals, views):
        family.install()
    wrap(threading.Thread, "_bootstrap_inner", _run_thread)
    atexit.register(engine.drain)
    modes.enter()


def _run_thread(original: Original, thread: Any) -> None:
    """Modes belong to a thread. hangsim's own threads work on the real memory."""
    if thread.name.startswith("hangsim"):
        original(thread)
        return
    with modes.entered():
        original(thread)
