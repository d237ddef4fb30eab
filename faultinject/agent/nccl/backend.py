"""The emulated backend: takes over a job's groups, whether it asked for gloo or for NCCL."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ...protocol.plan import Plan
from ...protocol.profile import brought_up_to_date
from ...protocol.record import NO_PEER, JournalWriter
from ..backend import Arguments, CollectiveBackend, OperatorCall
from ..system.patching import Original, wrap
from ..tracking.calls import CallTracker
from ..tracking.damage import Damage, DeviceState
from .communicator import NEVER, EmulatedCommunicator
from .connector import Connector
from .enqueuer import Enqueuer
from .group import EmulatedGroup, is_checked
from .handles import WorkHandles
from .watchdog import EmulatedWatchdog

_LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"
_dist: Any = dist


class EmulatedNccl:
    """Stands where ProcessGroupNCCL would, from init to destroy.

    It decides which groups are emulated, and leaves any other to the `stock` backend.
    """

    def __init__(
        self,
        stock: CollectiveBackend,
        plan: Plan,
        journal: JournalWriter,
        calls: CallTracker,
        damage: Damage,
        device: DeviceState,
    ) -> None:
        assert plan.profile is not None, "the plan of an emulated job has a profile"
        self._stock = stock
        self._plan = plan
        self._journal = journal
        self._calls = calls
        self._damage, self._device = damage, device
        self._profile = plan.profile
        #: By torch's ProcessGroup object.
        self._groups: dict[Any, EmulatedGroup] = {}
        self._handles = WorkHandles(calls)
        # Each init makes these three anew, since NCCL's variables may have changed.
        self._connector = Connector(plan, plan.profile, calls, damage)
        self._watchdog: EmulatedWatchdog | None = None
        self._enqueuer: Enqueuer | None = None
        self._asked_for_gloo = self._is_eager = self._is_side_group = self._is_batching = False
        device.is_emulated = True
        wrap(_dist.Work, "is_completed", self._handles.is_completed)
        for module in (_dist, _dist.distributed_c10d):
            wrap(module, "batch_isend_irecv", self._batch)

    def init(self, init_process_group: Original, arguments: Arguments) -> None:
        plan, calls, device = self._plan, self._calls, self._device
        self._profile = profile = brought_up_to_date(self._profile, plan.questions)
        if not (profile.watchdog.runs or profile.watchdog.raises_in_wait):
            self._journal.note(
                "Under TORCH_NCCL_BLOCKING_WAIT=1 no watchdog runs, and a plain collective never "
                "times out. One with async_op=True raises from wait()."
            )
        self._asked_for_gloo = str(arguments.get("backend")).lower() == "gloo"
        self._is_eager = arguments.get("device_id") is not None
        init_process_group(**self._for_gloo(arguments))
        world = self._groups[_dist.group.WORLD]
        self._connector = connector = Connector(plan, profile, calls, self._damage)
        self._watchdog = watchdog = EmulatedWatchdog(
            profile.watchdog, plan.wording, world.store, world.index, device, calls
        )
        self._enqueuer = Enqueuer(profile, plan.wording, connector, watchdog, calls.ring, device)
        if self._is_eager:
            connector.communicator(world)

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
            self._connector.split(self._groups[_dist.group.WORLD], self._groups.get(made))
        return made

    def build(self, helper: Original, arguments: Arguments) -> tuple[Any, str, float]:
        if self._is_side_group:
            return self._stock.build(helper, arguments)
        timeout = arguments["timeout"]
        checked = is_checked()
        with _variable(_LAZY_GLOO, "0" if checked else "1"):
            result = helper(**{**arguments, "timeout": timeout if checked else NEVER})
        if isinstance(result[0], _dist.ProcessGroup):
            name = arguments["group_name"]
            members = list(arguments["global_ranks_in_group"] or range(arguments["group_size"]))
            description = "" if self._groups else "(default_pg)"
            prefix = self._plan.wording.text(
                "prefix",
                rank=arguments["group_rank"],
                pg=name,
                pg_id=len(self._groups),
                description=description,
                spaced_description=f" {description}".rstrip(),
            )
            store = _dist.PrefixStore("cuda/", _dist.PrefixStore(f"{name}/", arguments["store"]))
            self._groups[result[0]] = EmulatedGroup(members, arguments["group_rank"], store, prefix)
        return result, "nccl-emulated", timeout.total_seconds()

    def dispatch(self, call: OperatorCall) -> Any:
        group = self._groups.get(call.process_group)
        if group is None or (call.name == "monitored_barrier" and self._asked_for_gloo):
            return self._stock.dispatch(call)
        if call.name == "monitored_barrier":
            raise ValueError("monitored_barrier is only implemented for GLOO backend.")
        if call.name == "recv" and call.peer == NO_PEER:
            raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
        assert self._enqueuer is not None
        if call.name in ("send", "recv"):
            work = self._enqueuer.transfer(
                group, call, is_batched=self._is_batching, is_eager=self._is_eager
            )
        else:
            work = self._enqueuer.collective(group, call)
        return self._handles.hand_out(work)

    def wait(self, wait: Original, work: Any, timeout: timedelta | None) -> Any:
        if (ours := self._handles.find(work)) is None:
            return self._stock.wait(wait, work, timeout)
        self._handles.wait(ours, timeout, self._profile.watchdog)
        return True

    def set_timeout(self, process_group: Any, timeout: timedelta) -> None:
        if process_group not in self._groups:
            self._stock.set_timeout(process_group, timeout)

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
            self._watchdog = self._enqueuer = None
            self._handles.let_go()

    def is_idle(self) -> bool:
        # Copied, since this is asked on another thread than the one that changes them.
        communicators = [
            c for group in list(self._groups.values()) for c in [*group.communicators.values()]
        ]
        if self._connector.is_blocked and not any(each.bootstrap.is_idle for each in communicators):
            return False
        return self._watchdog is None or self._watchdog.is_idle()

    def close(self) -> None:
        self._await_watchdog([])
        if self._watchdog:
            self._watchdog.pending.clear()
        self.destroy(None)

    def _for_gloo(self, arguments: Arguments) -> Arguments:
        timeout = arguments.get("timeout") or timedelta(seconds=self._profile.default_timeout_s)
        kept = {
            name: value
            for name, value in arguments.items()
            if name not in ("device_id", "pg_options")
        }
        return {**kept, "backend": "gloo", "timeout": timeout}

    def _await_watchdog(self, communicators: list[EmulatedCommunicator]) -> None:
        """Destroy waits for queued work, and for a watchdog that is about to end the process."""
        watchdog = self._watchdog
        with self._calls.park():
            while watchdog and (
                watchdog.is_busy
                or any(work.communicator in communicators for work in list(watchdog.pending))
            ):
                time.sleep(0.01)

    def _batch(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._is_batching = True
        self._handles.make_room(len(args[0]) if args else 0)
        try:
            return original(*args, **kwargs)
        finally:
            self._is_batching = False


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name)
        os.environ.update({} if before is None else {name: before})
