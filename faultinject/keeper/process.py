"""Starts one process of a job: a command, or a copy of a keeper that has torch loaded."""

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from ..agent.system import interpreter
from . import forks, linux

_NOT_FOUND = 127
#: What a fresh Python is given, before the name of one of the agent's entries.
ENTRIES = ["-m", "_hangsim.agent.entries"]


@dataclass(frozen=True)
class Spawn:
    """A process for the keeper to start: a command, a launcher or a rank."""

    #: A command; with `warm`, the arguments of the agent's `entries.main`.
    arguments: list[str]
    env: dict[str, str]
    cwd: str
    node: int = 0
    warm: bool = False


def spawn(what: Spawn, stdout: int, stderr: int, prepare: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    code = _NOT_FOUND
    try:
        os.setsid()
        linux.die_with_parent()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        prepare()
        os.chdir(what.cwd)
        if what.warm:
            code = _run_warm(what)
        else:
            _run_command(what)
    except OSError as error:
        print(f"{what.arguments[0]}: {error.strerror}", file=sys.stderr)
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(code)


def _run_command(what: Spawn) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(what.arguments[0], what.arguments, what.env)


def _run_warm(what: Spawn) -> int:
    """Lives the life of a fresh interpreter, all but its slow start and its slow end."""
    from ..agent import boot, entries

    (entry, *arguments), env = what.arguments, what.env
    if entry == "python":
        arguments, env = forks.with_spare(arguments, env)
    elif entry == "torchrun" and arguments[-3:-1] == ENTRIES:
        born, env = forks.with_spare(arguments, env)
        if born != arguments:
            entry, *arguments = born[2:] if born[:2] == ENTRIES else ["python", *born]
    os.environ.clear()
    os.environ.update(env)
    sys.argv[:] = [entry]
    stdout: Any = sys.stdout
    stdout.reconfigure(line_buffering=True)
    _forget_server()
    code = 0
    try:
        boot.start()
        entries.main(entry, *arguments)
    except SystemExit as leaving:
        code = _status(leaving.code)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        code = 1
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    interpreter.flush_files()
    return code


def _forget_server() -> None:
    """Redoes what torch and numpy do on import, which every copy would otherwise share."""
    torch: Any = sys.modules["torch"]
    torch.default_generator.seed()
    torch.distributed.set_debug_level_from_env()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _status(code: object) -> int:
    if code is None or isinstance(code, int):
        return (code or 0) & 0xFF
    print(code, file=sys.stderr)
    return 1
