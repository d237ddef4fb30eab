"""The emulated backend of a job that has GPUs, and so means what it says of gloo and of NCCL."""

from __future__ import annotations

import dataclasses
import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ....protocol.profile import BackendProfile, backend_name
from ...backend import Arguments, OperatorCall
from ...cuda import ordering
from ...cuda.gpu.devices import node
from ...cuda.gpu.limits import limits
from ...cuda.patches.distributed import present_as
from ...system import clock
from ...system.patching import Original, wrap
from ..backend import ONLY_GLOO, EmulatedNccl
from ..group import is_checked
from ..watchdog import EmulatedWatchdog
from .operands import check_operands, premultiplied
from .streams import FakeGpuSide

_dist: Any = dist


class CoalescedWork:
    """The one work that NCCL returns for calls that were launched together."""

    def __init__(self, handles: list[Any]) -> None:
        self._handles = handles

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        return all(each.wait(*args, **kwargs) for each in self._handles)

    def is_completed(self) -> bool:
        return all(each.is_completed() for each in self._handles)


class NcclOnFakeGpus(EmulatedNccl):
    """A call returns once it is queued, and waiting for it only holds up the current stream."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._gpus = self._side = FakeGpuSide(self._plan, self._profile)
        self._gloo = dataclasses.replace(self._profile.backends["gloo"], gloo_beside_nccl=True)
        self._asked = ""
        self._coalesced: list[Any] | None = None
        wrap(_dist.ProcessGroup, "_start_coalescing", self._start_coalescing)
        wrap(_dist.ProcessGroup, "_end_coalescing", self._end_coalescing)
        for method in [name for name in vars(_dist.ProcessGroup) if "reduce" in name]:
            wrap(_dist.ProcessGroup, method, functools.partial(self._reduce, method))
        wrap(_dist.Work, "get_future", self._get_future)
        torch._C._distributed_c10d._dump_nccl_trace = lambda *_, **__: self._side.recorder.pickled()  # type: ignore[attr-defined]
        for module in (_dist, _dist.distributed_c10d):
            module.split_group = limits.refusing("torch.distributed.split_group")

    def init(self, init_process_group: Original, arguments: Arguments) -> None:
        device = arguments.get("device_id")
        self._asked = str(arguments.get("backend") or ("undefined" if device is None else "nccl"))
        if backend_name(self._asked) in ONLY_GLOO:
            arguments = {**arguments, "device_id": None}
        elif (index := getattr(device, "index", device) or 0) >= node.count():
            # Only to raise. CUDA must otherwise stay uninitialised, so that a mesh picks the GPU.
            node.checked(index)
        super().init(init_process_group, arguments)
        self._side.profile, self._side.rank = self._profile, _dist.get_rank()

    def new_group(self, new_group: Original, arguments: Arguments) -> Any:
        self._asked = str(arguments.get("backend") or _dist.get_backend())
        return super().new_group(new_group, arguments)

    def build(self, helper: Original, arguments: Arguments) -> tuple[Any, str, float]:
        result, name, timeout_s = super().build(helper, arguments)
        if (group := self._groups.get(result[0])) is None:
            return result, name, timeout_s
        if group.backend is self._gloo:
            return result, "gloo", timeout_s
        present_as(result[0], self._asked, has_gloo=group.backend.gloo_beside_nccl)
        return result, name, timeout_s

    def dispatch(self, call: OperatorCall) -> Any:
        group = self._groups.get(call.process_group)
        if group is None or group.backend is self._gloo:
            ordering.hand_to_gloo(call.args)
            return self._stock.dispatch(call)
        is_on_host = "barrier" not in call.name and ordering.is_on_host(call.args)
        if is_checked():
            ordering.hand_to_gloo(call.args)
        if is_on_host and group.backend.gloo_beside_nccl:
            return self._stock.dispatch(call)
        if is_on_host:
            raise RuntimeError("No backend type associated with device type cpu")
        check_operands(call)
        return super().dispatch(call)

    def wait(self, wait: Original, work: Any, timeout: timedelta | None) -> Any:
        if (ours := self._handles.find(work)) is None:
            return self._stock.wait(wait, work, timeout)
        kernel = self._side.kernels[ours]
        kernel.join_stream()
        try:
            self._handles.poll(ours, timeout, self._profile.watchdog, tells_watchdog=True)
        except _dist.DistBackendError:
            assert self._watchdog is not None
            self._watchdog.release(ours.communicator)
            raise
        if ours.call.name == "barrier":
            kernel.block()
        return True

    def _enqueue(self, call: OperatorCall) -> Any:
        work = self._work_for(dataclasses.replace(call, args=ordering.held(call.args)))
        # A GPU's future is complete from the start, and its value is ready in the stream's order.
        future: Any = torch.futures.Future()
        future.set_result(call.outputs())
        outcome = call.outcome(future)
        if self._coalesced is not None:
            self._coalesced.append(outcome[0])
        return self._handles.hand_out(work, outcome)

    def _reduce(
        self, method: str, original: Original, process_group: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if (group := self._groups.get(process_group)) and group.backend is not self._gloo:
            args = premultiplied(method, args)
        return original(process_group, *args, **kwargs)

    def _start_coalescing(self, original: Original, process_group: Any, device: Any) -> None:
        self._is_batching, self._coalesced = True, []

    def _end_coalescing(self, original: Original, process_group: Any, device: Any) -> Any:
        self._is_batching, handles, self._coalesced = False, self._coalesced, None
        return CoalescedWork(handles or [])

    def _backend_for(self, name: str, is_eager: bool) -> BackendProfile:
        return self._gloo if name in ONLY_GLOO else super()._backend_for(name, is_eager)

    def _get_future(self, original: Original, work: Any) -> Any:
        if ours := self._handles.find(work):
            self._side.kernels[ours].join_backward()
        return original(work)

    def _after_abort(self, process_group: Any, watchdog: EmulatedWatchdog) -> None:
        """It needs a lock that the watchdog keeps all through its pause after a failure."""
        while watchdog.is_pausing:
            clock.pause(0.01, watchdog.pauses_until)
        self.destroy(None if len(self._groups) == 1 else process_group)
