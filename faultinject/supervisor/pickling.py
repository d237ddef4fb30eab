"""Packs a function, closure and all, for the ranks that will call it."""

import io
import marshal
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

from hangsim.scenarios import ScenarioError


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, but code keeps the name of its file."""

    def reducer_override(self, value: Any) -> Any:
        # Some releases of cloudpickle drop the file's name, and reports name file and line.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(function: Callable[[], Any]) -> bytes:
    """Test modules travel with the function: ranks may be unable to import them, or slow to."""
    modules = [
        module
        for name, module in list(sys.modules.items())
        if _is_tests(module) or (name == function.__module__ and not _is_importable(name))
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(buffer := io.BytesIO()).dump(function)
        return buffer.getvalue()
    except Exception as error:
        raise ScenarioError(
            f"{getattr(function, '__name__', function)} cannot be sent to the ranks: {error}. "
            "Make that object inside the function."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_tests(module: object) -> bool:
    """Loaded by pytest, and not a plugin's."""
    names = vars(module) if type(module) is type(sys) else {}
    is_rewritten = "@pytest_ar" in names and sys.modules.get(names["__name__"]) is module
    is_installed = "-packages/" in names.get("__file__", "") if is_rewritten else True
    return not is_installed and not names["__name__"].startswith("hangsim.")


def _is_importable(name: str) -> bool:
    top = name.partition(".")[0]
    finders = (
        finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec")
    )
    return name == "__main__" or any(finders)
