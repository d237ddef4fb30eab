"""The keeper's event loop."""

import contextlib
import functools
import json
import os
import selectors
import shutil
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ..protocol import link
from ..protocol.clock import JobClock
from ..protocol.plan import Plan
from ..protocol.record import JournalWriter
from . import linux, sweep, workers
from .clock.controller import ClockController
from .network import NetworkError, PrivateNetwork
from .nodes import Nodes
from .process import Spawn, spawn
from .shm import PrivateShm

_TICK_S = 0.02


@dataclass
class _Attached:
    """A rank that has reported to the keeper."""

    process: psutil.Process
    lifeline: socket.socket
    pidfd: int | None


@dataclass
class _Errand:
    """A timed fault that a rank cannot do to itself, because it stands still."""

    pid: int
    due: float
    index: int
    #: To be claimed first, unless the fault repeats.
    token: list[str] | None
    request: dict[str, Any]


def keep(control: socket.socket) -> None:
    """Serves one job. The first message is the plan's path, with the job's output descriptors."""
    message, fds, _, _ = socket.recv_fds(control, 4096, 2)
    if not message:
        return
    for fd in (control.fileno(), *fds):
        os.set_inheritable(fd, False)
    keeper = Keeper(control, Plan.load(os.fsdecode(message)), *fds)
    try:
        keeper.serve()
    finally:
        keeper.close()


