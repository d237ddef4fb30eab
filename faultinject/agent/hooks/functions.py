"""Triggers in the user's own code: a function that a fault names."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from types import FrameType, ModuleType
from typing import Any

from ...protocol.plan import Plan
from ..rank import Rank
from ..system.patching import after_import
from ..worker import Worker
from . import tensors

_SCRIPT_NAMES = ("__main__", "__mp_main__")


def targets(plan: Plan) -> set[str]:
    """The `module:function` triggers of the plan."""
    named = {strike.at for strike in plan.strikes if strike.at and strike.names_function}
    return set() if plan.scripted else named


def install(plan: Plan) -> None:
    for target in targets(plan):
        after_import(target.partition(":")[0], functools.partial(_on_import, plan, target))
    if targets(plan) and sys.gettrace() is None:
        sys.settrace(_ScriptTracer(plan).on_call)


def intercept(plan: Plan, target: str, namespace: dict[str, Any]) -> bool:
    """Replaces the target, given its module's namespace. False if it is not defined there yet."""
    if is_found := _replace(target, namespace):
        plan.claim("targets", target, "found")
    return is_found


def catch_up(plan: Plan) -> None:
    """Looks again for what is lazily imported, or was defined while a debugger held the tracer.

    Of a target that is still missing, it writes down what there is in its place.
    """
    script = sys.modules["__main__"]
    for target in targets(plan):
        name, _, path = target.partition(":")
        module = script if _is_script(target, vars(script)) else sys.modules.get(name)
        if module is None:
            stem = os.path.splitext(os.path.basename(getattr(script, "__file__", "")))[0]
            plan.path("targets", target, "modules").write_text("\n".join([stem, *sys.modules]))
            continue
        first = path.partition(".")[0]
        with contextlib.suppress(AttributeError, ImportError):
            vars(module).setdefault(first, getattr(module, first))
        if not intercept(plan, target, vars(module)):
            plan.path("targets", target, "names").write_text("\n".join(_names_near(module, path)))


def _names_near(module: Any, path: str) -> list[str]:
    """The functions of the module, or of as much of the path as exists in it."""
    owner, prefix = module, ""
    for part in path.split(".")[:-1]:
        if not hasattr(owner, part):
            return [f"{prefix}{name}" for name in dir(owner)]
        owner, prefix = getattr(owner, part), f"{prefix}{part}."
    found = ((name, inspect.getattr_static(owner, name, None)) for name in dir(owner))
    return [prefix + name for name, it in found if callable(it) or isinstance(it, classmethod)]


def _replace(target: str, namespace: dict[str, Any]) -> bool:
    first, *rest = target.partition(":")[2].split(".")
    if not rest:
        if not callable(namespace.get(first)):
            return False
        found = namespace[first]
        namespace[first] = _intercepted(target, found)
        _rebind(found, namespace[first])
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
        _rebind(found, wrapper)
        for alias, value in list(vars(owner).items()) if inspect.isclass(owner) else ():
            if value is found and not keeps_unbound:
                setattr(owner, alias, wrapper)
    else:
        return False
    return True


def _rebind(original: Any, wrapper: Any) -> None:
    """Under each name that it has been imported by. Python's own functions are left to Python."""
    home = str(getattr(original, "__module__", None)).partition(".")[0]
    if wrapper is original or home in sys.stdlib_module_names:
        return
    for namespace in _module_namespaces():
        for name in [name for name, value in list(namespace.items()) if value is original]:
            namespace[name] = wrapper


def _module_namespaces() -> list[dict[str, Any]]:
    """Past any `__getattribute__`, by which a lazy module would load itself."""
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    return [object.__getattribute__(each, "__dict__") for each in modules]


def _on_import(plan: Plan, target: str, module: Any) -> None:
    if not intercept(plan, target, vars(module)):
        plan.claim("targets", target, "names")


def _intercepted(target: str, function: Any) -> Any:
    if target in getattr(function, "_hangsim_targets", ()):
        return function
    if inspect.isclass(function):
        constructor: Any = function
        constructor.__init__ = _intercepted(target, constructor.__init__)
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if _goes_ahead(target, args, kwargs) else None

    async def await_(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs) if _goes_ahead(target, args, kwargs) else None

    wrapper: Any = await_ if inspect.iscoroutinefunction(function) else call
    functools.update_wrapper(wrapper, function)
    # A decorator may have made it an object with methods, such as `cache_clear`.
    for name, _ in inspect.getmembers(type(function), inspect.isroutine):
        if not name.startswith("_"):
            setattr(wrapper, name, getattr(function, name))
    wrapper._hangsim_targets = (*getattr(function, "_hangsim_targets", ()), target)
    return wrapper


def _goes_ahead(target: str, *arguments: Any) -> bool:
    agent = Rank.current or Worker.current
    if agent is None:
        return True
    if not agent.reach(target):
        return False
    tensors.offer(agent.schedule, arguments, target)
    if Rank.current:
        Rank.current.calls.tick(target)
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

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._wanted = targets(plan)

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_name != "<module>":
            return None
        namespace = frame.f_globals
        if namespace.get("__name__") not in _SCRIPT_NAMES or "__file__" not in namespace:
            return None
        self._wanted = {target for target in self._wanted if _is_script(target, namespace)}
        return self._on_line(frame, event, argument)

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._wanted = {
            each for each in self._wanted if not intercept(self._plan, each, frame.f_globals)
        }
        if self._wanted:
            return self._on_line
        sys.settrace(None)
        return None
