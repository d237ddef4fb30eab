"""Follows the steps of every optimizer."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType
from typing import Any

from ..rank import Rank
from ..tracking import progress


def follow_steps(module: Any) -> None:
    module.register_optimizer_step_pre_hook(_before)
    module.register_optimizer_step_post_hook(_after)


@functools.cache
def progress_of(rank: Rank) -> progress.ProgressLog:
    return progress.ProgressLog(rank.plan.path("ranks", f"{rank.plan.host}-{os.getpid()}.progress"))


def _before(optimizer: Any, *_: Any) -> None:
    if Rank.current and _is_training(sys._getframe(1)):
        _note(Rank.current, "before", optimizer)


def _after(optimizer: Any, *_: Any) -> None:
    if (rank := Rank.current) and _is_training(sys._getframe(1)):
        _note(rank, "after", optimizer)
        rank.calls.tick("optimizer_step")
        rank.schedule.count_optimizer_step()


def _note(rank: Rank, event: str, optimizer: Any) -> None:
    weights = progress.sample(optimizer)
    fill_in = progress_of(rank).note_step(event, optimizer, weights)
    if rank.plan.fake_gpus:
        from ..cuda.gpu import memory

        memory.peek(weights, fill_in)
    else:
        fill_in()


def _is_training(stepping: FrameType) -> bool:
    """A subclass that calls super().step(), or an optimizer that holds another, is one step.

    The one by which distributed checkpoint makes an optimizer's state is none.
    """
    frame = stepping.f_back
    while frame and frame.f_code is not stepping.f_code:
        if frame.f_code.co_name == "_init_optim_state":
            return False
        frame = frame.f_back
    return frame is None
