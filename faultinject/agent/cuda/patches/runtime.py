"""`torch.cuda` and `torch.accelerator`. Mostly their Python is kept, and the C++ below replaced."""

from __future__ import annotations

import functools
import os
import sys
import types
import uuid
from collections.abc import Callable
from typing import Any

import torch

from ...system.patching import Original, after_import, wrap
from ..gpu import generators, memory, streams
from ..gpu.devices import MEMORY_BYTES, index_for, node, this_thread
from ..gpu.limits import limits
from ..gpu.streams import Event, Stream, engine

_C: Any = torch._C
_cuda: Any = torch.cuda
#: The last three are DataParallel's.
_GPU_ONLY = ("_cuda_", "_accelerator_", "_nccl_", "_scatter", "_gather", "_broadcast")
#: Their effect is on speed, on memory or on a profile, and never on a value or an order.
_WITHOUT_EFFECT = (
    "_cuda_init",
    "_cuda_sleep",
    "_cuda_ipc_collect",
    "_cuda_clearCublasWorkspaces",
    "_cuda_setMemoryFraction",
    "_cuda_set_sync_debug_mode",
    "_cuda_record_memory_history",
    "_cuda_record_memory_history_legacy",
    "_cuda_attach_out_of_memory_observer",
    "_cuda_cudaCachingAllocator_set_allocator_settings",
    "_cuda_resetAccumulatedMemoryStats",
    "_accelerator_resetAccumulatedStats",
    "_accelerator_setAllocatorSettings",
    "_accelerator_emptyHostCache",
    "_host_emptyCache",
    "_set_sdp_use_math",  # The CPU has none of the other kernels of attention that one may ask for.
)
_COUNTED = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
_NOT_COUNTED = ("allocation", "segment", "active", "inactive_split", "inactive_split_bytes")


def install() -> None:
    _hide_real_gpus()
    for name in [name for name in vars(_C) if name.startswith(_GPU_ONLY)]:
        if isinstance(getattr(_C, name), types.BuiltinFunctionType):
            setattr(_C, name, limits.refusing(f"torch._C.{name}"))
    _C.__getattr__ = _missing
    vars(_C).update({name: _constant(None) for name in _WITHOUT_EFFECT}, **_natives())
    vars(_cuda).update(_functions())
    for module in (torch, _cuda, _cuda.streams):
        vars(module).update(Stream=Stream, Event=Event)
    vars(torch).update(Generator=generators.Generator)
    for module in (_cuda.memory, _cuda.random):
        vars(module).update(_lazy_init=_cuda._lazy_init, _lazy_call=_cuda._lazy_call)
    _cuda.graphs._cuda_isCurrentStreamCapturing = _constant(False)
    for name in ("CUDAGraph", "ExternalStream", "MemPool"):
        getattr(_cuda, name).__new__ = limits.refusing(f"torch.cuda.{name}")
    _cuda.nvtx._nvtx = _Marker()
    wrap(torch.autograd.profiler.emit_nvtx, "__enter__", _mark_nothing)
    _cuda.nccl.version = lambda: tuple(map(int, nccl_version().split(".")))
    torch.version.cuda = torch.version.cuda or "12.8"
    torch.backends.cuda.is_built = _constant(True)
    torch.backends.cudnn.is_acceptable = _constant(False)
    torch.get_device_module.cache_clear()
    after_import("torch.distributed.tensor._random", _give_counters)


def nccl_version() -> str:
    if limits.plan is None or limits.plan.profile is None:
        limits.refuse("torch.cuda.nccl.version in a module that is preloaded")
    return limits.plan.profile.nccl_version


def _natives() -> dict[str, Callable[..., Any]]:
    accelerator = _constant(torch.device("cuda"))
    return {
        "_cuda_getDeviceCount": node.count,
        "_cuda_getDevice": lambda: this_thread.index,
        "_cuda_setDevice": node.choose,
        "_cuda_exchangeDevice": node.choose,
        "_cuda_maybeExchangeDevice": node.choose,
        "_cuda_synchronize": lambda: engine.synchronize(this_thread.index),
        "_cuda_emptyCache": _empty_cache,
        "_cuda_memoryStats": _statistics,
        "_cuda_resetPeakMemoryStats": _reset_peak,
        "_cuda_getAllocatorBackend": _constant("native"),
        "_cuda_getMemoryFraction": _constant(1.0),
        "_cuda_getArchFlags": _constant("sm_90"),
        "_cuda_getCompiledVersion": _constant(12080),
        "_cuda_canDeviceAccessPeer": _constant(True),
        "_cuda_get_sync_debug_mode": _constant(0),
        "_cuda_isInBadFork": _constant(False),
        "_cuda_hasPrimaryContext": lambda index: index == node.chosen,
        "_get_accelerator": accelerator,
        "_accelerator_getAccelerator": accelerator,
        "_accelerator_getDeviceIndex": lambda: this_thread.index,
        "_accelerator_setDeviceIndex": lambda index: node.choose(index),
        "_accelerator_exchangeDevice": lambda index: node.choose(index),
        "_accelerator_maybeExchangeDevice": lambda index: node.choose(index),
        "_accelerator_getStream": lambda index: streams.current(index),
        "_accelerator_setStream": streams.make_current,
        "_accelerator_synchronizeDevice": engine.synchronize,
        "_accelerator_isAllocatorInitialized": _constant(True),
        "_accelerator_emptyCache": _empty_cache,
        "_accelerator_getDeviceStats": _statistics,
        "_accelerator_resetPeakStats": _reset_peak,
        "_accelerator_getMemoryInfo": _free_and_total,
    }


