"""The emulated backend: takes over a job's groups, whether it asked for gloo or for NCCL."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from ...protocol import wording
from ...protocol.plan import Strike
from ...protocol.profile import Profile
from ...protocol.record import NO_PEER, State
from ..backend import Arguments, OperatorCall, StockBackend
from ..hooks.collectives import outcome
from ..system.patching import Original, wrap
from . import kernels
from .bootstrap import Expired, Refused
from .communicator import NEVER, SOURCE, TRANSFER_TAG, EmulatedCommunicator
from .watchdog import EmulatedWatchdog
from .work import EmulatedWork

if TYPE_CHECKING:
    from ..rank import Rank

_LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"
_dist: Any = dist


@dataclass
class EmulatedGroup:
    """What ProcessGroupNCCL keeps for a group."""

    members: list[int]
    store: Any
    name: str
    prefix: str
    #: By the key of their id: "0" for the group's own, "low:high" for a pair's.
    communicators: dict[str, EmulatedCommunicator] = field(default_factory=dict)
    transfers: int = 0


class EmulatedNccl(StockBackend):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._profile = Profile(**rank.plan.emulation)
        self._groups: dict[Any, EmulatedGroup] = {}
        self._watchdog: EmulatedWatchdog | None = None
        self._asked_for_gloo = self._is_eager = self._is_side_group = False
        self._is_batching = self._is_in_nccl = self._device_is_doomed = False
        self._splits = 0
        self._works: weakref.WeakKeyDictionary[Any, EmulatedWork] = weakref.WeakKeyDictionary()
        # Python gets the same object back from C++ only as long as somebody holds it.
        self._on_their_way: deque[Any] = deque(maxlen=8)
        wrap(_dist.Work, "is_completed", self._is_completed)
        for module in (_dist, _dist.distributed_c10d):
            wrap(module, "batch_isend_irecv", self._batch)

    def init(self, init_process_group: Original, arguments: Arguments) -> None:
        if not self._rank.plan.scripted:
            self._profile = Profile(**self._rank.plan.emulation).with_variables()
        if self._profile.blocking_wait and not self._profile.blocking_wait_raises:
            self._rank.note(
                "Under TORCH_NCCL_BLOCKING_WAIT=1 no watchdog runs, and a plain collective never "
                "times out. One with async_op=True raises from wait()."
            )
        self._asked_for_gloo = str(arguments.get("backend")).lower() == "gloo"
        self._is_eager = arguments.get("device_id") is not None
        init_process_group(**self._for_gloo(arguments))
        world = self._groups[_dist.group.WORLD]
        self._watchdog = EmulatedWatchdog(self._rank, self._profile, world.store)
        if self._is_eager:
            self._communicator(world, "0", world.members)

    def new_group(self, new_group: Original, arguments: Arguments) -> Any:
        # NCCL jobs keep gloo groups on the side, and those stay what they are.
        if str(arguments.get("backend")).lower() == "gloo" and not self._asked_for_gloo:
            self._is_side_group = True
            try:
                return new_group(**arguments)
            finally:
                self._is_side_group = False
        made = new_group(**self._for_gloo(arguments))
        if self._is_eager and not arguments.get("use_local_synchronization"):
            # The group splits from the default group's communicator, and non-members take part.
            parent = self._groups[_dist.group.WORLD].communicators["0"]
            self._splits += 1
            self._block(lambda: parent.connect(f"split{self._splits}", range(parent.size)))
            if group := self._groups.get(made):
                self._build(group, "0", group.members, f"{parent.unique_id}-{self._splits}")
        return made

    def build(self, helper: Original, arguments: Arguments) -> tuple[Any, str, float]:
        if self._is_side_group:
            return super().build(helper, arguments)
        timeout = arguments["timeout"]
        is_checked = _is_checked()
        with _variable(_LAZY_GLOO, "0" if is_checked else "1"):
            result = helper(**{**arguments, "timeout": timeout if is_checked else NEVER})
        if isinstance(result[0], _dist.ProcessGroup):
            name = arguments["group_name"]
            members = list(arguments["global_ranks_in_group"] or range(arguments["group_size"]))
            description = "" if self._groups else "(default_pg)"
            prefix = wording.text(
                self._rank.plan,
                "prefix",
                rank=arguments["group_rank"],
                pg=name,
                pg_id=len(self._groups),
                description=description,
                spaced_description=f" {description}".rstrip(),
            )
            store = _dist.PrefixStore("cuda/", _dist.PrefixStore(f"{name}/", arguments["store"]))
            self._groups[result[0]] = EmulatedGroup(members, store, name, prefix)
        return result, "nccl-emulated", timeout.total_seconds()

    def dispatch(self, call: OperatorCall) -> Any:
        group = self._groups.get(call.process_group)
        if group is None or (call.name == "monitored_barrier" and self._asked_for_gloo):
            return super().dispatch(call)
        if call.name == "monitored_barrier":
            raise ValueError("monitored_barrier is only implemented for GLOO backend.")
        if call.name == "recv" and call.peer == NO_PEER:
            raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
        prepare = self._transfer if call.name in ("send", "recv") else self._collective
        work, stream, kernel = prepare(group, call)
        handle, result = outcome(call, work.future)
        self._works[handle] = work
        self._on_their_way.append(handle)
        work.has_device_fault = self._device_is_doomed
        never_runs = self._stream_is_stalled or self._device_is_doomed
        self._rank.calls.ring.mark(call.number, State.UNSTARTED if never_runs else State.PENDING)
        assert self._watchdog is not None
        self._watchdog.follow(work)
        if not never_runs:
            work.communicator.launch(stream, functools.partial(work.run, kernel))
        return result

    def wait(self, wait: Original, work: Any, timeout: timedelta | None) -> Any:
        if (ours := self._works.get(work)) is None:
            return super().wait(wait, work, timeout)
        profile = self._profile
        # From 2.8 a plain call makes no work to wait on, so only an explicit wait can raise.
        is_plain = not _argument(ours.call, "async_op", default=True)
        raises = profile.blocking_wait and (profile.blocking_wait_raises or not is_plain)
        if timeout or raises:
            until = ours.started + timeout.total_seconds() if timeout else ours.deadline
            while not ours.future.done():
                failure = ours.failure() if raises else None
                if failure or time.monotonic() >= until:
                    error = _dist.DistBackendError(failure[1] if failure else ours.timeout_text())
                    self._rank.calls.fail(ours.call.number, error)
                    self._retire(ours)
                    ours.communicator.close()
                    raise error
                time.sleep(0.005)
        with self._rank.park():
            ours.future.wait()
        return True

    def set_timeout(self, process_group: Any, timeout: timedelta) -> None:
        if process_group not in self._groups:
            super().set_timeout(process_group, timeout)

    def destroy(self, process_group: Any) -> None:
        doomed = list(self._groups) if process_group is None else [process_group]
        groups = [self._groups[each] for each in doomed if each in self._groups]
        communicators = [each for group in groups for each in group.communicators.values()]
        self._await_watchdog(communicators)
        for communicator in communicators:
            communicator.close()
        for each in doomed:
            self._groups.pop(each, None)
        if process_group is None and self._watchdog:
            self._watchdog.stop()
            self._watchdog = None
            self._on_their_way.clear()

    def strike(self, strike: Strike) -> None:
        if strike.kind == "kernel_hang":
            self._stream_is_stalled = True
        elif strike.kind == "watchdog_stall":
            threading.Thread(target=self._stall_watchdog, daemon=True).start()
        elif strike.kind == "cuda_error" and strike.cuda_error == "illegal_access":
            self._device_is_doomed = True
        else:
            raise wording.device_error(self._rank.plan, strike)

    def is_idle(self) -> bool:
        communicators = [
            c for group in list(self._groups.values()) for c in [*group.communicators.values()]
        ]
        if self._is_in_nccl and not any(each.bootstrap.is_idle for each in communicators):
            return False
        return self._watchdog is None or self._watchdog.is_idle()

    def close(self) -> None:
        self._await_watchdog([])
        if self._watchdog:
            self._watchdog.pending.clear()
        self.destroy(None)

    def _stall_watchdog(self) -> None:
        while self._watchdog is None:  # The fault may strike before init.
            time.sleep(0.01)
        self._watchdog.stall()

    def _for_gloo(self, arguments: Arguments) -> Arguments:
        timeout = arguments.get("timeout") or timedelta(seconds=self._profile.default_timeout_s)
        kept = {
            name: value
            for name, value in arguments.items()
            if name not in ("device_id", "pg_options")
        }
        return {**kept, "backend": "gloo", "timeout": timeout}

    def _collective(
        self, group: EmulatedGroup, call: OperatorCall
    ) -> tuple[EmulatedWork, object, Callable[[], None]]:
        if _is_checked():
            # torch's own check lives in the group that the emulation goes around.
            copies = tree_map_only(torch.Tensor, torch.clone, call.args)
            checked = call.operator.redispatch(call.keys, *copies, **call.kwargs)
            _dist.Work.unbox(checked[-1] if type(checked) is tuple else checked).wait()
        communicator = self._communicator(group, "0", group.members)
        sequence = call.group.sequences[None]
        work = self._work(group, call, communicator, sequence)
        nodes = len({self._rank.plan.node_of(member) for member in group.members})
        links, peers = kernels.route(call, communicator, nodes)
        if not communicator.is_connected(links):
            self._block(lambda: communicator.connect(links, peers))
        return work, None, lambda: kernels.collective(call, communicator, sequence)

    def _transfer(
        self, group: EmulatedGroup, call: OperatorCall
    ) -> tuple[EmulatedWork, object, Callable[[], None]]:
        """A lone send or recv builds a communicator of two. A batch uses the group's."""
        pair = sorted((group.members.index(self._rank.number), call.peer))
        if self._is_batching or (self._is_eager and self._profile.eager_p2p_shares_communicator):
            communicator = self._communicator(group, "0", group.members)
        else:
            key = "{}:{}".format(*pair)
            communicator = self._communicator(group, key, [group.members[each] for each in pair])
        me, peer = communicator.index, communicator.members.index(group.members[call.peer])
        group.transfers += 1
        work = self._work(group, call, communicator, group.transfers)
        links = f"{me}-to-{peer}" if call.name == "send" else f"{peer}-to-{me}"
        if call.name == "recv":
            communicator.inbox(peer, TRANSFER_TAG)

        def kernel() -> None:
            communicator.connect(links, [peer])
            kernels.transfer(call, communicator, peer)

        if self._is_batching:
            return work, links, kernel  # The calls of a batch proceed together.
        if not communicator.is_connected(links):
            self._block(lambda: communicator.connect(links, [peer]))
        return work, peer, kernel

    def _work(
        self,
        group: EmulatedGroup,
        call: OperatorCall,
        communicator: EmulatedCommunicator,
        sequence: int,
    ) -> EmulatedWork:
        """Its clock starts now: after the communicator is built, but before its links connect."""
        if communicator.is_aborted:
            index = group.members.index(self._rank.number)
            raise wording.exception(self._rank.plan, "communicator_aborted", rank=index)
        return EmulatedWork(
            self._rank, self._profile, call, communicator, sequence, group.prefix, self._retire
        )

    def _retire(self, work: EmulatedWork) -> None:
        if watchdog := self._watchdog:
            watchdog.retire(work)

    def _communicator(
        self, group: EmulatedGroup, key: str, members: list[int]
    ) -> EmulatedCommunicator:
        if key in group.communicators:
            return group.communicators[key]
        index = members.index(self._rank.number)
        with self._rank.unrecorded():
            if index == 0:
                group.store.set(key, unique_id := secrets.token_hex(8))
            else:
                unique_id = self._fetch_id(group, key, index)
        return self._build(group, key, members, unique_id)

    def _fetch_id(self, group: EmulatedGroup, key: str, index: int) -> str:
        """The one wait of a communicator's making that has a timeout, and it is the store's."""
        plan = self._rank.plan
        try:
            return str(group.store.get(key).decode())
        except RuntimeError as error:
            said = str(error).partition("\n")[0]
        if expired := re.match(r"wait timeout after (\d+)ms, keys: (.*)", said):
            said = wording.text(plan, "store_timeout", timeout_ms=expired[1], keys=expired[2])
        elif "got 0 bytes" in said:
            said = wording.text(plan, "store_closed")
        raise wording.exception(plan, "id_fetch", rank=index, key=key, error=said)

    def _build(
        self, group: EmulatedGroup, key: str, members: list[int], unique_id: str
    ) -> EmulatedCommunicator:
        communicator = EmulatedCommunicator(self._rank, self._profile, members, unique_id)
        group.communicators[key] = communicator
        try:
            self._block(communicator.build)
        except Exception:
            group.communicators.pop(key).close()
            raise
        return communicator

    def _block(self, inside_nccl: Callable[[], None]) -> None:
        """Waits as a call into NCCL does: in C++, where no signal handler of the script's runs."""
        done: Any = torch.futures.Future()

        def run() -> None:
            try:
                inside_nccl()
            except Exception as error:
                done.set_result(error)
            else:
                done.set_result(None)

        thread = threading.Thread(target=run, name="hangsim-bootstrap", daemon=True)
        thread.start()
        self._is_in_nccl = True
        with self._rank.park():
            error = done.wait()
        self._is_in_nccl = False
        thread.join()
        plan = self._rank.plan
        if isinstance(error, Expired):
            raise wording.exception(plan, "nonblocking_timeout", source=SOURCE)
        if isinstance(error, Refused):
            warning = wording.text(plan, "socket_refused", address="localhost<0>")
            text = wording.text(
                plan, "remote_error", nccl=self._profile.nccl_version, warning=warning
            )
            raise wording.exception(plan, "call_failed", source=SOURCE, error=text)
        if error is not None:
            raise error

    def _await_watchdog(self, communicators: list[EmulatedCommunicator]) -> None:
        """Destroy waits for queued work, and for a watchdog that is about to end the process."""
        watchdog = self._watchdog
        with self._rank.park():
            while watchdog and (
                watchdog.is_busy
                or any(work.communicator in communicators for work in list(watchdog.pending))
            ):
                time.sleep(0.01)

    def _is_completed(self, original: Original, work: Any) -> Any:
        ours = self._works.get(work)
        return original(work) if ours is None else ours.future.done()

    def _batch(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._is_batching = True
        self._on_their_way = deque(maxlen=max(8, len(args[0]) if args else 0))
        try:
            return original(*args, **kwargs)
        finally:
            self._is_batching = False


def _is_checked() -> bool:
    return bool(_dist.get_debug_level() == _dist.DebugLevel.DETAIL)


def _argument(call: OperatorCall, name: str, default: Any) -> Any:
    names = (argument.name for argument in call.operator._schema.arguments)
    return dict(zip(names, call.args, strict=False)).get(name, default)


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name)
        os.environ.update({} if before is None else {name: before})
