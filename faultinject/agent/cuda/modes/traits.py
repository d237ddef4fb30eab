"""What an operator would do to the host and to memory, if a GPU ran it."""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch

from ..gpu.memory import place_of, tensors_in

_C: Any = torch._C
_KEYS = _C.DispatchKey

#: Read a value back, though no tag of theirs says so.
_READS_BACK = {
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq"),
    *("_ctc_loss", "_pack_padded_sequence", "_unique", "is_nonzero", "_print"),
}
#: Need only the shape of the tensor that they are given.
_SHAPE_ONLY = {
    *(f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
}
#: Touch no data, though their schemas do not show a view.
_INERT = {"_unsafe_view", "lift_fresh", "unsafe_split", "unsafe_split_with_sizes", "is_same_size"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"}
#: Besides pointwise ones, those that are known to refuse tensors from two devices.
_SAME_DEVICE = {
    *("mm", "addmm", "bmm", "baddbmm", "mv", "dot", "convolution", "embedding", "cat", "stack"),
    *("nll_loss_forward", "mse_loss", "native_layer_norm", "index_select", "gather"),
}
#: Batch norm updates these, though its schema does not say so.
_STATISTICS = ("running_mean", "running_var")
#: Their C++ only calls other operators.
_MADE_OF_OTHERS = ("_c10d_functional", "c10d_functional", "_dtensor")


class Route(enum.Enum):
    """How an operator is handled."""

    KERNEL = enum.auto()
    #: It launches nothing, as a view.
    INERT = enum.auto()
    #: The operators that it is made of are handled in its place.
    OPENED = enum.auto()
    COLLECTIVE = enum.auto()
    #: It takes functions, as flex attention does.
    HIGHER_ORDER = enum.auto()


class Traits:
    """What is known of one operator."""

    def __init__(self, op: Any) -> None:
        self.op = op
        if not hasattr(op, "_schema"):
            on_gpu = op.py_kernels.get(_KEYS.CUDA)
            self.route, self.call = (Route.OPENED, on_gpu) if on_gpu else (Route.HIGHER_ORDER, op)
            self.name = op.name()
            return
        self.call = op._op
        self.name = name = op._opname
        tags, arguments = op.tags, op._schema.arguments
        self._writes = [
            (at, each.name)
            for at, each in enumerate(arguments)
            if (each.alias_info and each.alias_info.is_write) or each.name in _STATISTICS
        ]
        self.returns_new = any(not each.alias_info for each in op._schema.returns)
        self.takes_generator = any(each.name == "generator" for each in arguments)
        self.is_random = torch.Tag.nondeterministic_seeded in tags and "attention" not in name
        self.is_shape_only = name in _SHAPE_ONLY
        self.launches = "empty" not in name
        self.is_indexing = name in _INDEXING
        self.needs_one_device = torch.Tag.pointwise in tags or name in _SAME_DEVICE
        self.key = self._composite_key()
        self.route = self._route()
        if self.route is Route.OPENED:
            self.call = functools.partial(op._op_dk, self.key)
        # Nothing is known of another library's C++, so all ahead of it must be over.
        self._reads_back = (
            name in _READS_BACK
            or torch.Tag.data_dependent_output in tags
            or torch.Tag.dynamic_output_shape in tags
            or op.namespace != "aten"
        )
        #: With nothing queued and all its tensors on one GPU, it can simply be called.
        self.is_simple = not (self.is_random or any(each.name == "device" for each in arguments))

    def written(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        found = (args[at] if at < len(args) else kwargs.get(name) for at, name in self._writes)
        return tensors_in(found, [])

    def reads_back(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether the host needs a value from the GPU, or a blocking copy to it, to go on."""
        if self.is_indexing:
            indices = tensors_in(args[1], [])
            has_mask = any(each.dtype in (torch.bool, torch.uint8) for each in indices)
            is_fill = has_mask and len(args) > 2 and args[2].numel() == 1 and place_of(args[2]) < 0
            return any(place_of(each) < 0 for each in indices) or (has_mask and not is_fill)
        if self.name == "histc":  # Without a range, it looks for one.
            low, high = (*args[2:], 0, 0)[:2]
            return bool(low == high)
        if self.name.startswith("masked_fill"):
            return isinstance(args[2], torch.Tensor) and place_of(args[2]) >= 0
        return self._reads_back and kwargs.get("output_size") is None

    def _route(self) -> Route:
        op = self.op
        if op.namespace == "c10d":
            return Route.COLLECTIVE
        if self.key is not None:
            return Route.OPENED
        is_inert = op.is_view or torch.Tag.inplace_view in op.tags or self.name in _INERT
        return Route.INERT if is_inert or op.namespace in ("profiler", "prim") else Route.KERNEL

    def _composite_key(self) -> Any:
        """Where its kernel is, if that only calls other operators.

        torch takes its own apart before any mode sees them, except in inference mode.
        """
        op = self.op
        if not _C._dispatch_has_kernel(op.name()):
            return None
        keys = (_KEYS.CPU, _KEYS.CompositeExplicitAutograd, _KEYS.CompositeImplicitAutograd)
        has = _C._dispatch_has_kernel_for_dispatch_key
        key = next((each for each in keys if has(op.name(), each)), None)
        if op.namespace == "aten":
            return key if key == _KEYS.CompositeImplicitAutograd else None
        in_python = f"{op.name().replace('::', '/')}/"
        is_python = any(each.startswith(in_python) for each in torch.library._impls)
        return key if is_python or op.namespace.startswith(_MADE_OF_OTHERS) else None
