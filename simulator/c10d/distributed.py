"""The functions of `torch.distributed`, as the actions that a rank goes through in each."""

from functools import cached_property
from typing import Any

from hangsim.scenarios import Scenario, Settings, Step, Timeout, walk
from hangsim.scenarios import steps as op

from ..cluster.seating import Seating
from ..processes.messages import Trouble
from ..processes.shm import SharedMemory
from ..time.arrays import Action, Ints, mask_of
from .backend import Backend
from .channel import Channel
from .gloo.backend import GlooBackend
from .gloo.debug import DebugWrapper
from .group import Group
from .keys import Key
from .nccl.backend import NcclBackend
from .nccl.monitor import Monitor
from .nccl.watchdog import Watchdog
from .store import Store
from .streams import Streams
from .waits import Waits


class Distributed:
    """`torch.distributed` in all the ranks: the store, and every group that the program makes."""

    def __init__(
        self, scenario: Scenario, settings: Settings, waits: Waits, shm: SharedMemory, store: Store
    ) -> None:
        self.backends: dict[str | None, Backend] = {}
        """By the name of their group. None is the default group."""
        self.streams = Streams(waits.ranks)
        self.store = store
        self.monitor = Monitor(settings.watchdog, waits.ranks, store, self.backends)
        self.watchdog = Watchdog(
            settings.watchdog, waits.ranks, self.streams, self.monitor, self.backends
        )
        self.uses_nccl = settings.uses_nccl
        self.initialised_at: int | None = None
        """When the last rank was through init."""
        self._scenario = scenario
        self._settings = settings
        self._waits = waits
        self._shm = shm
        self._transfers = list(op.transfers(scenario.program))
        self._keys: dict[str, Key] = {}
        self._wrappers: dict[Backend, DebugWrapper] = {}
        self._add_group(None, settings.process_group)
        for _, step in walk(scenario.program):
            if isinstance(step, op.NewGroup) and (timeout := settings.timeout_set_by(step)):
                self._add_group(step.group, timeout)

    @cached_property
    def channels(self) -> list[Channel[Any]]:
        """Ask only once the whole program is compiled."""
        return [channel for backend in self.backends.values() for channel in backend.channels]

    @property
    def groups(self) -> list[Group]:
        return [backend.group for backend in self.backends.values()]

    def actions(self, step: Step) -> list[Action]:
        if isinstance(step, op.Sync):
            return [self.streams.synchronize]
        backend = self.backends[step.group]
        world, group = self.backends[None].group, backend.group
        match step:
            case op.Init():
                if name := self._settings.rejected_variable:
                    return [*self.store.join(), self._rejection(name)]
                threads = [self.monitor.start] if self.uses_nccl else []
                return [*self.store.join(), *self._creation(backend), *threads, self._initialised]
            case op.NewGroup():
                return [world.require, *self._creation(backend)]
            case op.Destroy():
                ending = [each.destroy for each in ([group] if step.group else self.groups)]
                threads = [self.monitor.stop] if self.uses_nccl and not step.group else []
                return [group.require, *self.shutdown(), *threads, *ending]
            case op.SetTimeout() if self._settings_of(step.group).ignores_set_timeout:
                return [group.require]
            case op.SetTimeout():
                timeout = self._settings.changed_timeout(step.group, step.timeout)
                return [group.require, group.timeout_setter(timeout)]
            case op.StoreCall():
                key = self._key(step.key)
                if step.op == "store_get":
                    return [world.require, key.get]
                key.setters |= mask_of(self._scenario.ranks_of(step), self._scenario.world_size)
                return [world.require, key.set]
            case op.MonitoredBarrier():
                return [group.require, *backend.monitored_barrier(step)]
            case op.Transfer():
                return [group.require, *backend.transfer(step)]
        assert isinstance(step, op.Collective | op.Rooted)
        check = self._wrapper(backend).check(step) if self._settings.debug_detail else []
        return [group.require, *check, *backend.collective(step)]

    def shutdown(self) -> list[Action]:
        """What destroy_process_group waits for, and so does the interpreter's exit."""
        return [self.streams.synchronize, self.watchdog.join]

    def _add_group(self, name: str | None, timeout: Timeout) -> None:
        seating = Seating.of(self._scenario, name, self._transfers)
        group = Group(self._waits, self._scenario, name, seating, timeout, earlier=self.groups)
        settings, store, streams = self._settings_of(name), self.store, self.streams
        if settings.uses_nccl:
            self.backends[name] = NcclBackend(
                group, settings, store, streams, self.watchdog, self._shm
            )
        else:
            self.backends[name] = GlooBackend(group, settings, store, streams)

    def _settings_of(self, group: str | None) -> Settings:
        stack = self._scenario.stack_of(group)
        is_usual = stack is self._settings.stack
        return self._settings if is_usual else Settings(stack, self._scenario.timeouts)

    def _creation(self, backend: Backend) -> list[Action]:
        group, actions = backend.group, backend.creation()
        if self._settings.init_barrier:
            actions.append(self.store.barrier(group.local_id + 1, group.timeouts[0]))
        return [*actions, group.made]

    def _rejection(self, variable: str) -> Action:
        ranks, value = self._waits.ranks, self._settings.stack.env[variable]
        in_python = variable == "TORCH_DIST_INIT_BARRIER"
        name = "not_an_int" if in_python else "invalid_variable"
        error = Trouble(
            "setup_error", ranks.journal.message(name, name=variable, value=value), own=True
        )
        return lambda cohort: ranks.throw(cohort, error)

    def _key(self, name: str) -> Key:
        if name not in self._keys:
            self._keys[name] = Key(self.store, name)
        return self._keys[name]

    def _wrapper(self, backend: Backend) -> DebugWrapper:
        if backend not in self._wrappers:
            group = backend.group
            self._wrappers[backend] = backend.open(DebugWrapper(group, group.members, self.streams))
        return self._wrappers[backend]

    def _initialised(self, ranks: Ints) -> Ints:
        if self.backends[None].group.usable.all():
            self.initialised_at = self._waits.ranks.clock.now
        return ranks
