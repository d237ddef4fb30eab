"""Where keepers come from: a fresh interpreter each, or a fork of one that has torch loaded."""

import gc
import importlib
import os
import signal
import socket
import sys
import traceback
import weakref

from ..agent import boot
from .loop import keep
from .sweep import forget_openmp


def main(fd: str, *preload: str) -> None:
    """With no modules to load, be the keeper. Otherwise fork one for each socket that arrives."""
    channel = socket.socket(fileno=int(fd))
    if not preload:
        keep(channel)
        return
    channel.set_inheritable(False)
    boot.install()
    try:
        for module in (*preload, f"{boot.__package__}.player"):
            importlib.import_module(module)
    except BaseException as error:
        reason = "".join(traceback.format_exception_only(error)).strip()
        channel.sendall(f"{module}\n{reason}".encode(errors="replace"))
        return
    importlib.import_module(f"{boot.__package__}.hooks.collectives").install()
    # Taking torch's operators apart at exit would be a third of what a small job costs.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    # Keeps the collector from touching, and so copying, every page in every fork.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    channel.sendall(b"\0")
    while fds := socket.recv_fds(channel, 1, 1)[1]:
        if os.fork() == 0:
            channel.close()
            _become_keeper(socket.socket(fileno=fds[0]))
        os.close(fds[0])
    forget_openmp({os.getpid()})
    os._exit(0)


def _become_keeper(control: socket.socket) -> None:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        keep(control)
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(0)
