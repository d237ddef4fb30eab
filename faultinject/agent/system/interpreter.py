"""Does what `python ARGUMENTS` would, in a fork of an interpreter that is already running."""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import io
import os
import runpy
import sys
import tempfile
import types
from collections.abc import Callable


def program_of(arguments: list[str]) -> Callable[[], object]:
    """Sets this process up as a fresh one would be, and returns what runs its main module."""
    sys.orig_argv = [sys.executable, *arguments]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    namespace = vars(main)
    namespace["__builtins__"] = builtins
    tempfile.tempdir = None
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(threads):
        sys.modules["torch"].set_num_threads(int(threads))
    first, *rest = arguments
    if first == "-m":
        _begin(os.getcwd(), [first, *rest[1:]])
        return functools.partial(vars(runpy)["_run_module_as_main"], rest[0])
    source: str | bytes
    if first == "-c":
        _begin("", [first, *rest[1:]])
        path, source = "<string>", rest[0]
    else:
        _begin(os.path.dirname(os.path.realpath(first)), arguments)
        path = namespace["__file__"] = os.path.join(os.getcwd(), first)
        with open(path, "rb") as file:
            source = file.read()
    return functools.partial(exec, compile(source, path, "exec", dont_inherit=True), namespace)


def flush_files() -> None:
    """An interpreter that ends closes the files which its program left open. A fork just exits."""
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                each.flush()


def _begin(folder: str, argv: list[str]) -> None:
    sys.argv[:] = argv
    # The first entry leads to the agent's `sitecustomize`, which takes itself off the path.
    _, *given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:] = dict.fromkeys([folder, *map(os.path.abspath, given), *sys.path])
