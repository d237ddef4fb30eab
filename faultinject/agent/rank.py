"""The agent of one rank: who it is, what it records, and when it is struck."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import itertools
import os
import select
import signal
import socket
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator
from typing import Any

from ..protocol import link
from ..protocol.plan import Plan, Strike
from ..protocol.record import CallRing, JournalWriter
from . import effects
from .backend import Backend, StockBackend
from .schedule import Schedule
from .tracking import frames
from .tracking.calls import CallTracker, TrackedGroup

#: As this process's frames spell it, so links are not followed. It tells them from the user's.
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_POLL_S = 0.02
_FIRST_SAMPLE_S = 0.1
_LONGEST_MESSAGE = 4000
# A loop that catches the same error for ever must not fill the disk.
_MOST_ERRORS = 200


class Rank:
    #: The agent of this process. None in a launcher, a DataLoader worker or any other helper.
    current: Rank | None = None

    def __init__(self, plan: Plan, number: int, world_size: int) -> None:
        self.plan = plan
        self.number = number
        self.world_size = world_size
        #: What the Run and the faults call this rank, whatever number a later init gives it.
        self.first_number = number
        #: The size of the world in which it got that number. 0 until init has been called.
        self.first_world_size = 0
        self.attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        stem = f"{plan.host}-{os.getpid()}"
        self.journal = JournalWriter(plan.path("ranks", f"{stem}.jsonl"))
        self.calls = CallTracker(
            CallRing(plan.path("ranks", f"{stem}.calls"), self.journal), self.report
        )
        self.schedule = Schedule(plan, number, self._strike)
        self.backend: Backend = StockBackend(self)
        #: By torch's ProcessGroup object.
        self.groups: dict[Any, TrackedGroup] = {}
        self.store_port: int | None = None
        #: Where to look for the store, if a fault has cut the rank off before it connected.
        self.store_detour: tuple[str, int | None] | None = None
        #: From when and until when, on the monotonic clock, a partition holds the rank.
        self.cut_off = (0.0, 0.0)
        self.skipping = False
        self._parked = 0
        self._quiet = (-1, 0.0, 0.0)
        self._idle_in: int | None = None
        self._unrecorded: set[int] = set()
        self._group_numbers = itertools.count()
        self._errors = 0
        self._leaving = threading.Event()
        self._stacks = plan.path("ranks", f"{stem}.stacks").open("w")
        link.write_forced_stacks_to(self._stacks)
        # Linux hands it to the main thread. Reading the others as they run can crash the process,
        # which would then seem to have died by itself.
        faulthandler.register(signal.SIGTERM, self._stacks, all_threads=False, chain=True)
        self.journal.write(
            "start",
            host=plan.host,
            pid=os.getpid(),
            parent=os.getppid(),
            rank=number,
            world_size=world_size,
            main_thread=threading.main_thread().ident,
            stdlib=sysconfig.get_path("stdlib"),
            package=_PACKAGE,
            under_torchrun="TORCHELASTIC_RUN_ID" in os.environ,
        )
        self._attach(stem)
        self._monitor = threading.Thread(target=self._watch, name="hangsim", daemon=True)
        self._monitor.start()
        atexit.register(self.leave)
        Rank.current = self

    def identify(self, number: int, world_size: int) -> None:
        """Corrects the guess that was made from the environment."""
        self.number, self.world_size = number, world_size
        if world_size <= self.first_world_size:
            return
        if number != self.first_number:
            self.first_number = number
            self.schedule = Schedule(self.plan, number, self._strike)
        self.journal.write("rank", rank=number, world_size=world_size)

    def introduce(self, key: str, members: list[int], **details: Any) -> TrackedGroup:
        """Records a group. Its key is the same on every member."""
        group = TrackedGroup(next(self._group_numbers), members, **details)
        details |= {"name": self.calls.group_name, "own": self.number}
        self.journal.write("group", number=group.number, key=key, members=members, **details)
        return group

    def reach(self, op: str, members: list[int] | None = None) -> bool:
        """A script is about to call `op`. False if a fault makes it leave the call out."""
        if self.plan.scripted:
            return True
        self.schedule.reach(op, members)
        return self.takes_step()

    def takes_step(self) -> bool:
        skipping, self.skipping = self.skipping, False
        return not skipping

    @contextlib.contextmanager
    def park(self) -> Iterator[None]:
        """Within it, the rank's own code goes on only if another process acts."""
        self._parked += 1
        try:
            yield
        finally:
            self._parked -= 1

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Within it, this thread's calls to the store are not the script's own."""
        is_outermost = self.is_recording
        self._unrecorded.add(threading.get_ident())
        try:
            yield
        finally:
            if is_outermost:
                self._unrecorded.discard(threading.get_ident())

    @property
    def is_recording(self) -> bool:
        return threading.get_ident() not in self._unrecorded

    def note(self, text: str) -> None:
        self.journal.write("note", text=text)

    def ask_keeper(self, do: str, **fields: Any) -> dict[str, Any]:
        return link.ask(self.plan.keeper_socket, do, pid=os.getpid(), **fields)

    def report(self, error: BaseException, call: int = 0, fatal: bool = False) -> None:
        """Records an error, whether or not the script goes on to catch it."""
        self._errors += 1
        if self._errors > _MOST_ERRORS and not fatal:
            return
        kind = type(error)
        self.journal.write(
            "error",
            type=kind.__qualname__
            if kind.__module__ == "builtins"
            else f"{kind.__module__}.{kind.__qualname__}",
            text=str(error)[:_LONGEST_MESSAGE],
            identity=vars(error).setdefault("_hangsim_number", self._errors),
            call=call,
            fatal=fatal,
            stack=frames.describe(self.calls.origin(call))
            or frames.of_error(error) + ([] if fatal else self.stack()),
        )

    def stack(self) -> frames.Stack:
        """The main thread's frames, innermost first."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        return frames.describe(frames.trail(frame))

    def leave(self) -> None:
        """The process is about to end of its own accord."""
        if Rank.current is not self or self._leaving.is_set():
            return
        self.journal.write("leaving")
        self.calls.sweep()
        self.backend.close()
        # A thread that is inside torch when the interpreter finalises aborts the process.
        self._leaving.set()
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RD)
        self._monitor.join(timeout=1)

    def _strike(self, strike: Strike) -> None:
        effects.apply(self, strike)

    def _attach(self, stem: str) -> None:
        """Routes standard error through the keeper, which keeps a copy and passes it on."""
        reader, writer = os.pipe()
        request = {"do": "attach", "pid": os.getpid(), "stem": stem}
        self._lifeline = link.connect(self.plan.keeper_socket, request, [reader, 2])
        os.dup2(writer, 2)
        os.close(reader)
        os.close(writer)

    def _watch(self) -> None:
        poller = select.poll()
        poller.register(self._lifeline, select.POLLIN)
        while True:
            asked = poller.poll(_POLL_S * 1000)
            if self._leaving.is_set():
                return
            if asked:
                self._answer_keeper()
            self.calls.sweep()
            if self.plan.scripted:
                self._report_idleness()
            if self.plan.is_recorded:
                self._sample()

    def _sample(self) -> None:
        """Looks where a rank is that has made no call for a while, ever less often."""
        call, since, interval_s = self._quiet
        if call != self.calls.ring.latest:
            self._quiet = (self.calls.ring.latest, time.monotonic(), _FIRST_SAMPLE_S)
        elif time.monotonic() > since + interval_s:
            self._quiet = (call, since, 2 * interval_s)
            self.journal.write("stack", stack=self.stack())

    def _report_idleness(self) -> None:
        is_idle = self._parked and not self.schedule.timers and self.backend.is_idle()
        call = self.calls.ring.latest if is_idle else None
        if call != self._idle_in:
            self._idle_in = call
            self.journal.write("idle", idle=call is not None)

    def _answer_keeper(self) -> None:
        with contextlib.suppress(ConnectionError):
            if self._lifeline.recv(64):
                self.journal.write("stack", stack=self.stack())
                return
        # The keeper is gone, and nobody else would end this process.
        os.kill(os.getpid(), signal.SIGKILL)


def clock_origin(plan: Plan) -> float:
    """When the first rank asked this: the time that `after` counts from."""
    path = plan.path("origin")
    with contextlib.suppress(FileExistsError):
        # A link is made whole or not at all, so no rank reads half a number.
        path.symlink_to(repr(time.time()))
    return float(os.readlink(path))
