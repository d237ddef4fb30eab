"""Where keepers come from: a fresh interpreter each, or a fork of one that has torch loaded."""

import contextlib
import fcntl
import gc
import importlib
import inspect
import logging
import os
import signal
import socket
import sys
import traceback
import weakref
from collections.abc import Iterator

from ..agent import boot
from ..protocol.plan import FAKE_GPUS_VARIABLE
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
    logging.disable(logging.WARNING)  # What a library logs as it loads is no job's output.
    try:
        with _ended_with(channel):
            if count := os.environ.get(FAKE_GPUS_VARIABLE):
                module = f"{boot.__package__}.cuda.installation"
                importlib.import_module(module).prepare(int(count))
                preload += (f"{boot.__package__}.nccl.fakegpus.backend",)
            for module in (*preload, f"{boot.__package__}.player"):
                importlib.import_module(module)
    except BaseException as error:
        reason = "".join(traceback.format_exception_only(error)).strip()
        channel.sendall(f"{module}\n{reason}".encode(errors="replace"))
        return
    logging.disable(logging.NOTSET)
    importlib.import_module(f"{boot.__package__}.hooks.collectives").install()
    # Taking torch's operators apart at exit would be a third of what a small job costs.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    # torchrun asks for its own stack again and again. For a frame that has no file, as this
    # program's first has not, `inspect` would go through every module each time.
    inspect.stack()
    vars(inspect)["modulesbyfile"]["<string>"] = ""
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


@contextlib.contextmanager
def _ended_with(channel: socket.socket) -> Iterator[None]:
    """Imports take seconds. If the caller dies meanwhile, SIGIO ends this process at once."""
    flags = fcntl.fcntl(channel, fcntl.F_GETFL)
    fcntl.fcntl(channel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(channel, fcntl.F_SETFL, flags | os.O_ASYNC)
    try:
        yield
    finally:
        fcntl.fcntl(channel, fcntl.F_SETFL, flags)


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
