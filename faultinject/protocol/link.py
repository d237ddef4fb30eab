"""How a rank talks to the keeper: one JSON line each way, over a Unix socket."""

from __future__ import annotations

import ctypes
import faulthandler
import json
import os
import signal
import socket
from collections.abc import Sequence
from typing import Any, TextIO

#: What the keeper can ask on a rank's lifeline: where its main thread is, and where all are.
MAIN_STACK, ALL_THREADS = b"?", b"*"


def force_stack(pid: int) -> None:
    """Makes a rank write its main thread's stack, even while the GIL is held.

    The main thread must take the signal itself: another that read its frames as it ran could crash.
    Linux prefers it anyway, but not in a stopped process.
    """
    if tgkill := _tgkill():
        tgkill(pid, pid, stack_signal())
    else:
        os.kill(pid, stack_signal())


def write_forced_stacks_to(file: TextIO) -> None:
    faulthandler.register(stack_signal(), file, all_threads=not _tgkill())


def stack_signal() -> int:
    return signal.SIGRTMIN + 4


def _tgkill() -> Any:
    """glibc has it from 2.30 on."""
    return getattr(ctypes.CDLL(None), "tgkill", None)


def connect(path: str, request: dict[str, Any], fds: Sequence[int] = ()) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)
    connection.connect(path)
    socket.send_fds(connection, [json.dumps(request).encode() + b"\n"], fds)
    return connection


def ask(path: str, do: str, **fields: Any) -> dict[str, Any]:
    """Asks the keeper to do something to this process."""
    request = {"do": do, "pid": os.getpid(), **fields}
    with connect(path, request) as connection, connection.makefile() as replies:
        reply: dict[str, Any] = json.loads(replies.readline())
    return reply
