"""Follows the life of process groups: init, new_group, a change of timeout, and destroy."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

from ...protocol.profile import backend_name
from ...protocol.record import group_name
from ..backend import Arguments, CollectiveBackend
from ..rank import Rank
from ..system import resolver
from ..system.patching import Original, wrap
from ..tracking.groups import TrackedGroup
from . import functions

#: Set in a rank that has a default group. Whatever it starts inherits it, and is left alone.
INSIDE_VARIABLE = "HANGSIM_INSIDE_RANK"

_LONGEST_START_SKEW_S = 120
_SETTINGS = ("NCCL_", "TORCH_NCCL_", "TORCH_DIS", "TORCHELASTIC_", "LOCAL_WORLD_SIZE")


class GroupHooks:
    """Wraps the functions of `distributed_c10d` that make, change and destroy groups."""

    def __init__(self, enlist: Callable[[int, int], Rank | None]) -> None:
        self._enlist = enlist
        #: Counts the calls of init, since names start again from "0" after a destroy.
        self._generation = 0
        self._meetings: dict[str, TrackedGroup] = {}
        self._needs_no_names = False

    def install(self, c10d: Any) -> None:
        self._c10d = c10d
        wrap(c10d, "init_process_group", self._init)
        for name, hook in (
            ("new_group", self._new_group),
            ("_new_process_group_helper", self._build),
            (timeout_setter(c10d), self._set_timeout),
            ("destroy_process_group", self._destroy),
        ):
            wrap(c10d, name, _in_a_rank(hook))
        if hasattr(c10d, "_abort_process_group"):
            wrap(c10d, "_abort_process_group", _in_a_rank(self._abort))
        if hasattr(c10d.ProcessGroup, "set_timeout"):
            wrap(c10d.ProcessGroup, "set_timeout", self._set_own_timeout)

    def forget(self) -> None:
        self._generation = 0
        self._meetings = {}

    def _init(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        arguments = _bind(original, args, kwargs)
        rank = self._enlist(*_identity(arguments))
        if rank is None or self._c10d.is_initialized():
            return original(*args, **kwargs)
        self._prepare(rank, arguments)
        if not (rank.reach("rendezvous") and rank.reach("init")):
            return None
        self._generation += 1
        self._needs_no_names = resolver.needs_no_names(arguments)
        try:
            with self._meeting(rank, "init", list(range(rank.identity.world_size))):
                rank.backend.init(original, arguments)
            rank.identify(self._c10d.get_rank(), self._c10d.get_world_size())
        finally:
            rank.identity.first_world_size = max(
                rank.identity.first_world_size, rank.identity.world_size
            )
        store = self._c10d._get_default_store()
        rank.groups.store_port = getattr(
            getattr(store, "_underlying_non_prefix_store", 0), "port", None
        )
        if rank.plan.cap_s:
            self._cap_default_group(rank)
        else:
            rank.timeouts.note("store", store.timeout)
        return None

    def _prepare(self, rank: Rank, arguments: Arguments) -> None:
        from . import collectives  # It imports torch, which only now is sure to be there.

        collectives.install()
        os.environ[INSIDE_VARIABLE] = "1"
        variables = {name: each for name, each in os.environ.items() if name.startswith(_SETTINGS)}
        torch = sys.modules["torch"].__version__
        rank.journal.write(
            "init",
            torch=torch,
            backend=backend_name(arguments.get("backend")),
            is_eager=arguments.get("device_id") is not None,
            variables=variables,
        )
        if rank.plan.backend == "nccl-emulated" and not self._generation:
            rank.backend = _emulation(rank.plan.fake_gpus)(
                rank.backend, rank.plan, rank.journal, rank.calls, rank.damage, rank.device
            )
        if not rank.plan.scripted:
            rank.plan.claim("arrived", str(rank.identity.attempt), str(rank.identity.number))
            functions.catch_up(rank.plan)
            rank.schedule.start(rank.plan.clock_origin())

    def _cap_default_group(self, rank: Rank) -> None:
        world = self._c10d.GroupMember.WORLD
        if "nccl" in rank.groups[world].backend:
            # NCCL's init waits for nobody, so a peer's slow imports would count against the cap.
            arrived = rank.plan.path("arrived", str(rank.identity.attempt), "any").parent
            expected = int(os.environ.get("LOCAL_WORLD_SIZE", rank.identity.world_size))
            patience = time.monotonic() + _LONGEST_START_SKEW_S
            while len(os.listdir(arrived)) < expected and time.monotonic() < patience:
                time.sleep(0.01)
        store = self._c10d._get_default_store()
        store.set_timeout(rank.timeouts.capped("store", store.timeout))
        self._change_timeout(rank, world, rank.groups[world].timeout_s)

    def _new_group(self, rank: Rank, original: Original, arguments: Arguments) -> Any:
        asked = arguments.get("ranks")
        members = sorted(map(int, range(rank.identity.world_size) if asked is None else asked))
        if not rank.reach("new_group", members):
            return None
        if rank.plan.cap_s:
            timeout = arguments.get("timeout") or rank.backend.default_timeout(
                arguments.get("backend")
            )
            arguments["timeout"] = rank.timeouts.capped(group_name(members), timeout)
        with self._meeting(rank, "new_group", members):
            return rank.backend.new_group(original, arguments)

    def _build(self, rank: Rank, original: Original, arguments: Arguments) -> Any:
        if rank.plan.cap_s and not arguments["global_ranks_in_group"]:
            self._cap_at_birth(rank, arguments)
        result, backend, timeout_s = rank.backend.build(original, arguments)
        if isinstance(result[0], self._c10d.ProcessGroup):
            members = list(arguments["global_ranks_in_group"] or range(arguments["group_size"]))
            key = f"{self._generation} {arguments['group_name']}"
            rank.groups[result[0]] = group = rank.groups.introduce(
                key, [int(member) for member in members], backend=backend, timeout_s=timeout_s
            )
            rank.timeouts.note(group.name, timedelta(seconds=timeout_s))
        return result

    def _cap_at_birth(self, rank: Rank, arguments: Arguments) -> None:
        """In older releases a gloo group keeps the timeout that it was built with."""
        is_old = sys.modules["torch"].__version__ < (2, 13)
        is_default = not self._c10d.is_initialized() and rank.plan.backend != "nccl-emulated"
        if is_old and is_default and str(arguments["backend"]) == "gloo":
            # Start-up is still spared: the ranks meet first, under the store's own timeout.
            stem = f"hangsim/{rank.identity.attempt}/{self._generation}"
            arguments["store"].set(f"{stem}/{arguments['group_rank']}", "")
            arguments["store"].wait([f"{stem}/{each}" for each in range(arguments["group_size"])])
            arguments["timeout"] = rank.timeouts.capped("process_group", arguments["timeout"])

    def _set_timeout(self, rank: Rank, original: Original, arguments: Arguments) -> Any:
        process_group = arguments.get("group") or self._c10d.GroupMember.WORLD
        if process_group not in rank.groups:
            return original(**arguments)
        if rank.reach("set_timeout", rank.groups[process_group].members):
            self._change_timeout(rank, process_group, arguments["timeout"].total_seconds())
        return None

    def _set_own_timeout(self, original: Original, group: Any, timeout: Any) -> Any:
        """The group's method, which a script can call past the module's function."""
        rank = Rank.current
        if rank is None or group not in rank.groups or not isinstance(timeout, timedelta):
            return original(group, timeout)
        return self._set_timeout(rank, original, {"group": group, "timeout": timeout})

    def _change_timeout(self, rank: Rank, process_group: Any, timeout_s: float) -> None:
        group = rank.groups[process_group]
        timeout = rank.timeouts.capped(group.name, timedelta(seconds=timeout_s))
        group.timeout_s = timeout.total_seconds()
        rank.backend.set_timeout(process_group, timeout)
        rank.journal.write("timeout", group=group.number, timeout_s=group.timeout_s)

    def _destroy(self, rank: Rank, original: Original, arguments: Arguments) -> Any:
        # In a `finally`, this closes the connections before the cause is ever printed.
        if isinstance(sys.exc_info()[1], Exception):
            rank.journal.write("unwinding")
        process_group = arguments.get("group")
        if process_group is self._c10d.GroupMember.WORLD:
            process_group = None
        group = rank.groups.get(process_group)
        if not rank.reach(
            "destroy", group.members if group else list(range(rank.identity.world_size))
        ):
            return None
        with rank.calls.span("destroy" if process_group is None else "destroy_group"):
            rank.backend.destroy(process_group)
            _let_go(rank, process_group)
            return original(**arguments)

    def _abort(self, rank: Rank, original: Original, arguments: Arguments) -> None:
        process_group = arguments.get("group")
        is_world = process_group is self._c10d.GroupMember.WORLD
        original(**arguments)
        _let_go(rank, None if is_world else process_group)

    @contextlib.contextmanager
    def _meeting(self, rank: Rank, op: str, members: list[int]) -> Iterator[None]:
        """Records a set-up call as a collective of those who must take part."""
        key = f"{op} {members}"
        if key not in self._meetings:
            self._meetings[key] = rank.groups.introduce(key, members)
        names = resolver.without_dns() if self._needs_no_names else contextlib.nullcontext()
        with rank.calls.span(op, group=self._meetings[key]), rank.calls.unrecorded(), names:
            yield


def _let_go(rank: Rank, process_group: Any) -> None:
    """gloo closes a group's connections only when the last reference to it goes. None is all."""
    rank.calls.sweep()
    if process_group is None:
        rank.groups.clear()
        os.environ.pop(INSIDE_VARIABLE, None)
    rank.groups.pop(process_group, None)


