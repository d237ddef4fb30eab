"""The emulated backend: takes over a job's groups, whether it asked for gloo or for NCCL."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ...protocol.plan import Plan
from ...protocol.profile import BackendProfile, backend_key, backend_name, brought_up_to_date
from ...protocol.record import NO_PEER, JournalWriter
from ..backend import Arguments, CollectiveBackend, OperatorCall
from ..effects import EFFECTS
from ..system import clock
from ..system.patching import Original, wrap
from ..tracking.calls import CallTracker
from ..tracking.damage import Damage, DeviceState
from .communicator import NEVER, EmulatedCommunicator
from .connector import Connector
from .enqueuer import Enqueuer
from .gpuside import GpuSide
from .group import EmulatedGroup, is_checked
from .handles import WorkHandles
from .monitor import EmulatedMonitor
from .watchdog import EmulatedWatchdog
from .work import EmulatedWork

_LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"
ONLY_GLOO = ("gloo", "cpu:gloo")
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
        self._gpus = GpuSide()
        # Each init makes these three anew, since NCCL's variables may have changed.
        self._connector = Connector(plan, plan.profile, calls, damage)
        self._watchdog: EmulatedWatchdog | None = None
        self._enqueuer: Enqueuer | None = None
        #: One for each init. The exit of the process waits for them all.
        self._monitors: list[EmulatedMonitor] = []
        #: Of the default group, and of the one that is being made. That is None if it stays gloo.
        self._inherited = plan.profile.backends["nccl"]
        self._being_made: BackendProfile | None = None
        self._is_eager = self._is_batching = False
        wrap(_dist.Work, "is_completed", self._handles.is_completed)
        if hasattr(_dist.ProcessGroup, "abort"):
            wrap(_dist.ProcessGroup, "abort", self._abort)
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
        self._is_eager = arguments.get("device_id") is not None
        self._inherited = self._backend_for(backend_name(arguments.get("backend")), self._is_eager)
        self._make(init_process_group, arguments, self._inherited)
        world = self._groups[_dist.group.WORLD]
        is_restarted = not (self._monitors or plan.claim("emulated", str(world.index)))
        self._connector = connector = Connector(
            plan, profile, calls, self._damage, is_restarted=is_restarted
        )
        is_cut = any(EFFECTS[each.kind].private_network == "needs" for each in plan.strikes)
        monitor = EmulatedMonitor(
            profile.watchdog,
            plan.wording,
            world,
            device,
            calls,
            self._gpus,
            has_network_fault=is_cut,
        )
        self._monitors.append(monitor)
        self._watchdog = watchdog = EmulatedWatchdog(
            profile.watchdog, plan.wording, monitor, world.index, device, self._gpus, self._journal
        )
        self._enqueuer = Enqueuer(
            profile, plan.wording, connector, watchdog, calls, device, self._gpus
        )
        if self._is_eager:
            connector.communicator(world)

    def new_group(self, new_group: Original, arguments: Arguments) -> Any:
        name = backend_name(asked) if (asked := arguments.get("backend")) else None
        if name in ONLY_GLOO:
            if not (self._plan.scripted or self._plan.fake_gpus):
                self._journal.note("A group that new_group was asked to make on gloo stayed gloo.")
            return new_group(**arguments)
        backend = self._inherited if name is None else self._backend_for(name, self._is_eager)
        made = self._make(new_group, arguments, backend)
        if self._is_eager and not arguments.get("use_local_synchronization"):
            self._connector.split(self._groups[_dist.group.WORLD], self._groups.get(made))
        return made

    def default_timeout(self, backend: Any) -> timedelta:
        name = backend_name(backend) if backend else None
        if name in ONLY_GLOO:
            return self._stock.default_timeout(backend)
        profile = self._inherited if name is None else self._backend_for(name, self._is_eager)
        return timedelta(seconds=profile.default_timeout_s)

    def build(self, helper: Original, arguments: Arguments) -> tuple[Any, str, float]:
        if (backend := self._being_made) is None:
            return self._stock.build(helper, arguments)
        if rejected := self._profile.rejected_variable:
            raise self._plan.wording.exception("invalid_variable", name=rejected)
        timeout = arguments["timeout"]
        uses_gloo = is_checked() or backend.gloo_beside_nccl
        with _variable(_LAZY_GLOO, "0" if uses_gloo else "1"):
            result = helper(**{**arguments, "timeout": timeout if uses_gloo else NEVER})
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
            self._groups[result[0]] = EmulatedGroup(
                len(self._groups), members, arguments["group_rank"], store, prefix, backend
            )
        return result, "nccl-emulated", timeout.total_seconds()

    def dispatch(self, call: OperatorCall) -> Any:
        group = self._groups.get(call.process_group)
        if group is None or (call.name == "barrier" and group.backend.barrier_on_gloo):
            return self._stock.dispatch(call)
        if call.name == "monitored_barrier" and group.backend.has_monitored_barrier:
            return self._stock.dispatch(call)
        if call.name == "monitored_barrier":
            raise ValueError("monitored_barrier is only implemented for GLOO backend.")
        if call.name == "recv" and call.peer == NO_PEER:
            raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
        return self._enqueue(call)

    def wait(self, wait: Original, work: Any, timeout: timedelta | None) -> Any:
        if (ours := self._handles.find(work)) is None:
            return self._stock.wait(wait, work, timeout)
        self._handles.poll(ours, timeout, self._profile.watchdog)
        with self._calls.park():
            ours.future.wait()
        return True

    def set_timeout(self, process_group: Any, timeout: timedelta) -> None:
        group = self._groups.get(process_group)
        if group is None or group.backend.gloo_beside_nccl:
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
        if self._watchdog is None:
            return all(monitor.is_idle() for monitor in self._monitors)
        return self._watchdog.is_idle()

    def close(self) -> None:
        self._await_watchdog([])
        if self._watchdog:
            self._watchdog.pending.clear()
        # The process holds its connections for as long as a monitor holds the process.
        if self._watchdog:
            self._watchdog.stop()
        with self._calls.park():
            for monitor in self._monitors:
                monitor.join(self._plan.cap_s)
        self.destroy(None)

    def _enqueue(self, call: OperatorCall) -> Any:
        work = self._work_for(call)
        return self._handles.hand_out(work, call.outcome(work.future))

    def _work_for(self, call: OperatorCall) -> EmulatedWork:
        assert self._enqueuer is not None
        group = self._groups[call.process_group]
        if call.name not in ("send", "recv"):
            return self._enqueuer.collective(group, call)
        return self._enqueuer.transfer(
            group, call, is_batched=self._is_batching, is_eager=self._is_eager
        )

    def _backend_for(self, name: str, is_eager: bool) -> BackendProfile:
        backends = self._profile.backends
        if name == "gloo":
            # A script that falls back on gloo where it finds no GPU means NCCL.
            return dataclasses.replace(backends["nccl"], has_monitored_barrier=True)
        return backends.get(backend_key(name, is_eager=is_eager), backends["cuda:nccl"])

    def _make(self, function: Original, arguments: Arguments, backend: BackendProfile) -> Any:
        """Has torch make a gloo group, which `build` turns into an emulated one."""
        timeout = arguments.get("timeout") or timedelta(seconds=backend.default_timeout_s)
        kept = {
            name: value
            for name, value in arguments.items()
            if name not in ("device_id", "pg_options")
        }
        self._being_made = backend
        try:
            return function(**{**kept, "backend": "gloo", "timeout": timeout})
        finally:
            self._being_made = None

    def _await_watchdog(self, communicators: list[EmulatedCommunicator]) -> None:
        """Destroy waits for queued work, and for a watchdog that is about to end the process."""
        watchdog = self._watchdog
        with self._calls.park():
            while watchdog and (
                watchdog.is_busy
                or any(work.communicator in communicators for work in list(watchdog.pending))
            ):
                clock.pause(0.01)

    def _abort(self, original: Original, process_group: Any) -> None:
        group, watchdog = self._groups.get(process_group), self._watchdog
        if group is None or watchdog is None:
            original(process_group)
            return
        for communicator in list(group.communicators.values()):
            watchdog.release(communicator)
        self._after_abort(process_group, watchdog)

    def _after_abort(self, process_group: Any, watchdog: EmulatedWatchdog) -> None:
        if process_group is _dist.group.WORLD:
            self._monitors[-1].stop()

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
