"""The mode that sees every operator, from Python or from C++."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..gpu import memory, streams
from ..gpu.devices import HOST, this_thread
from ..gpu.memory import Block, Tensor, common_place, place_of, tensors_in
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
        for kind in types:
            if kind.__name__ in ("FakeTensor", "FunctionalTensor"):
                return op(*args, **kwargs or {})
            if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
                return NotImplemented  # DTensor goes first, and comes back with its local tensors.
        kwargs = kwargs or {}
        route = traits.route
        if route is _INERT:
            with _functions_off():
                if _unfinished and traits.name == "resize_":
                    engine.block(memory.users_of(memory.storage_of(args[0])))
                return traits.call(*args, **kwargs)
        if route is not _KERNEL:
            return self._compound(traits, args, kwargs)
        with _functions_off():
            place = None
            if traits.is_simple and not (_unfinished or engine.error):
                place = common_place((*args, *kwargs.values()) if kwargs else args, None)
            if place is None or place < 0:
                return launch(traits, args, kwargs, tensors_in([*args, *kwargs.values()], []))
            result = call(traits.call, traits.op, args, kwargs)
            if traits.returns_new:
                for each in result if type(result) in (tuple, list) else (result,):
                    if type(each) is not Tensor or each.is_sparse:
                        memory.mark(each, place)
                    elif (storage := _storage(each)).hangsim_block is None:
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
