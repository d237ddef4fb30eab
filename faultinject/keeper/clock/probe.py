"""Tries what fast-forward assumes of libc and of the kernel, on a child that only waits."""

import ctypes
import os
import signal
import struct
import tempfile
import time
from pathlib import Path

from ...protocol import clock
from .deadlines import Deadlines
from .sockets import SocketTable
from .syscalls import blockage
from .threads import ProcessTree

_WAIT_S = 3600
_PATIENCE_S = 20


def obstacle() -> str | None:
    """Only for a fresh process that has the library preloaded."""
    if not hasattr(ctypes.CDLL(None), "hangsim_join"):
        return "its library cannot be loaded"
    with tempfile.TemporaryDirectory() as scratch:
        clock.create(path := Path(scratch, "clock"))
        if (child := os.fork()) == 0:
            _wait_on_a_condition(path)
            os._exit(0)
        try:
            table = SocketTable()
            table.tcp()
            table.connections_made()
            table.unix_peers()
            return _end_the_wait(child, Deadlines(clock.words_of(str(path)), f"{path}.stamp"))
        except (OSError, AttributeError) as error:
            return f"this system does not show what a process waits for ({error})"
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _wait_on_a_condition(path: Path) -> None:
    libc = ctypes.CDLL(None)
    libc.hangsim_join(os.fsencode(path))
    condition, mutex = ctypes.create_string_buffer(64), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_cond_timedwait(condition, mutex, struct.pack("qq", int(time.time()) + _WAIT_S, 0))


def _end_the_wait(child: int, deadlines: Deadlines) -> str | None:
    patience, tree = time.monotonic() + _PATIENCE_S, ProcessTree()
    failure = "this system does not show what a process waits for"
    while time.monotonic() < patience:
        tree.begin()
        thread = tree.thread(child, child)
        if thread is None:
            break
        if thread.state == b"Z":
            return None if deadlines.now() > time.monotonic_ns() + clock.SECOND else failure
        waits = deadlines.waits()
        if waits and not thread.is_running() and blockage(child, thread.syscall):
            failure = "this libc does not let a signal end a wait on a condition variable"
            deadlines.jump(max(0, waits[0].deadline - deadlines.now()), deadlines.file_time())
            deadlines.end(waits[0])
        time.sleep(0.001)
    return failure
