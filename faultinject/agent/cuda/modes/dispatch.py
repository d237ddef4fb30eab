"""The mode that sees every operator, from Python or from C++."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..gpu import memory, streams
from ..gpu.devices import HOST, this_thread
from ..gpu.memory import PLAIN, Block, Tensor, place_of, tensors_in
from ..gpu.streams import engine
from .launching import call, launch, traits_of
from .placement import placing
from .traits import Route, Traits

_C: Any = torch._C
# Bound once: this path has a budget of microseconds.
_KERNEL, _INERT = Route.KERNEL, Route.INERT
_functions_off, _storage = _C.DisableTorchFunction, _C.TensorBase.untyped_storage
_unfinished = engine.unfinished
_traits: dict[int, Traits] = {}


class OperatorMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Passes the marks of storages on to results, and keeps operators in the GPU's order."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator would import the compiler.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits = _traits.get(id(op)) or _traits.setdefault(id(op), traits_of(op))
        kwargs = kwargs or {}
        for kind in types:
            if kind.__name__ in ("FakeTensor", "FunctionalTensor"):
                return op(*args, **kwargs)
            if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
                return NotImplemented  # DTensor goes first, and comes back with its local tensors.
        route = traits.route
        if route is not _KERNEL and route is not _INERT:
            return self._compound(traits, args, kwargs)
        with _functions_off():
            if route is _INERT:
                if _unfinished and traits.name == "resize_":
                    engine.block(memory.users_of(memory.storage_of(args[0])))
                return traits.call(*args, **kwargs)
            operands = (
                tensors_in(kwargs.values(), tensors_in(args, []))
                if kwargs
                else tensors_in(args, [])
            )
            if not traits.is_simple or _unfinished or engine.error:
                return launch(traits, args, kwargs, operands)
            try:
                places = {_storage(each).hangsim_block.place for each in operands}
            except (AttributeError, RuntimeError):  # One is on the host, or is sparse.
                places = set()
            if len(places) != 1 or (place := places.pop()) < 0:
                return launch(traits, args, kwargs, operands)
            result = call(traits, args, kwargs)
            if not traits.returns_new:
                return result
            if type(result) not in PLAIN or result.is_sparse:
                return memory.mark(result, place)
            if (storage := _storage(result)).hangsim_block is None:
                storage.hangsim_block = Block(place, storage.nbytes())
            return result

    def _compound(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits.route is Route.COLLECTIVE:
            # Autograd's C++ has called it, with no Python in between: it is DDP's.
            is_reduction = sys._getframe(2).f_code.co_name == "_engine_run_backward"
            before = set(engine.collectives) if is_reduction else set()
            with _functions_off():
                result = traits.call(*args, **kwargs)
            if is_reduction:
                this_thread.reductions += set(engine.collectives) - before
            return result
        with _functions_off():
            operands = tensors_in([*args, *kwargs.values()], [])
            place = max(map(place_of, operands), default=HOST)
            if traits.route is Route.HIGHER_ORDER:
                engine.block(memory.conflicts(operands))
            elif traits.name in ("wait_tensor", "wait_tensors") and place >= 0:
                for task in memory.conflicts(operands):
                    streams.current(place).follow(task)
        if traits.route is Route.HIGHER_ORDER:
            with placing(None, operands):
                result = traits.call(*args, **kwargs)
            with _functions_off():
                return memory.mark(result, place) if place >= 0 else result
        _C._push_on_torch_dispatch_stack(self)
        try:
            with placing(this_thread.destination, operands or this_thread.operands):
                return traits.call(*args, **kwargs)
        finally:
            _C._pop_torch_dispatch_stack(None)
