"""WorkNCCL: one call on a stream, which ends in success or not at all."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ...protocol.record import CallRing, State
from ...protocol.wording import Wording
from ..backend import OperatorCall
from ..system import clock
from ..tracking.groups import TrackedGroup
from .communicator import EmulatedCommunicator
from .group import EmulatedGroup
from .transport.bootstrap import Expired, Refused
from .transport.interconnect import Breakage
from .transport.links import Mismatch

_BROKEN_LINK = re.compile(
    r"Connection (closed|reset)|Read error|Broken pipe|pair closure|Socket closed"
)
_OP_TYPES = {"barrier": "ALLREDUCE", "reduce_scatter": "REDUCE_SCATTER"}
_ADDRESS = "localhost<0>"


@dataclass(eq=False)
class EmulatedWork:
    """A WorkNCCL: a call on a stream, its deadline, and what the watchdog would say of it."""

    call: OperatorCall
    communicator: EmulatedCommunicator
    sequence: int
    emulated_group: EmulatedGroup
    wording: Wording
    nccl_version: str
    ring: CallRing
    on_finish: Callable[[EmulatedWork], None]
    started: float = field(default_factory=time.monotonic)
    future: Any = field(default_factory=torch.futures.Future)
    has_device_fault: bool = False
    #: A wait with a timeout of its own has raised, which the watchdog takes for a failure.
    is_given_up: bool = False
    #: On fake GPUs: waits for what is ahead of it on the streams. False if that was aborted.
    await_turn: Callable[[], bool] | None = None
    #: On fake GPUs: is told of any error, and whether the work's results are whole.
    on_end: Callable[[Exception | None, bool], None] | None = None
    #: An abort has let it go. Its record goes on saying how things stood at the failure.
    _is_let_go: bool = False
    _breakage: Breakage | None = None
    _once: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.index, self.prefix = self.emulated_group.index, self.emulated_group.prefix
        self.timeout_s = self.group.timeout_s
        self.deadline = self.started + self.timeout_s

    @property
    def group(self) -> TrackedGroup:
        return self.call.group

    @property
    def fails_at(self) -> float:
        """When it will have a `failure`, as things stand."""
        if self.is_given_up:
            return self.started
        return min(self.deadline, self._breakage[0]) if self._breakage else self.deadline

    def run(self, kernel: Callable[[], None]) -> None:
        """On the stream. What would leave a real kernel spinning leaves the stream blocked."""
        if self.await_turn:
            self._is_let_go = not self.await_turn()
            if self.communicator.is_aborted:
                return
            if not self._is_let_go:
                self.ring.mark(self.call.number, State.PENDING)
        try:
            kernel()
        except (Mismatch, Refused, Expired):
            pass
        except Exception as error:
            if self.communicator.is_aborted and self.on_end:
                return
            if not _BROKEN_LINK.search(str(error)):
                self.finish(error)  # gloo cannot do this dtype or op, and the caller should know.
                return
            self._breakage = self._notice_breakage()
        else:
            self.finish()
            return
        while not self.communicator.is_aborted:
            clock.pause(0.05)

    def finish(self, error: Exception | None = None, *, is_whole: bool = True) -> None:
        """One that is aborted seems finished to the host, with its outputs as they happen to be."""
        if not self._once.acquire(blocking=False):
            return
        if (is_whole and not self._is_let_go) or not self.on_end:
            self.ring.mark(self.call.number, State.FAILED if error else State.DONE)
        self.on_finish(self)
        if error is None:
            self.future.set_result(self.call.outputs())
        else:
            self.future.set_exception(error)
        if self.on_end:
            self.on_end(error, is_whole)

    def failure(self) -> tuple[str, str] | None:
        """What the watchdog logs about the work, and the error that it ends the process with."""
        now = time.monotonic()
        breakage = self._breakage or self.communicator.interconnect.lost_transmission(self.started)
        if breakage and now >= breakage[0]:
            warning = self.wording.text(breakage[1], address=_ADDRESS)
            error = self.wording.text("remote_error", nccl=self.nccl_version, warning=warning)
            line = self.wording.text("async_error", rank=self.index, work=self, error=error)
            return line, f"NCCL error: {error}"
        return (self.timeout_text(),) * 2 if now >= self.deadline or self.is_given_up else None

    def timeout_text(self) -> str:
        ran_ms = round((time.monotonic() - self.started) * 1000)
        return self.wording.text("watchdog_timeout", rank=self.index, work=self, ran_ms=ran_ms)

    def status(self) -> dict[str, int]:
        enqueued = max(self.sequence, self.group.sequences.get(None, 0))
        return {"seq": self.sequence, "enqueued": enqueued, "completed": self.sequence - 1 or -1}

    def __str__(self) -> str:
        call, members = self.call, len(self.group.members)
        filled = call.outputs()
        numel = call.size_bytes // (filled[0].element_size() if filled else 4) or 1
        numel_out = {
            "all_gather": numel * members,
            "gather": numel * members,
            "reduce_scatter": numel // members,
        }
        return self.wording.text(
            "work",
            seq=self.sequence,
            op=_OP_TYPES.get(call.name, call.name.replace("_", "").upper()),
            numel_in=numel,
            numel_out=numel_out.get(call.name, numel),
            timeout_ms=round(self.timeout_s * 1000),
        )

    def _notice_breakage(self) -> Breakage | None:
        communicator = self.communicator
        others = set(range(communicator.size)) - {communicator.index}
        # A dying process closes its sockets a moment before its lock is dropped.
        time.sleep(0.05)
        gone = [index for index in others if communicator.bootstrap.is_gone(index)]
        return communicator.interconnect.breakage(gone or others, self.call.name == "recv")