def _functions() -> dict[str, Any]:
    """The names in `torch.cuda` that were bound at its import, or that reach C++ by other ways."""
    runtime = types.SimpleNamespace(
        cudaMemGetInfo=_free_and_total,
        cudaError=types.SimpleNamespace(success=0),
        **dict.fromkeys(
            ("cudaProfilerStart", "cudaProfilerStop", "cudaHostRegister", "cudaHostUnregister"),
            _constant(0),
        ),
    )
    return {
        "_lazy_init": lambda: setattr(_cuda, "_initialized", True),
        "_lazy_call": lambda call, **_: call(),
        "_is_in_bad_fork": _constant(False),
        "_device_count_nvml": lambda: node.count(),
        "_cached_device_count": None,
        "_exchange_device": lambda index: node.choose(index),
        "_maybe_exchange_device": lambda index: node.choose(index),
        "_get_device_properties": _properties,
        "_cudart": runtime,
        "current_stream": lambda device=None: streams.current(index_for(device)),
        "default_stream": lambda device=None: streams.default(index_for(device)),
        "set_stream": lambda stream: streams.make_current(stream),
        "default_generators": tuple(map(generators.default_generator, range(node.gpus))),
        "device_memory_used": lambda device=None: memory.usage[index_for(device)].current,
        **{
            name: functools.partial(_gauge, name)
            for name in ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate")
        },
    }


def _gauge(name: str, device: Any = None) -> int:
    """Trainers only log these, and seldom have an option to do without."""
    limits.note(f"torch.cuda.{name} gave 0: a fake GPU has nothing to measure.")
    return 0


def _hide_real_gpus() -> None:
    """A CUDA build's C++ counts the GPUs once, so it is made to do that while it can see none."""
    if hasattr(_C, "_cuda_getDeviceCount"):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        _C._cuda_getDeviceCount()
        del os.environ["CUDA_VISIBLE_DEVICES"]
        os.environ.update({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})


def _missing(name: str) -> Any:
    """A CPU build lacks these names. A script could take the AttributeError for an answer."""
    if name.startswith(_GPU_ONLY):
        return limits.refusing(f"torch._C.{name}")
    raise AttributeError(f"module 'torch._C' has no attribute '{name}'")


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value  # A new function each time: the compiler tells them by identity.


def _properties(index: int) -> Any:
    return types.SimpleNamespace(
        name="NVIDIA H100 (fake)",
        major=9,
        minor=0,
        total_memory=MEMORY_BYTES,
        multi_processor_count=132,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        warp_size=32,
        L2_cache_size=50 << 20,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName="NVIDIA H100 (fake)",
        uuid=uuid.UUID(int=index),
        pci_bus_id=index,
        pci_device_id=0,
        pci_domain_id=0,
    )


def _statistics(index: int) -> dict[str, Any]:
    used = memory.usage[index]
    counts = {
        "current": used.current,
        "peak": used.peak,
        "allocated": used.current + used.freed,
        "freed": used.freed,
    }
    none = dict.fromkeys(counts, 0)
    return {
        **dict.fromkeys(("num_alloc_retries", "num_ooms", "num_sync_all_streams"), 0),
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), none),
        **{name: {"all": counts, "large_pool": counts, "small_pool": none} for name in _COUNTED},
        **{name: {"all": none, "large_pool": none, "small_pool": none} for name in _NOT_COUNTED},
        "max_split_size": -1,
    }


def _reset_peak(index: int) -> None:
    memory.usage[index].peak = memory.usage[index].current


def _free_and_total(index: int) -> tuple[int, int]:
    return MEMORY_BYTES - memory.usage[index].current, MEMORY_BYTES


def _empty_cache() -> None:
    """Handing memory back to the driver waits for the whole GPU."""
    used = memory.usage[this_thread.index]
    if used.freed > used.returned:
        engine.synchronize(this_thread.index)
        used.returned = used.freed


def _give_counters(module: Any) -> None:
    """DTensor gives each shard its own numbers by moving the counter of a GPU's generator."""

    def counter(device: Any = None) -> Any:
        return _cuda.get_rng_state(index_for(device))[: generators.COUNTER_BYTES]

    def keep_counter(original: Original, philox: Any, state: Any) -> None:
        original(philox, state[: generators.COUNTER_BYTES])

    if hasattr(module, "_PhiloxState"):
        wrap(module._PhiloxState, "__init__", keep_counter)
    handle = types.SimpleNamespace(**{**vars(sys.modules["torch.cuda"]), "get_rng_state": counter})
    of_others = module._get_device_handle
    module._get_device_handle = lambda kind="cuda": handle if kind == "cuda" else of_others(kind)


def _mark_nothing(original: Original, emitter: Any) -> Any:
    emitter.enabled = False
    return original(emitter)


class _Marker:
    """Stands for NVTX, whose ranges only a profiler would see."""

    def __getattr__(self, name: str) -> Callable[..., int]:
        return _constant(0)
