"""Follows what a script does to files: `at=file` is each one that it creates, renames or removes.

Between two of those, a kill leaves a state on the disk that no other trigger can. What an import
or torch itself does to files is left out, and so is a line that is appended to a log.
"""

from __future__ import annotations

import builtins
import io
import os
import sys
import threading
from types import FrameType
from typing import Any

from ...protocol.plan import Plan
from ..rank import Rank
from ..system.patching import Original, wrap
from ..tracking.survey import survey
from . import checkpoints

#: By the name of Python's audit event: the call, and which argument is the file that it changes.
_CHANGES = {
    "open": ("open", 0),
    "os.rename": ("rename", 1),
    "os.remove": ("remove", 0),
    "os.link": ("link", 1),
    "os.symlink": ("link", 1),
}
_NO_FILES = ("/dev/null", "/dev/full", "/dev/tty", "/dev/std", "/proc/", "/sys/")
_AGENT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_STDLIB = os.path.dirname(os.__file__)

_state = threading.local()


def install(plan: Plan) -> None:
    strikes = [each for each in plan.strikes if each.at == "file"]
    if (strikes or plan.survey) and not plan.scripted:
        sys.addaudithook(_audit)
    if strikes:
        wrap(builtins, "open", _open)
        wrap(io, "open", _open)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _CHANGES or (rank := Rank.current) is None or getattr(_state, "is_busy", False):
        return
    op, at = _CHANGES[event]
    if isinstance(arguments[at], int):
        return
    path = os.path.abspath(os.fsdecode(arguments[at]))
    ours = (rank.plan.run_dir, rank.plan.survey or rank.plan.run_dir)
    if path.startswith((*_NO_FILES, *ours)) or _is_importing():
        return
    flags = arguments[2] if event == "open" else os.O_CREAT
    if event == "open" and arguments[1] is None:
        op = "create"  # By `os.open`, as for a lock. No storage fault can follow its writes.
    _state.is_busy = True
    try:
        if survey.folder and not flags & (os.O_CREAT | os.O_WRONLY):
            survey.read(path)
        elif flags & os.O_CREAT and not flags & os.O_APPEND and _is_the_scripts():
            if survey.folder:
                source = os.path.abspath(os.fsdecode(arguments[0])) if op == "rename" else None
                survey.write("file", op=op, path=path, source=source)
            _state.is_counted = True
            rank.schedule.reach("file")
            rank.calls.tick("file")
    finally:
        _state.is_busy = False


def _open(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A storage fault that has just fallen due strikes this very file."""
    _state.is_counted = False
    file = original(*args, **kwargs)
    return checkpoints.struck_file(file) if _state.is_counted else file


def _is_importing() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _is_the_scripts() -> bool:
    """Only the main thread's calls come in the same order in every run."""
    if threading.current_thread() is not threading.main_thread() or checkpoints.is_within_save():
        return False
    frame: FrameType | None = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        # tempfile tries its folder out once in a process, and a fork may have done so already.
        if frame.f_code.co_name == "_get_default_tempdir":
            return False
        is_library = path.startswith((_STDLIB, "<frozen")) and "-packages/" not in path
        if not (is_library or path.startswith(_AGENT)):
            return not str(frame.f_globals.get("__name__")).startswith("torch.")
        if frame.f_code.co_name == "main" and path.startswith(_AGENT):
            break
        frame = frame.f_back
    return False