def _emulation(fake_gpus: int) -> Callable[..., CollectiveBackend]:
    if fake_gpus:
        from ..nccl.fakegpus.backend import NcclOnFakeGpus

        return NcclOnFakeGpus
    from ..nccl.backend import EmulatedNccl

    return EmulatedNccl


def timeout_setter(c10d: Any) -> str:
    """The name of the function that changes a timeout. A deprecated one calls the public one."""
    return "set_timeout" if hasattr(c10d, "set_timeout") else "_set_pg_timeout"


def _in_a_rank(hook: Callable[[Rank, Original, Arguments], Any]) -> Callable[..., Any]:
    def around(original: Original, *args: Any, **kwargs: Any) -> Any:
        if Rank.current is None:
            return original(*args, **kwargs)
        return hook(Rank.current, original, _bind(original, args, kwargs))

    return around


def _bind(function: Original, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    return dict(inspect.signature(function).bind(*args, **kwargs).arguments)


def _identity(arguments: Arguments) -> tuple[int, int]:
    """The rank and the world size, from wherever init will take them."""
    query = dict(parse_qsl(urlparse(arguments.get("init_method") or "").query))

    def find(name: str, default: int) -> int:
        for value in (arguments.get(name), query.get(name), os.environ.get(name.upper())):
            if str(value).isdecimal():
                return int(str(value))
        return default

    return find("rank", 0), find("world_size", 1)
