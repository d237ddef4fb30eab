"""Where a collective stands among the rest of a GPU's work. Emulated NCCL sees only this module."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .gpu import memory, streams
from .gpu.devices import HOST, PINNED, this_thread
from .gpu.streams import Task, engine


class QueuedKernel:
    """A kernel on NCCL's stream. It starts after all that the current stream has been given."""

    def __init__(self, args: tuple[Any, ...], *, is_send: bool, is_transfer: bool) -> None:
        """The first of an operator's arguments is what it fills, and any other is what it reads."""
        read, written = memory.tensors_in(args[1:], []), memory.tensors_in(args[:1], [])
        read, written = (written, []) if is_send else (read, written)
        index = max(map(memory.place_of, read + written), default=HOST)
        self.index = index = this_thread.index if index < 0 else index
        stream = streams.current(index)
        stream.count_launch()
        after = memory.conflicts(read, written)
        # Those of one batch proceed together, whatever memory they share.
        after = {each for each in after if not (is_transfer and each.is_collective)}
        self.turn = Task(index, [stream.tail, *after])
        self.task = Task(index, is_collective=True)
        memory.reserve(self.task, read, written)

    def join_stream(self) -> None:
        """What waiting for it does: the current stream is held up, and the host is not."""
        streams.current(self.index).follow(self.task)

    def join_backward(self) -> None:
        """For a communication hook, whose future DDP waits for when backward ends."""
        if torch._C._current_graph_task_id() != -1:
            this_thread.reductions.append(self.task)

    def block(self) -> None:
        engine.block([self.task, streams.current(self.index).tail])


def is_on_host(args: tuple[Any, ...]) -> bool:
    return any(memory.place_of(each) in (HOST, PINNED) for each in memory.tensors_in(args, []))


def held(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments as a kernel that runs later needs them."""
    return tuple(tree_map_only(torch.Tensor, memory.alias, list(args)))


def hand_to_gloo(args: tuple[Any, ...]) -> None:
    """gloo takes a GPU's tensors through the host."""
    tensors = [each for each in memory.tensors_in(args, []) if memory.place_of(each) != HOST]
    memory.read_back(tensors)
    engine.block(memory.conflicts((), tensors))
