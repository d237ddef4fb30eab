"""For `explore`: each time that a rank comes to a trigger, and the lines that led there."""

from __future__ import annotations

import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from ...protocol.record import JournalWriter
from . import frames

_INSTALLED = ("/site-packages/", "/dist-packages/")


class Survey:
    """A process's map of the places where a fault could strike, in a file named by its pid."""

    def __init__(self) -> None:
        #: None unless the job is surveyed.
        self.folder: str | None = None
        #: The modules that were asked for since the last visit.
        self.imports: list[str] = []
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._journal: JournalWriter | None = None
        self._stacks: dict[tuple[tuple[int, int], ...], int] = {}
        #: Code is told apart by its id, so none may be freed.
        self._trails: list[frames.Trail] = []
        self._read: set[str] = set()
        self._handler: object = None
        self._lock = threading.RLock()

    def visit(self, at: str) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self.write("visit", at=at, stack=self._stack(), on_main_thread=is_main)
        if at == "init":
            self.write("port", port=os.environ.get("MASTER_PORT"))
        self._note_modules()
        self._note_handler()

    def read(self, path: str) -> None:
        if path not in self._read and os.path.isfile(path):
            self._read.add(path)
            self.write("read", path=path, stack=self._stack())

    def write(self, event: str, **fields: Any) -> None:
        with self._lock:
            if self._journal is None:
                self._journal = JournalWriter(Path(f"{self.folder}/{os.getpid()}.jsonl"))
        self._journal.write(event, **fields)

    def _stack(self) -> int:
        trail = frames.trail(sys._getframe())
        key = tuple((id(code), offset) for code, offset in trail)
        with self._lock:
            if key not in self._stacks:
                self._trails.append(trail)
                self._stacks[key] = number = len(self._trails)
                self.write("stack", number=number, stack=frames.describe(trail))
            return self._stacks[key]

    def _note_modules(self) -> None:
        names, self.imports = self.imports, []
        if found := list(filter(_is_installed, names)):
            self.write("modules", names=found)

    def _note_handler(self) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        if handler is self._handler:
            return
        self._handler = handler
        function = getattr(handler, "func", handler)  # A partial's.
        if callable(function) and not hasattr(function, "__code__"):
            function = type(function).__call__
        if code := getattr(function, "__code__", None):
            package = function.__module__ if _is_installed(function.__module__) else ""
            frame = (code.co_filename, code.co_firstlineno, code.co_name)
            self.write("handler", frame=frame, package=package.partition(".")[0])


def _is_installed(name: str) -> bool:
    """A module of the job's own may do anything as it is imported, so it is never preloaded."""
    main = getattr(sys.modules["__main__"].__spec__, "name", "").partition(".")[0]
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or spec.name != name or name.partition(".")[0] in (main, "_hangsim", "hangsim"):
        return False
    return any(each in (spec.origin or "") for each in _INSTALLED)


survey = Survey()
