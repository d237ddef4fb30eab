"""Faults of the GPU and of NCCL's watchdog: real on a GPU, and otherwise acted out or raised."""

from __future__ import annotations

import functools
import sys
from typing import Any, NoReturn

from ...protocol.plan import Strike
from .declaring import Act, Impossible, StruckRank, effect

_NOTHING_TO_STALL = "it needs a stream and a watchdog to stall, and {}"


def _reporting(act: Act) -> Act:
    """The script may catch the device's error, and it is the job's first all the same."""

    @functools.wraps(act)
    def reported(rank: StruckRank, strike: Strike, **parameters: Any) -> None:
        try:
            act(rank, strike, **parameters)
        except RuntimeError as error:
            rank.errors.report(error)
            raise

    return reported


@effect("oom", on_main_thread=True)
@_reporting
def oom(rank: StruckRank, strike: Strike) -> None:
    if torch := _torch_with_gpu(rank):
        torch.empty(1 << 45, dtype=torch.uint8, device="cuda")
    else:
        _imitate(rank, strike, "oom", size="2.00 GiB")


@effect("cuda_error", on_main_thread=True)
@_reporting
def cuda_error(rank: StruckRank, strike: Strike, kind: str) -> None:
    torch = _torch_with_gpu(rank)
    if kind == "illegal_access" and rank.device.is_emulated:
        rank.device.is_doomed = True
    elif kind == "illegal_access" and torch:
        device = torch.device("cuda", torch.cuda.current_device())
        unmapped = torch._C._construct_storage_from_data_pointer(1 << 20, device, 4)
        target = torch.zeros(1, device=device).set_(unmapped)
        # About a second, so that the collective is queued before the device faults.
        torch.cuda._sleep(1 << 31)
        target.zero_().add_(1)
    elif kind == "assert" and torch:
        torch.zeros(1, device="cuda")[torch.ones(1, dtype=torch.long, device="cuda")]
        torch.cuda.synchronize()
    elif kind == "unhandled":
        _imitate(rank, strike, "unhandled_cuda_error")
    else:
        _imitate(rank, strike, "cuda_error", error=rank.plan.wording.cuda_errors[kind])


@effect(
    "kernel_hang",
    backends=("nccl", "nccl-emulated"),
    refusal="gloo has no kernels, so no kernel_hang. Use the backend nccl-emulated.",
)
@_reporting
def kernel_hang(rank: StruckRank, strike: Strike) -> None:
    torch = _torch_with_gpu(rank)
    if not (torch or rank.device.is_emulated):
        raise Impossible(_NOTHING_TO_STALL.format("gloo has neither"))
    rank.device.stream_is_stalled = True
    if torch:
        torch.cuda._sleep(1 << 62)
    elif rank.plan.fake_gpus and "torch" in sys.modules:
        from ..cuda.gpu import streams

        streams.stall()


@effect(
    "watchdog_stall",
    backends=("nccl-emulated",),
    refusal="gloo has no watchdog, and NCCL's cannot be stalled from outside. "
    "For watchdog_stall, use the backend nccl-emulated.",
    trips="heartbeat",
)
def watchdog_stall(rank: StruckRank, strike: Strike) -> None:
    if not rank.device.is_emulated:
        has_gpu = _torch_with_gpu(rank)
        lacks = "NCCL's watchdog cannot be reached" if has_gpu else "gloo has neither"
        raise Impossible(_NOTHING_TO_STALL.format(lacks))
    rank.device.watchdog_is_stalled = True


def _torch_with_gpu(rank: StruckRank) -> Any:
    """torch, if the rank has a real GPU to strike. Otherwise None."""
    if rank.device.is_emulated or rank.plan.backend == "gloo":
        return None
    torch = sys.modules["torch"]
    return torch if torch.cuda.is_available() else None


def _imitate(rank: StruckRank, strike: Strike, message: str, **fields: object) -> NoReturn:
    # A Run of emulated NCCL already says that it had no device.
    if not rank.device.is_emulated:
        rank.journal.note(f"The {strike.kind} was imitated: hangsim raised it, not a device.")
    raise rank.plan.wording.exception(message, **fields)
