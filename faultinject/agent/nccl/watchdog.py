"""ProcessGroupNCCL's other threads: the watchdog, and the monitor that watches the watchdog."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import os
import resource
import signal
import struct
import threading
import time
from typing import Any, NoReturn

from ...protocol.profile import WatchdogProfile
from ...protocol.wording import Wording
from ..tracking.calls import CallTracker
from ..tracking.damage import DeviceState
from .work import EmulatedWork

_POLL_S = 0.02
_DUMP_KEY = "exception_dump"
#: How much later than the watchdog's own abort the kernel's timer is set.
_BACKSTOP_SLACK_S = 2.0


class EmulatedWatchdog:
    """The watchdog and the heartbeat monitor, one pair for all the groups of a rank."""

    def __init__(
        self,
        rules: WatchdogProfile,
        wording: Wording,
        store: Any,
        rank: int,
        device: DeviceState,
        calls: CallTracker,
    ) -> None:
        self._rules = rules
        self._wording = wording
        self._store = store
        self._rank = rank
        self._device = device
        self._unrecorded = calls.unrecorded
        self.pending: list[EmulatedWork] = []
        self._is_ending = False
        self._overdue: list[EmulatedWork] = []
        self._beats = 0
        self._latest = -1
        self._is_dumping = False
        self._prefix = ""
        self._failed_groups: set[int] = set()
        self._stop = threading.Event()
        self._backstop = _AbortTimer()
        threads = [self._watch, self._monitor] if rules.heartbeat_s else [self._watch]
        self._threads = [
            threading.Thread(target=thread, name="hangsim-watchdog", daemon=True)
            for thread in (threads if rules.runs else ())
        ]
        for thread in self._threads:
            thread.start()

    @property
    def is_busy(self) -> bool:
        """Whether destroy would wait for the thread in vain: it is stuck, or ending the process."""
        return self._is_ending or self._device.watchdog_is_stalled

    def follow(self, work: EmulatedWork) -> None:
        self.pending.append(work)
        self._latest = work.sequence
        self._prefix = self._prefix or work.prefix
        if len(self.pending) == 1:
            self._arm_backstop()

    def retire(self, work: EmulatedWork) -> None:
        """A work that ends after its deadline, between two looks, has still timed out."""
        if self._rules.runs and time.monotonic() >= work.deadline and not self._failed_groups:
            self._overdue.append(work)
            self._is_ending |= self._rules.ends != "nothing"
        with contextlib.suppress(ValueError):
            self.pending.remove(work)

    def is_idle(self) -> bool:
        if not self._rules.runs:
            return not (self.pending and self._rules.raises_in_wait)
        if self._device.watchdog_is_stalled:
            return not self._rules.heartbeat_s
        return not (self._is_dumping or self.is_busy or self._watched())

    def stop(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join(timeout=1)
        self._backstop.set(0)
        self._store = None

    def _watched(self) -> list[EmulatedWork]:
        works = self._overdue + self.pending
        return [work for work in works if work.group.number not in self._failed_groups]

    def _watch(self) -> None:
        while not self._stop.wait(_POLL_S):
            if self._device.watchdog_is_stalled:
                self._backstop.set(0)
                continue
            self._beats += 1
            self._arm_backstop()
            for work in self._watched():
                if work.has_device_fault:
                    # Asking a faulted device about the work throws, which skips the pause.
                    illegal_access = self._wording.cuda_errors["illegal_access"]
                    cause = self._text("cuda_error", error=illegal_access)
                    self._terminate(work, cause)
                if failure := work.failure():
                    self._catch(work, *failure)
                    break

    def _catch(self, work: EmulatedWork, line: str, cause: str) -> None:
        ends = self._rules.ends
        self._failed_groups.add(work.group.number)
        if not self._rules.logs:
            return
        self._is_ending = ends != "nothing"
        self._log(689, line)
        self._log(2303, self._text("work_status", prefix=work.prefix, **work.status()))
        if self._rules.signals_dump:
            threading.Thread(target=self._signal_dump, daemon=True).start()
        if ends == "nothing":
            return
        # In steps, so that the monitor sees a watchdog that lives.
        until = time.monotonic() + self._rules.pause_s
        while time.monotonic() < until:
            self._beats += 1
            time.sleep(_POLL_S)
        self._log(750, f"[Rank {work.index}] {self._text('operations_failed')}")
        if ends == "process":
            self._log(764, f"[Rank {work.index}] {self._text('process_down')}")
            self._terminate(work, cause)
        work.communicator.close()
        for each in [each for each in self.pending if each.communicator is work.communicator]:
            each.finish()
        self._is_ending = False

    def _terminate(self, work: EmulatedWork, cause: str) -> NoReturn:
        text = self._text("watchdog_exit", prefix=work.prefix, error=cause)
        self._log(2119, text)
        _abort(self._text("terminate", error=text))

    def _signal_dump(self) -> None:
        with contextlib.suppress(RuntimeError), self._unrecorded():
            self._store.set(_DUMP_KEY, str(self._rank))

    def _monitor(self) -> None:
        """Looks once a period, so it notices a stuck watchdog after one to two of them."""
        period_s = self._rules.heartbeat_s or 0
        listens = self._rules.signals_dump
        looked, beats = time.monotonic(), -1
        while not self._stop.wait(min(1.0, max(period_s / 20, _POLL_S))):
            if time.monotonic() >= looked + period_s:
                if beats == self._beats and self._device.watchdog_is_stalled:
                    line = self._text(
                        "watchdog_stuck", prefix=self._prefix, seconds=round(period_s)
                    )
                    self._dump(line, "ProcessGroupNCCL watchdog hang")
                looked, beats = time.monotonic(), self._beats
            try:
                sender = self._dump_sender() if listens else None
            except RuntimeError:
                sender, listens = None, False
            if sender is not None:
                done = {"enqueued": self._latest, "completed": self._latest}
                status = self.pending[0].status() if self.pending else done
                line = self._text("dump_signal", prefix=self._prefix, sender=sender, **status)
                self._dump(line, "collective timeout or exception")

    def _dump_sender(self) -> str | None:
        if self._failed_groups:
            return "this local rank"
        with self._unrecorded():
            is_set = self._store.check([_DUMP_KEY])
            return f" rank {self._store.get(_DUMP_KEY).decode()}" if is_set else None

    def _dump(self, line: str, reason: str) -> None:
        """The monitor gives the dump one more period, and then ends the process."""
        self._is_dumping = True
        self._log(1914, line)
        if not self._stop.wait(self._rules.heartbeat_s):
            self._log(1967, self._text("monitor_abort", prefix=self._prefix, reason=reason))
            _abort("")

    def _arm_backstop(self) -> None:
        """These threads need the GIL, and the real ones do not. The kernel's timer needs none."""
        deadlines = [work.deadline for work in self._watched()]
        if deadlines and self._rules.runs and self._rules.ends == "process":
            left_s = max(0.0, min(deadlines) - time.monotonic())
            self._backstop.set(left_s + self._rules.pause_s + _BACKSTOP_SLACK_S)
        elif not self.is_busy:
            self._backstop.set(0)

    def _text(self, name: str, **fields: object) -> str:
        return self._wording.text(name, **fields)

    def _log(self, line: int, text: str) -> None:
        """`line` is that of torch's source, which its own log would name."""
        if text:
            stamp = f"{datetime.datetime.now():E%m%d %H:%M:%S.%f}000"
            start = f"[rank{self._rank}]:[{stamp} ProcessGroupNCCL.cpp:{line}]"
            os.write(2, f"{start} {text}\n".encode())


def _abort(last_words: str) -> NoReturn:
    os.write(2, f"{last_words}\n".encode())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


class _AbortTimer:
    """A POSIX timer that raises SIGABRT."""

    def __init__(self) -> None:
        self._libc: Any = ctypes.CDLL(None)
        if not hasattr(self._libc, "timer_create"):
            self._libc = ctypes.CDLL("librt.so.1")
        self._id = ctypes.c_void_p()
        event = struct.pack("Pii", 0, signal.SIGABRT, 0).ljust(64, b"\0")
        self._exists = (
            self._libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._id)) == 0
        )

    def set(self, seconds: float) -> None:
        """0 disarms it."""
        if self._exists:
            once = struct.pack("4l", 0, 0, int(seconds), int(seconds % 1 * 1e9))
            self._libc.timer_settime(self._id, 0, once, None)
