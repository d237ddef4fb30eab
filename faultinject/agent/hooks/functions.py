"""Triggers in the user's own code: a named function, and the optimizer's step."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import traceback
from types import FrameType
from typing import Any

from ...protocol.plan import Plan
from ..rank import Rank
from ..system.patching import after_import

_SCRIPT_NAMES = ("__main__", "__mp_main__")


def targets(plan: Plan) -> set[str]:
    """The `module:function` triggers of the plan."""
    named = {strike.at for strike in plan.strikes if strike.at and ":" in strike.at}
    return set() if plan.scripted else named


def install(plan: Plan) -> None:
    for target in targets(plan):
        after_import(target.partition(":")[0], functools.partial(_on_import, target))
    if targets(plan) and sys.gettrace() is None:
        sys.settrace(_ScriptTracer(targets(plan)).on_call)
    if any(strike.optimizer_step is not None for strike in plan.strikes):
        after_import("torch.optim.optimizer", _count_steps)


def intercept(target: str, namespace: dict[str, Any]) -> bool:
    """Replaces the target in its module's namespace. False if it is not defined there yet."""
    first, *rest = target.partition(":")[2].split(".")
    if not rest:
        if not callable(namespace.get(first)):
            return False
        namespace[first] = _intercepted(target, namespace[first])
        return True
    try:
        owner = functools.reduce(getattr, rest[:-1], namespace[first])
        found = inspect.getattr_static(owner, rest[-1])
    except (KeyError, AttributeError):
        return False
    if isinstance(found, staticmethod | classmethod):
        setattr(owner, rest[-1], type(found)(_intercepted(target, found.__func__)))
    elif callable(found):
        wrapper = _intercepted(target, found)
        # A class hands its instance only to what has `__get__`, and the wrapper has.
        is_unbound = inspect.isclass(owner) and not hasattr(type(found), "__get__")
        keeps_unbound = is_unbound and wrapper is not found
        setattr(owner, rest[-1], staticmethod(wrapper) if keeps_unbound else wrapper)
    else:
        return False
    return True


def intercept_in_script(plan: Plan) -> None:
    """Catches up on the running script's functions, if a debugger or coverage held the tracer."""
    namespace = vars(sys.modules["__main__"])
    for target in targets(plan):
        if _is_script(target, namespace):
            intercept(target, namespace)


def _on_import(target: str, module: Any) -> None:
    intercept(target, vars(module))


def _intercepted(target: str, function: Any) -> Any:
    if getattr(function, "_hangsim_target", None) == target:
        return function
    if inspect.isclass(function):
        constructor: Any = function
        constructor.__init__ = _intercepted(target, constructor.__init__)
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if _goes_ahead(target) else None

    async def await_(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs) if _goes_ahead(target) else None

    wrapper: Any = await_ if inspect.iscoroutinefunction(function) else call
    functools.update_wrapper(wrapper, function)
    # A decorator may have made it an object with methods, such as `cache_clear`.
    for name, _ in inspect.getmembers(type(function), inspect.isroutine):
        if not name.startswith("_"):
            setattr(wrapper, name, getattr(function, name))
    wrapper._hangsim_target = target
    return wrapper


def _goes_ahead(target: str) -> bool:
    rank = Rank.current
    if rank is None:
        return True
    if not rank.reach(target):
        return False
    rank.calls.tick(target)
    return True


def _is_script(target: str, namespace: dict[str, Any]) -> bool:
    """Whether the target's module is the one that runs, as the script, in this namespace."""
    stem = os.path.splitext(os.path.basename(namespace.get("__file__") or ""))[0]
    dotted = getattr(namespace.get("__spec__"), "name", None)
    return target.partition(":")[0] in ("__main__", stem, dotted)


class _ScriptTracer:
    """Watches the script's top level until it has defined the targets.

    No import hook sees the script, and its functions may be called on the line after their `def`.
    """

    def __init__(self, wanted: set[str]) -> None:
        self._wanted = wanted

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_name != "<module>":
            return None
        namespace = frame.f_globals
        if namespace.get("__name__") not in _SCRIPT_NAMES or "__file__" not in namespace:
            return None
        self._wanted = {target for target in self._wanted if _is_script(target, namespace)}
        return self._on_line(frame, event, argument)

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._wanted = {each for each in self._wanted if not intercept(each, frame.f_globals)}
        if self._wanted:
            return self._on_line
        sys.settrace(None)
        return None


def _count_steps(module: Any) -> None:
    def after_step(*_: Any) -> None:
        # A subclass that calls super().step(), or an optimizer that holds another, is one step.
        stepping = sys._getframe(1)
        frames = traceback.walk_stack(stepping)
        is_outermost = sum(frame.f_code is stepping.f_code for frame, _ in frames) == 1
        if is_outermost and Rank.current is not None:
            Rank.current.calls.tick("optimizer_step")
            Rank.current.schedule.count_optimizer_step()

    module.register_optimizer_step_post_hook(after_step)
