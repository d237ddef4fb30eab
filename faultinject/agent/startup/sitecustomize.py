"""Starts hangsim's agent in each Python process of a job, then runs the module that it shadows."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


def _execute(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [entry for entry in sys.path if entry != _HERE]
# All of `faultinject` gets a name of its own, so that the agent finds `protocol` beside it.
_execute(importlib.util.spec_from_file_location("_hangsim", os.path.join(_PACKAGE, "__init__.py")))
importlib.import_module("_hangsim.agent.boot").start()
_execute(importlib.machinery.PathFinder.find_spec("sitecustomize"))
