"""Runs a command, and each Python that it starts, as a fork of a process that has torch loaded.

A launcher cannot be forked once it runs: it has threads, sockets and state of its own. So before
it begins it leaves a spare copy of itself, and what it would have started afresh is forked from the
spare. The launcher adopts the new process, and then waits for it and signals it as it always does.
"""

import contextlib
import fcntl
import importlib
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..agent.system.patching import wrap
from . import linux

_MOST_FDS = 250
_LONGEST_REQUEST = 1 << 20
#: multiprocessing's other one-liners are helpers that import nothing heavy.
_SPAWNED = "from multiprocessing.spawn import"


@dataclass(frozen=True)
class _Birth:
    """What `subprocess` would have done between its fork and its exec."""

    arguments: list[str]
    env: dict[str, str]
    cwd: str
    #: The number that each descriptor sent along is to have.
    fds: list[int]
    new_session: bool


def python_arguments(command: Sequence[str], cwd: str) -> list[str] | None:
    """What follows `python`, if the command is a program of this very Python environment."""
    program, *rest = command
    if not _is_this_python(program):
        with contextlib.suppress(OSError), open(os.path.join(cwd, program), "rb") as file:
            first_line = re.fullmatch(rb"#!\s*(\S+)\s*", file.readline(1024))
            if first_line and _is_this_python(os.fsdecode(first_line[1])):
                return [program, *rest]
        return None
    while rest[:1] == ["-u"]:
        del rest[0]
    match rest:
        case ["-m", _, *_]:
            return rest
        case ["-c", code, *_] if code.startswith(_SPAWNED):
            return rest
        case [script, *_] if os.path.isfile(os.path.join(cwd, script)):
            return rest
    return None


def with_spare(arguments: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """Like `fork`, it returns in more than one process: here, and in each that this one starts.

    Each gets its own arguments and variables. A rank gets no spare, since it launches nothing.
    """
    while "LOCAL_RANK" not in env:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            theirs.close()
            _Spare(ours).install()
            break
        ours.close()
        birth = _serve(theirs)
        arguments, env = birth.arguments, birth.env
    return arguments, env


class _Spare:
    """A launcher's end of its spare copy. It stands in for the call that starts a process."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._owner = os.getpid()
        self._lock = threading.Lock()

    def install(self) -> None:
        native = importlib.import_module("_posixsubprocess")
        wrap(native, "fork_exec", self._fork_exec)
        vars(subprocess)["_fork_exec"] = native.fork_exec

    def _fork_exec(self, original: Callable[..., int], *args: Any) -> int:
        request = _request(*args) if os.getpid() == self._owner else None
        if request is None:
            return original(*args)
        birth, fds = request
        # The new process is orphaned at birth, and so falls to the nearest ancestor that adopts.
        with self._lock, contextlib.suppress(OSError):
            linux.adopt_orphans()
            try:
                socket.send_fds(self._channel, [pickle.dumps(birth)], fds)
                if pid := self._channel.recv(32):
                    return int(pid)
            finally:
                linux.adopt_orphans(False)
        return original(*args)


def _request(
    words: Sequence[Any],
    programs: Sequence[bytes],
    closes_fds: bool,
    kept: Sequence[int],
    cwd: Any,
    variables: Sequence[bytes] | None,
    *rest: Any,
) -> tuple[_Birth, list[int]] | None:
    """Takes the arguments of CPython's `fork_exec`. None if it has to be a real one."""
    stdin, _, _, stdout, _, stderr, _, failures, _, new_session, *others = rest
    # Another user, process group or umask, or a function to run first.
    is_plain = all(each is None or each == -1 or isinstance(each, bool) for each in others)
    folder = os.path.abspath(os.fsdecode(cwd or "."))
    found = (os.path.join(folder, os.fsdecode(each)) for each in programs)
    program = next(filter(os.path.isfile, found), None)
    if not (closes_fds and is_plain and program and os.path.isdir(folder)):
        return None
    given = [os.fsdecode(each) for each in words[1:]]
    # multiprocessing hands on this interpreter's own flags, such as -B, and a fork has those.
    flags = vars(subprocess)["_args_from_interpreter_flags"]()
    if given[: len(flags)] == flags:
        del given[: len(flags)]
    arguments = python_arguments([program, *given], folder)
    if arguments is None:
        return None
    pairs = (os.fsdecode(each).partition("=") for each in variables or ())
    env = dict(os.environ) if variables is None else {name: value for name, _, value in pairs}
    streams = enumerate((stdin, stdout, stderr))
    fds = {number: number if fd == -1 else fd for number, fd in streams}
    fds |= {fd: fd for fd in kept if fd != failures}
    return _Birth(arguments, env, folder, list(fds), bool(new_session)), list(fds.values())


def _serve(channel: socket.socket) -> _Birth:
    """The life of a spare. It returns only in the processes that it makes."""
    linux.die_with_parent()
    # It shares its launcher's process group, whose signals are not meant for it.
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        message, fds, _, _ = socket.recv_fds(channel, _LONGEST_REQUEST, _MOST_FDS)
        if not message:
            os._exit(0)
        birth: _Birth = pickle.loads(message)
        ours, theirs = socket.socketpair()
        if (between := os.fork()) == 0:
            if os.fork():
                os._exit(0)
            channel.close()
            ours.close()
            with theirs:
                if birth.new_session:
                    os.setsid()
                theirs.send(str(os.getpid()).encode())
                theirs.recv(1)  # Until it has been adopted.
            _place(fds, birth.fds)
            os.chdir(birth.cwd)
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)
            return birth
        theirs.close()
        with ours:
            os.waitpid(between, 0)
            channel.send(ours.recv(32))
        for fd in fds:
            os.close(fd)


def _place(received: list[int], numbers: list[int]) -> None:
    """A descriptor may have arrived under the number that another is to have."""
    above = max(*received, *numbers) + 1
    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD, above) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(moved, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)


def _is_this_python(program: str) -> bool:
    """Every virtual environment links to the same binary, so its folder counts too."""
    pairs = ((program, sys.executable), map(os.path.dirname, (program, sys.executable)))
    return all(os.path.realpath(one) == os.path.realpath(other) for one, other in pairs)
