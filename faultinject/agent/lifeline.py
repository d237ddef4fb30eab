"""The agent's own thread in a rank, and the socket that ties the rank to its keeper."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable

from ..protocol import link
from ..protocol.record import CallRing, JournalWriter
from .system import clock
from .tracking import frames

_POLL_S = 0.02
_FIRST_SAMPLE_S = 0.1


class Lifeline:
    """Gives the keeper a stack when it asks, and kills the rank if the keeper dies.

    It also routes standard error through the keeper, which keeps a copy and passes it on.
    `on_poll` is called on its thread, some fifty times a second.
    """

    def __init__(
        self, keeper_socket: str, stem: str, journal: JournalWriter, on_poll: Callable[[], None]
    ) -> None:
        self.is_closed = False
        self._journal = journal
        self._on_poll = on_poll
        reader, writer = os.pipe()
        request = {"do": "attach", "pid": os.getpid(), "stem": stem}
        self._socket = link.connect(keeper_socket, request, [reader, 2])
        os.dup2(writer, 2)
        os.close(reader)
        os.close(writer)
        self._thread = threading.Thread(target=self._watch, name="hangsim", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """A thread that is inside torch when the interpreter finalises aborts the process."""
        self.is_closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)
        self._thread.join(timeout=1)

    @clock.watching()
    def _watch(self) -> None:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while True:
            asked = poller.poll(_POLL_S * 1000)
            if self.is_closed:
                return
            if asked:
                self._answer_keeper()
            self._on_poll()

    def _answer_keeper(self) -> None:
        with contextlib.suppress(ConnectionError):
            asked = self._socket.recv(64)
            if link.MAIN_STACK in asked:
                self._journal.write("stack", stack=frames.of_main_thread())
            if link.ALL_THREADS in asked:
                self._journal.write("threads", threads=frames.of_threads())
            if asked:
                return
        # The keeper is gone, and nobody else would end this process.
        os.kill(os.getpid(), signal.SIGKILL)


class StackSampler:
    """Looks where a rank is that has made no call for a while, ever less often."""

    def __init__(self, ring: CallRing, journal: JournalWriter) -> None:
        self._ring = ring
        self._journal = journal
        self._call, self._since, self._interval_s = -1, 0.0, 0.0

    def look(self) -> None:
        if self._call != self._ring.latest:
            self._call, self._since = self._ring.latest, time.monotonic()
            self._interval_s = _FIRST_SAMPLE_S
        elif time.monotonic() > self._since + self._interval_s:
            self._interval_s *= 2
            self._journal.write("stack", stack=frames.of_main_thread())
