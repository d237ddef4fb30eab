"""Queues an operator whose inputs are not ready: its outputs are made now, and filled later."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ..gpu import generators, memory
from ..gpu.devices import HOST, Place
from ..gpu.memory import Tensor
from ..gpu.streams import Stream, Task
from .traits import Traits


class Layout(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    #: In elements.
    span: int

    @classmethod
    def of(cls, tensor: Any) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, memory.span_of(tensor))

    def filled(self, value: int) -> Any:
        return torch.full([self.span], value, dtype=self.dtype).as_strided(self.shape, self.stride)


class Unforeseeable(Exception):
    """What the operator returns cannot be told without its inputs."""


def defer(
    traits: Traits,
    args: Any,
    kwargs: dict[str, Any],
    stream: Stream,
    after: set[Task],
    place: Place,
) -> Any:
    operands = memory.tensors_in([*args, *kwargs.values()], [])
    written = traits.written(args, kwargs)
    if any(each.layout != torch.strided for each in operands):
        raise Unforeseeable
    if traits.is_random and not traits.takes_generator:
        raise Unforeseeable
    later = dict(kwargs)
    if traits.is_random:
        # The rehearsal takes the numbers from the generator, and the real run draws them again.
        later["generator"] = generators.copy_of(kwargs["generator"])
    result, fresh = _result(traits, args, kwargs, written, place)
    held_args, held_kwargs = tree_map_only(Tensor, _held, (args, later))
    targets = [each if each is None else memory.alias(each) for each in fresh]

    def run() -> None:
        values, _ = tree_flatten(traits.call(*held_args, **held_kwargs))
        for target, value in zip(targets, values, strict=False):
            if target is not None:
                target.copy_(value)

    made = [each for each in fresh if each is not None]
    memory.reserve(stream.put(run, after), operands, written + made)
    return result


def _result(
    traits: Traits, args: Any, kwargs: dict[str, Any], written: list[Any], place: Place
) -> tuple[Any, list[Any]]:
    """What the operator returns, and in the same order those of its tensors that are new."""
    is_resized = any(not each.numel() for each in written) or "out" in kwargs
    if not (traits.returns_new or traits.is_random or is_resized):
        count = len(traits.op._schema.returns)
        return (None, written[0] if written else None, tuple(written))[min(count, 2)], []
    given, structure = tree_flatten((args, kwargs))
    described = tuple(Layout.of(each) if isinstance(each, Tensor) else each for each in given)
    rehearse = _rehearse.__wrapped__ if traits.is_random else _rehearse
    returned, shape = rehearse(traits, structure, *described)
    values, fresh = [], []
    for source, layout in returned:
        made = None
        if source is not None and given[source].shape != layout.shape:
            given[source].resize_(layout.shape)
        elif source is None and layout is not None:
            made = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype)
        values.append(memory.mark(made, place) if source is None else given[source])
        fresh.append(made)
    return tree_unflatten(values, shape), fresh


@functools.lru_cache(maxsize=4096, typed=True)
def _rehearse(traits: Traits, structure: Any, *described: Any) -> tuple[list[Any], Any]:
    """Runs the operator on dummies. For each result: which argument it is, if any, and its layout.

    A meta kernel would be cheaper, but its strides and types are not always the CPU's, and later
    sums would then round otherwise than in a job whose peers were on time.
    """
    for value in (0, 1):  # Zeros are good indices, and ones are good divisors and weights.
        given = [each.filled(value) if isinstance(each, Layout) else each for each in described]
        args, kwargs = tree_unflatten(given, structure)
        try:
            values, shape = tree_flatten(traits.call(*args, **kwargs))
        except (RuntimeError, IndexError, ValueError):
            continue
        if all(each is None or _is_dense(each) for each in values):
            sources = {id(each): at for at, each in enumerate(given) if isinstance(each, Tensor)}
            layouts = [each if each is None else Layout.of(each) for each in values]
            return list(zip(map(sources.get, map(id, values)), layouts, strict=True)), shape
    raise Unforeseeable


def _is_dense(value: Any) -> bool:
    is_strided = isinstance(value, Tensor) and value.layout == torch.strided
    return is_strided and memory.span_of(value) >= value.numel()


def _held(tensor: Any) -> Any:
    """What comes from the host is copied at the launch, as a kernel's arguments are."""
    return tensor.clone() if memory.place_of(tensor) == HOST else memory.alias(tensor)
