"""The GIL, as the threads of emulated NCCL are to find it.

They stand for C++ threads and a GPU, which run while it is held, but they are written in Python.
So under emulation it is only said to be held, and the script's own threads are stopped by a hook.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator


class _Gate:
    """Open unless a thread is within `closed`."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.is_open = threading.Event()
        self.is_open.set()

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        self.is_open.clear()
        try:
            yield
        finally:
            self.is_open.set()


_for_nccl, _for_the_script = _Gate(), _Gate()
#: Around a call that, on a GPU, blocks without giving the GIL up.
kept = _for_nccl.closed


def is_kept() -> bool:
    return not _for_nccl.is_open.is_set()


def wait() -> None:
    _for_nccl.is_open.wait()


def follow_threads() -> None:
    """Lets `held` stop the threads that start from now on."""
    threading.setprofile(_stop_while_held)


def can_stop_threads() -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and threading.getprofile() is _stop_while_held


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Within it, each other thread of the script stops at its next call or return."""
    with _for_the_script.closed(), kept():
        yield


def _stop_while_held(*_: object) -> None:
    if not _for_the_script.is_open.is_set():
        # A thread that has forked is the child's main one.
        thread = threading.current_thread()
        if thread.name.startswith("hangsim") or thread is threading.main_thread():
            sys.setprofile(None)
        else:
            _for_the_script.is_open.wait()