class Keeper:
    """Does for one job what a node's scheduler daemon does: starts, signals and reaps it."""

    def __init__(self, control: socket.socket, plan: Plan, stdout: int, stderr: int) -> None:
        self._control = control
        self._plan = plan
        self._stdout, self._stderr = stdout, stderr
        self._scratch = Path(plan.keeper_socket).parent
        self._clock = JobClock(plan.clock)
        self._journal = JournalWriter(plan.path("hosts", f"{plan.host}.jsonl"), self._clock.time)
        self._controller: ClockController | None = None
        self._selector = selectors.PollSelector()
        self._shm_before = sweep.shm_files()
        self._shm: PrivateShm | None = None
        self._network: PrivateNetwork | None = None
        self._pids: set[int] = set()
        self._ranks: dict[int, _Attached] = {}
        self._thaws: dict[int, float] = {}
        self._errands: list[_Errand] = []
        self._nodes = Nodes(self._ranks, self._record, self._clock)
        self._relays: dict[int, tuple[int, int]] = {}
        self._unread = b""
        self._stopping = self._dismissed = False

    def serve(self) -> None:
        linux.adopt_orphans()
        try:
            self._isolate()
        except (OSError, NetworkError) as error:
            self._reply(self._control, {"error": str(error)})
            self._dismissed = True
            return
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self._plan.keeper_socket)
        self._listener.listen(1024)
        self._watch(self._listener.fileno(), self._on_rank)
        self._watch(self._control.fileno(), self._on_supervisor)
        self._catch_signals()
        if self._plan.clock:
            self._controller = ClockController(self._clock, f"{self._plan.clock}.stamp")
        self._reply(self._control, {})
        while not self._stopping:
            if self._controller:
                self._controller.run(lambda patience_s: bool(self._selector.select(patience_s)))
            for key, _ in self._selector.select(0 if self._controller else _TICK_S):
                key.data()
            self._tick()

    def close(self) -> None:
        self._read_clock()
        self._journal.write("closing", host=self._plan.host)
        sweep.sweep(self._shm_before, self._pids)
        for reader in list(self._relays):
            while self._relay(reader):
                pass
        if self._shm:
            self._shm.release()
        self._journal.write("closed", host=self._plan.host)
        if not self._dismissed:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._control.close()

    def _isolate(self) -> None:
        plan = self._plan
        kinds = linux.NEW_MOUNTS if plan.private_shm else 0
        kinds |= linux.NEW_NETWORK | linux.NEW_HOSTNAME if plan.private_network else 0
        if kinds:
            linux.unshare(kinds)
        if plan.private_shm:
            self._shm = PrivateShm(self._scratch, plan.shm_bytes)
        if plan.private_network:
            self._network = PrivateNetwork()

    def _catch_signals(self) -> None:
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self._watch(reader, lambda: os.read(reader, 4096))
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))

    def _watch(self, fd: int, handler: Callable[[], object]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, handler)

    def _tick(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                self._record("reaped", reaped[0], code=os.waitstatus_to_exitcode(reaped[1]))
        for pid, rank in list(self._ranks.items()):
            if not _is_alive(rank.process):
                self._record("gone", pid, code=linux.exit_code(pid, rank.pidfd))
                self._ranks.pop(pid).lifeline.close()
                if rank.pidfd is not None:
                    os.close(rank.pidfd)
        for pid, due in list(self._thaws.items()):
            if self._clock.is_past(due):
                del self._thaws[pid]
                _signal(pid, signal.SIGCONT)
        for errand in [each for each in self._errands if self._clock.is_past(each.due)]:
            self._errands.remove(errand)
            self._run(errand)
        self._nodes.end_graces()
        if self._network:
            self._network.refresh()

    def _run(self, errand: _Errand) -> None:
        pid, index = errand.pid, errand.index
        if pid in self._ranks and (errand.token is None or self._plan.claim(*errand.token)):
            self._record("fault", pid, index=index, label="")
            if error := self._obey(pid=pid, **errand.request).get("error"):
                self._record("impossible", pid, index=index, reason=error)

    def _record(self, event: str, pid: int, **fields: Any) -> None:
        self._journal.write(event, host=self._plan.host, pid=pid, **fields)

    def _on_supervisor(self) -> None:
        try:
            received = self._control.recv(1 << 20)
        except ConnectionError:
            received = b""
        self._stopping |= not received
        *lines, self._unread = (self._unread + received).split(b"\n")
        for line in lines:
            self._reply(self._control, self._obey(**json.loads(line)))

    def _on_rank(self) -> None:
        connection, _ = self._listener.accept()
        message, fds, _, _ = socket.recv_fds(connection, 4096, 2)
        request: dict[str, Any] = json.loads(message) if message else {"do": "nothing"}
        if request["do"] == "attach":
            self._attach(connection, request["pid"], request["stem"], *fds)
            return
        with connection:
            self._reply(connection, self._obey(**request))

    def _obey(self, do: str, **request: Any) -> dict[str, Any]:
        try:
            match do:
                case "spawn":
                    return {"pid": self._spawn(Spawn(**request))}
                case "signal":
                    self._record("signalled", request["pid"], signal=request["signal"])
                    _signal(request["pid"], request["signal"])
                case "stacks":
                    self._take_stacks(request["by_force"])
                    return {"workers": workers.force_stacks(self._plan)}
                case "read_clock":
                    self._read_clock()
                    self._ask_ranks(link.ALL_THREADS)
                case "stop":
                    self._stopping = self._dismissed = True
                case "freeze":
                    self._freeze(**request)
                case "defer":
                    self._record("deferred", request["pid"], due=request["due"])
                    self._errands.append(_Errand(**request))
                case "kill":
                    _signal(request["pid"], signal.SIGKILL)
                case "preempt":
                    self._nodes.preempt(**request)
                case "lose_node":
                    self._nodes.lose(**request)
                case "resize_shm" if self._shm:
                    self._shm.resize(request["node"], request["size_bytes"])
                case "cut" if self._network:
                    return {"address": self._network.cut(**request)}
                case "reset" if self._network:
                    self._network.reset(**request)
        except (OSError, NetworkError, psutil.Error) as error:
            return {"error": str(error)}
        return {}

    def _reply(self, connection: socket.socket, reply: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            connection.sendall(json.dumps(reply).encode() + b"\n")

    def _spawn(self, what: Spawn) -> int:
        reader, writer = os.pipe()

        def prepare() -> None:
            # A copy that held these would hide the keeper's death from their other ends.
            for each in (
                self._control,
                self._listener,
                *(r.lifeline for r in self._ranks.values()),
            ):
                each.close()
            if self._shm:
                self._shm.enter(what.node)

        pid = spawn(what, self._stdout, writer, prepare)
        os.close(writer)
        self._pids.add(pid)
        self._nodes.spawned[pid] = what.node
        self._record("spawned", pid, node=what.node)
        self._copy(reader, self._plan.path("hosts", f"{self._plan.host}-{pid}.log"), self._stderr)
        return pid

    def _attach(
        self, lifeline: socket.socket, pid: int, stem: str, reader: int, onward: int
    ) -> None:
        for fd in (reader, onward):
            os.set_inheritable(fd, False)
        self._copy(reader, self._plan.path("ranks", f"{stem}.log"), onward)
        os.close(onward)
        self._pids.add(pid)
        pidfd = None
        with contextlib.suppress(OSError, AttributeError):
            pidfd = os.pidfd_open(pid)
        try:
            self._ranks[pid] = _Attached(psutil.Process(pid), lifeline, pidfd)
        except psutil.NoSuchProcess:
            self._record("gone", pid, code=None)

    def _copy(self, reader: int, log: Path, onward: int) -> None:
        os.set_blocking(reader, False)
        log_fd = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        self._relays[reader] = (log_fd, os.dup(onward))
        self._watch(reader, functools.partial(self._relay, reader))

    def _relay(self, reader: int) -> bool:
        """Copies what has been written so far. False if there was nothing."""
        try:
            data = os.read(reader, 1 << 16) if reader in self._relays else None
        except BlockingIOError:
            return False
        if data == b"":
            self._selector.unregister(reader)
            for fd in (reader, *self._relays.pop(reader)):
                os.close(fd)
        elif data:
            self._pass_on(data, *self._relays[reader])
        return bool(data)

    def _pass_on(self, data: bytes, log: int, onward: int) -> None:
        with contextlib.suppress(OSError):
            os.write(log, data)
        # A rank's standard error usually leads to its launcher's, which is a pipe that this same
        # loop reads: writing to it could wait for ever.
        for reader, further in self._relays.items():
            if os.path.sameopenfile(reader, onward):
                self._pass_on(data, *further)
                return
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(onward, data) :]

    def _freeze(self, pid: int, duration_s: float | None) -> None:
        self._record("frozen", pid, duration_s=duration_s)
        _signal(pid, signal.SIGSTOP)
        if duration_s is not None:
            self._thaws[pid] = self._clock.time() + duration_s

    def _take_stacks(self, by_force: bool) -> None:
        """Force also reaches a rank that is stopped or holds the GIL, but may disturb it."""
        if not by_force:
            self._ask_ranks(link.MAIN_STACK + link.ALL_THREADS)
            return
        for pid in self._ranks:
            with contextlib.suppress(ProcessLookupError):
                link.force_stack(pid)
        # Only now, since a rank that thaws sets its peers going too.
        for pid in self._ranks:
            _signal(pid, signal.SIGCONT)

    def _ask_ranks(self, question: bytes) -> None:
        for rank in self._ranks.values():
            with contextlib.suppress(OSError):
                rank.lifeline.send(question, socket.MSG_DONTWAIT)

    def _read_clock(self) -> None:
        if self._controller:
            self._journal.write("clock", host=self._plan.host, **self._controller.reading())


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
