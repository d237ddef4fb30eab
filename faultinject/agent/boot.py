"""Sets the agent's hooks in a process, and decides whether the process is a rank.

The hooks do nothing until there is a `Rank.current`, or a `Worker.current`, so launchers are
left alone.
"""

from __future__ import annotations

import functools
import os
import sys
from types import TracebackType
from typing import Any

from ..protocol.plan import PLAN_VARIABLE, Plan
from .hooks import batches, checkpoints, files, functions, optimizers, pollers, stores, surveying
from .hooks.children import Witness
from .hooks.groups import INSIDE_VARIABLE, GroupHooks
from .rank import Rank
from .system import clock, gil, loopback, shm
from .system.patching import Original, after_import, wrap
from .worker import Worker

#: The launcher's variables as the last process to become a rank found them. A DataLoader worker
#: inherits RANK too, but then they are unchanged.
_CLAIM_VARIABLE = "HANGSIM_CLAIM"
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT")

_witness = Witness()


@functools.cache
def install() -> None:
    """The hooks that do not depend on the plan. They must be in before torch is imported."""
    _witness.install()
    groups = GroupHooks(enlist)
    after_import("torch.distributed.distributed_c10d", groups.install)
    after_import("torch.distributed.distributed_c10d", stores.follow_calls)
    after_import("torch.distributed.rendezvous", stores.steer_connection)
    after_import("torch.utils.data.dataloader", batches.follow_orders)
    after_import("torch.utils.data._utils.fetch", batches.follow_fetches)
    after_import("torch.optim.optimizer", optimizers.follow_steps)
    checkpoints.install()
    after_import("torch.multiprocessing.spawn", lambda spawn: wrap(spawn, "_wrap", _spawned))
    after_import(
        "multiprocessing.process", lambda it: wrap(it.BaseProcess, "_bootstrap", _bootstrap)
    )
    wrap(os, "_exit", _exit)
    os.register_at_fork(after_in_child=groups.forget)
    os.register_at_fork(after_in_child=lambda: setattr(Rank, "current", None))


def start() -> None:
    if PLAN_VARIABLE not in os.environ:
        return
    clock.join()
    install()
    _witness.plan = plan = Plan.load(os.environ[PLAN_VARIABLE])
    functions.install(plan)
    files.install(plan)
    surveying.install(plan)
    if plan.clock:
        pollers.install()
    if plan.backend == "nccl-emulated" and any(each.kind == "hold_gil" for each in plan.strikes):
        gil.follow_threads()
    if plan.fake_gpus:
        after_import("torch", lambda _: _fake_gpus(plan))
    if plan.stores_on_loopback:
        after_import("torch.distributed", loopback.confine_stores)
    if plan.limits_shm and not plan.private_shm:
        after_import("torch", functools.partial(shm.guard, plan))
    rank, _, world_size, _ = found = [os.environ.get(name, "") for name in _LAUNCHER_VARIABLES]
    is_new = os.environ.get(_CLAIM_VARIABLE) != str(found)
    if is_new and rank.isdecimal() and world_size.isdecimal():
        os.environ[_CLAIM_VARIABLE] = str(found)
        enlist(int(rank), int(world_size))
        _share_gpus(plan)


def enlist(number: int, world_size: int) -> Rank | None:
    """Makes this process a rank, unless a rank started it."""
    if Rank.current is not None:
        Rank.current.identify(number, world_size)
    elif _witness.plan is not None and INSIDE_VARIABLE not in os.environ:
        Rank(_witness.plan, number, world_size)
        wrap(sys, "excepthook", _uncaught)
    return Rank.current


def _fake_gpus(plan: Plan) -> None:
    from .cuda import installation  # It imports torch, which only now is sure to be there.

    installation.install(plan, _note)


def _note(text: str) -> None:
    if Rank.current is not None:
        Rank.current.journal.note(text)


def _share_gpus(plan: Plan) -> None:
    """Scripts take LOCAL_RANK for their GPU's number, so it must name one that exists."""
    if plan.backend == "nccl" and plan.gpus and os.environ.get("LOCAL_RANK", "").isdecimal():
        os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % plan.gpus)
        found = [os.environ.get(name, "") for name in _LAUNCHER_VARIABLES]
        os.environ[_CLAIM_VARIABLE] = str(found)


def _uncaught(
    hook: Original, kind: type, error: BaseException, traceback: TracebackType | None
) -> None:
    _report_fatal(error)
    hook(kind, error, traceback)


def _spawned(original: Original, function: Any, index: int, *args: Any) -> None:
    """`mp.spawn` sets no RANK, and hands a rank's exception to the parent unprinted."""
    enlist(index, 1)
    original(functools.partial(_reporting, function), index, *args)


def _bootstrap(original: Original, process: Any, *args: Any, **kwargs: Any) -> Any:
    """multiprocessing prints a child's exception itself, past `sys.excepthook`."""
    wrap(process, "run", _reporting)
    with Worker.life(_witness.plan):
        return original(process, *args, **kwargs)


def _reporting(main: Original, *args: Any) -> None:
    try:
        main(*args)
    except Exception as error:
        _report_fatal(error)
        raise


def _report_fatal(error: BaseException) -> None:
    if Rank.current is not None:
        Rank.current.calls.sweep(thorough=True)
        Rank.current.errors.report(error, fatal=True)


def _exit(original: Original, *args: Any, **kwargs: Any) -> None:
    if Rank.current is not None:
        Rank.current.calls.sweep()
    original(*args, **kwargs)
