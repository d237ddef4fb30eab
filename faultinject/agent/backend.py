"""What stands between a rank's calls and the wire: the protocol, and torch's own backends."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Protocol

from ..protocol import wording
from ..protocol.plan import Strike
from ..protocol.record import DONE, State
from .system.patching import Original
from .tracking.calls import TrackedGroup

if TYPE_CHECKING:
    from .rank import Rank

Arguments = dict[str, Any]


class Impossible(Exception):
    """This job cannot have the fault. The text says why."""


@dataclass(slots=True)
class OperatorCall:
    """A call to one of c10d's operators, on its way to the backend."""

    name: str
    number: int
    process_group: Any
    group: TrackedGroup
    #: The root or the peer, counted within the group.
    peer: int
    size_bytes: int
    operator: Any
    keys: Any
    args: tuple[Any, ...]
    kwargs: Arguments

    def forward(self) -> Any:
        return self.operator._handle.redispatch_boxed(self.keys, *self.args, **self.kwargs)


class Backend(Protocol):
    def init(self, init_process_group: Original, arguments: Arguments) -> None: ...

    def new_group(self, new_group: Original, arguments: Arguments) -> Any: ...

    def build(self, helper: Original, arguments: Arguments) -> tuple[Any, str, float]:
        """Runs c10d's group builder. Returns its result, the backend's name and the timeout."""

    def dispatch(self, call: OperatorCall) -> Any:
        """Returns what the operator does, having told `CallTracker` how to follow the work."""

    def wait(self, wait: Original, work: Any, timeout: timedelta | None) -> Any: ...

    def set_timeout(self, process_group: Any, timeout: timedelta) -> None: ...

    def destroy(self, process_group: Any) -> None:
        """Comes before c10d's own. None is every group."""

    def strike(self, strike: Strike) -> None:
        """Applies a fault of the device or of the watchdog."""

    def is_idle(self) -> bool:
        """Whether no timer of the backend's can still change anything."""

    def close(self) -> None: ...


class StockBackend:
    """gloo or NCCL, as the job asked, unchanged."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._stream_is_stalled = False

    def init(self, init_process_group: Original, arguments: Arguments) -> None:
        # Nodes that meet on loopback are all on this machine.
        is_local = os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
        on_node = int(os.environ.get("LOCAL_WORLD_SIZE", self._rank.world_size))
        neighbours = self._rank.world_size if is_local else on_node
        gpus = self._rank.plan.gpus
        if 0 < gpus < neighbours and "nccl" in str(arguments.get("backend") or "nccl"):
            # NCCL refuses two ranks on one GPU, unless it takes them for separate hosts.
            os.environ.setdefault("NCCL_HOSTID", f"hangsim-{self._rank.number}")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
            self._rank.note(
                f"{neighbours} ranks shared {gpus} GPU{'s' * (gpus > 1)}: NCCL took each for a "
                "separate host and linked them by sockets."
            )
        init_process_group(**arguments)

    def new_group(self, new_group: Original, arguments: Arguments) -> Any:
        return new_group(**arguments)

    def build(self, helper: Original, arguments: Arguments) -> tuple[Any, str, float]:
        name = str(arguments["backend"])
        if name == "undefined":
            name = "nccl" if _torch().cuda.is_available() else "gloo"
        return helper(**arguments), name, arguments["timeout"].total_seconds()

    def dispatch(self, call: OperatorCall) -> Any:
        calls = self._rank.calls
        result = call.forward()
        if result is None:
            calls.ring.mark(call.number, DONE)
        elif "nccl" not in call.group.backend or not _is_on_gpu(call):
            boxed = result[-1] if type(result) is tuple else result
            work = sys.modules["torch.distributed"].Work.unbox(boxed)
            calls.follow(call.number, work, call.name in ("send", "recv"))
        elif self._stream_is_stalled:
            calls.ring.mark(call.number, State.UNSTARTED)
        else:
            calls.queue(call.number)
        return result

    def wait(self, wait: Original, work: Any, timeout: timedelta | None) -> Any:
        return wait(work) if timeout is None else wait(work, timeout)

    def set_timeout(self, process_group: Any, timeout: timedelta) -> None:
        for device in process_group._device_types:
            backend = process_group._get_backend(device)
            # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around the real backend.
            backend = getattr(backend, "wrapped_pg", backend)
            if hasattr(backend, "_set_default_timeout"):
                backend._set_default_timeout(timeout)
            else:
                self._rank.note(f"The timeout of a {backend.name()} group could not be changed.")

    def destroy(self, process_group: Any) -> None:
        pass

    def strike(self, strike: Strike) -> None:
        has_gpu = self._rank.plan.backend != "gloo" and _torch().cuda.is_available()
        if strike.kind == "watchdog_stall" or (strike.kind == "kernel_hang" and not has_gpu):
            lacks = "NCCL's watchdog cannot be reached" if has_gpu else "gloo has neither"
            raise Impossible(f"it needs a stream and a watchdog to stall, and {lacks}")
        if has_gpu:
            self._strike_gpu(strike)
        else:
            self._imitate(strike)

    def is_idle(self) -> bool:
        # NCCL's heartbeat monitor may abort a rank that does nothing.
        return all("nccl" not in group.backend for group in self._rank.groups.values())

    def close(self) -> None:
        pass

    def _imitate(self, strike: Strike) -> None:
        self._rank.note(f"The {strike.kind} was imitated: hangsim raised it, not a device.")
        raise wording.device_error(self._rank.plan, strike)

    def _strike_gpu(self, strike: Strike) -> None:
        torch = _torch()
        if strike.kind == "oom":
            torch.empty(1 << 45, dtype=torch.uint8, device="cuda")
        elif strike.kind == "kernel_hang":
            self._stream_is_stalled = True
            torch.cuda._sleep(1 << 62)
        elif strike.cuda_error == "assert":
            torch.zeros(1, device="cuda")[torch.ones(1, dtype=torch.long, device="cuda")]
            torch.cuda.synchronize()
        elif strike.cuda_error == "illegal_access":
            device = torch.device("cuda", torch.cuda.current_device())
            unmapped = torch._C._construct_storage_from_data_pointer(1 << 20, device, 4)
            target = torch.zeros(1, device=device).set_(unmapped)
            # About a second, so that the collective is queued before the device faults.
            torch.cuda._sleep(1 << 31)
            target.zero_().add_(1)
        else:
            self._imitate(strike)


def _torch() -> Any:
    return sys.modules["torch"]


def _is_on_gpu(call: OperatorCall) -> bool:
    found = call.args[0] or call.args[1] if type(call.args[0]) is list else call.args[0]
    while type(found) is list and found:
        found = found[0]
    return bool(getattr(found, "is_cuda", True))
