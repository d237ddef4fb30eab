"""What stands between a rank's calls and the wire: the protocol, and torch's own backends."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

from ..protocol.record import DONE, JournalWriter, State
from .system.patching import Original
from .tracking.calls import CallTracker
from .tracking.damage import DeviceState
from .tracking.groups import GroupTable, TrackedGroup
from .tracking.identity import Identity

Arguments = dict[str, Any]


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

    def outputs(self) -> list[Any]:
        """The tensors that the call fills: the value of its future."""
        found = self.args[0] if type(self.args[0]) is list else [self.args[0]]
        return [each for inner in found for each in (inner if type(inner) is list else [inner])]

    def outcome(self, future: Any) -> tuple[Any, Any]:
        """A work that ends with the future, and that work in the shape the operator returns."""
        work = _torch()._C._distributed_c10d._create_work_from_future(future)
        returned = len(self.operator._schema.returns)
        return work, (None, work.boxed(), (self.args[0], work.boxed()))[returned]


class CollectiveBackend(Protocol):
    """What carries a rank's groups and collectives, in place of or in front of c10d's own."""

    def init(self, init_process_group: Original, arguments: Arguments) -> None: ...

    def new_group(self, new_group: Original, arguments: Arguments) -> Any: ...

    def default_timeout(self, backend: Any) -> timedelta:
        """That of a new group on this backend. With None it is on the default group's."""

    def build(self, helper: Original, arguments: Arguments) -> tuple[Any, str, float]:
        """Runs c10d's group builder. Returns its result, the backend's name and the timeout."""

    def dispatch(self, call: OperatorCall) -> Any:
        """Returns what the operator does, having told `CallTracker` how to follow the work."""

    def wait(self, wait: Original, work: Any, timeout: timedelta | None) -> Any: ...

    def set_timeout(self, process_group: Any, timeout: timedelta) -> None: ...

    def destroy(self, process_group: Any) -> None:
        """Comes before c10d's own. None is every group."""

    def is_idle(self) -> bool:
        """Whether no timer of the backend's can still change anything."""

    def close(self) -> None: ...


class StockBackend:
    """gloo or NCCL, as the job asked, unchanged."""

    def __init__(
        self,
        gpus: int,
        identity: Identity,
        journal: JournalWriter,
        calls: CallTracker,
        groups: GroupTable,
        device: DeviceState,
    ) -> None:
        self._gpus = gpus
        self._identity = identity
        self._journal = journal
        self._calls = calls
        self._groups = groups
        self._device = device

    def init(self, init_process_group: Original, arguments: Arguments) -> None:
        # Nodes that meet on loopback are all on this machine.
        is_local = os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
        on_node = int(os.environ.get("LOCAL_WORLD_SIZE", self._identity.world_size))
        neighbours = self._identity.world_size if is_local else on_node
        gpus = self._gpus
        if 0 < gpus < neighbours and "nccl" in str(arguments.get("backend") or "nccl"):
            # NCCL refuses two ranks on one GPU, unless it takes them for separate hosts.
            os.environ.setdefault("NCCL_HOSTID", f"hangsim-{self._identity.number}")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
            self._journal.note(
                f"{neighbours} ranks shared {gpus} GPU{'s' * (gpus > 1)}: NCCL took each for a "
                "separate host and linked them by sockets."
            )
        init_process_group(**arguments)

    def new_group(self, new_group: Original, arguments: Arguments) -> Any:
        return new_group(**arguments)

    def default_timeout(self, backend: Any) -> timedelta:
        c10d = sys.modules["torch.distributed.distributed_c10d"]
        timeout: timedelta = c10d._get_default_timeout(c10d.Backend(backend or c10d.get_backend()))
        return timeout

    def build(self, helper: Original, arguments: Arguments) -> tuple[Any, str, float]:
        name = str(arguments["backend"])
        if name == "undefined":
            name = "nccl" if _torch().cuda.is_available() else "gloo"
        return helper(**arguments), name, arguments["timeout"].total_seconds()

    def dispatch(self, call: OperatorCall) -> Any:
        calls = self._calls
        result = call.forward()
        if result is None:
            calls.ring.mark(call.number, DONE)
        elif "nccl" not in call.group.backend or not _is_on_gpu(call):
            boxed = result[-1] if type(result) is tuple else result
            work = sys.modules["torch.distributed"].Work.unbox(boxed)
            calls.follow(call.number, work, call.name in ("send", "recv"))
        elif self._device.stream_is_stalled:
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
                self._journal.note(f"The timeout of a {backend.name()} group could not be changed.")

    def destroy(self, process_group: Any) -> None:
        pass

    def is_idle(self) -> bool:
        # NCCL's heartbeat monitor may abort a rank that does nothing.
        return all("nccl" not in group.backend for group in self._groups.values())

    def close(self) -> None:
        pass


def _torch() -> Any:
    return sys.modules["torch"]


def _is_on_gpu(call: OperatorCall) -> bool:
    found = call.args[0] or call.args[1] if type(call.args[0]) is list else call.args[0]
    while type(found) is list and found:
        found = found[0]
    return bool(getattr(found, "is_cuda", True))
