"""Follows each call of a rank from its start to its result."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from ...protocol.record import AWAITED, DONE, NO_GROUP, NO_PEER, PENDING, CallRing, State
from .errors import ErrorReporter
from .frames import Trail
from .groups import TrackedGroup

# A script may drop the work of an isend without waiting, and then it never reads as finished.
_MOST_PENDING = 4096
_MOST_ORIGINS = 256


class CallTracker:
    """Knows which calls a rank has under way, and which of torch's Work objects is whose."""

    def __init__(self, ring: CallRing, errors: ErrorReporter) -> None:
        self.ring = ring
        #: The scenario step being played. It names what is done in it.
        self.label = ""
        #: How many bytes of the scenario's each byte of the step's tensors stands for.
        self.magnification = 1.0
        #: The one that the step asks NCCL for.
        self.algorithm: str | None = None
        #: Above 0 while the rank is within `park`.
        self.parked = 0
        self._errors = errors
        self._asides = 0
        self._unrecorded: set[int] = set()
        self._collectives: dict[Any, int] = {}
        self._transfers: dict[Any, int] = {}
        self._origins: dict[int, tuple[int, Trail]] = {}
        self._queued: list[int] = []
        self._sweeping = threading.Lock()

    @contextlib.contextmanager
    def span(self, op: str, label: str = "", group: TrackedGroup | None = None) -> Iterator[None]:
        """Records a call that blocks its thread until it is over."""
        self._asides += op == "stall"
        number, sequence = (group.number, group.advance()) if group else (NO_GROUP, 0)
        call = self.ring.begin(op, label or self.label, number, sequence, NO_PEER, 0)
        try:
            yield
        except Exception as error:
            self.fail(call, error)
            raise
        self.ring.mark(call, DONE)

    @contextlib.contextmanager
    def park(self) -> Iterator[None]:
        """Within it, the rank's own code goes on only if another process acts."""
        self.parked += 1
        try:
            yield
        finally:
            self.parked -= 1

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

    def tick(self, name: str) -> None:
        """Records that the rank passed a point in its own code."""
        self.sweep()
        self._asides += 1
        self.ring.mark(self.ring.begin(name, "", NO_GROUP, 0, NO_PEER, 0), DONE)

    @property
    def made(self) -> int:
        """How many calls there were, less ticks and stalls, which depend on the faults."""
        return self.ring.latest - self._asides

    def note_origin(self, call: int, trail: Trail) -> None:
        """For a call whose error may be found later, when the rank may be anywhere."""
        self._origins[call % _MOST_ORIGINS] = (call, trail)

    def _origin(self, call: int) -> Trail:
        number, trail = self._origins.get(call % _MOST_ORIGINS, (0, []))
        return trail if number == call else []

    def fail(self, call: int, error: BaseException) -> None:
        self._errors.report(error, call=call, origin=self._origin(call))
        self.ring.mark(call, State.FAILED)

    def follow(self, call: int, work: Any, is_transfer: bool) -> None:
        pending = self._transfers if is_transfer else self._collectives
        self.ring.mark(call, PENDING)
        pending[work] = call
        if len(pending) > _MOST_PENDING:
            pending.pop(next(iter(pending)), None)

    def queue(self, call: int) -> None:
        """Records a call that went to a GPU stream. Asking the GPU about it could block."""
        self.ring.mark(call, State.QUEUED)
        self._queued.append(call)
        del self._queued[:-_MOST_PENDING]

    def settle(self) -> None:
        """The device has been synchronised, so all that was queued on it is done."""
        while self._queued:
            self.ring.mark(self._queued.pop(), DONE)

    def is_transfer(self, work: Any) -> bool:
        return work in self._transfers

    def awaits(self, work: Any) -> int:
        """Python is about to wait for the work. Returns its call's number, or 0 if it has none."""
        call = self._collectives.pop(work, 0) or self._transfers.pop(work, 0)
        if call:
            self.ring.mark(call, AWAITED)
        return call

    def sweep(self, *, thorough: bool = False) -> None:
        """Collects the results that C++ waited for, as DDP does, out of Python's sight.

        A callback on each work would be prompter, but would run on gloo's threads, and those
        must not need the GIL. A `thorough` sweep also waits for one that another thread is in.
        """
        if not (thorough or self._collectives) or not self._sweeping.acquire(timeout=int(thorough)):
            return
        try:
            for work in list(self._collectives):
                if work.is_completed() and (call := self._collectives.pop(work, 0)):
                    self._collect(call, work)
        finally:
            self._sweeping.release()

    def _collect(self, call: int, work: Any) -> None:
        try:
            future = work.get_future()
        except RuntimeError:
            future = None  # Some of gloo's composite works have none.
        try:
            if future is not None:
                future.wait()
        except Exception as error:
            self.fail(call, error)
        else:
            self.ring.mark(call, DONE)
