"""ProcessGroupNCCL's watchdog thread: it finds the work that has failed, and ends the process."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from math import inf
from typing import NoReturn

from ...protocol.profile import WatchdogProfile
from ...protocol.record import JournalWriter
from ...protocol.wording import Wording
from ..system import clock, gil, native
from ..tracking.damage import DeviceState
from .communicator import EmulatedCommunicator
from .gpuside import GpuSide
from .monitor import EmulatedMonitor
from .work import EmulatedWork

_POLL_S = 0.02
#: How much later than the watchdog's own abort the kernel's timer is set.
_BACKSTOP_SLACK_S = 2.0
#: The real one prints a stack for a second or more before it signals a dump. So a rank that
#: torchrun ends at once leaves no signal in the agent's store. torchrun's haste is never scaled.
_STACK_TRACE_S = 1.0
#: How long aborting the communicators takes, while the host already runs on. Measured: 1 to 1.7 s.
_ABORT_S = 1.0
_GIL_NOTE = (
    "A rank was blocked in a call that keeps the GIL, such as torch.save of a GPU tensor. NCCL's "
    "watchdog needs the GIL to print a stack, so only the heartbeat monitor can end such a rank."
)


class EmulatedWatchdog:
    """The watchdog thread, one for all the groups of a rank. It acts as `WatchdogRules` says."""

    def __init__(
        self,
        rules: WatchdogProfile,
        wording: Wording,
        monitor: EmulatedMonitor,
        rank: int,
        device: DeviceState,
        gpus: GpuSide,
        journal: JournalWriter,
    ) -> None:
        self._rules = rules
        self._wording = wording
        self._monitor = monitor
        self._rank = rank
        self._device = device
        self._gpus = gpus
        self._journal = journal
        self.pauses_until = 0.0
        self.pending: list[EmulatedWork] = []
        self._is_ending = self._is_signalling = self._is_held_up = False
        self._overdue: list[EmulatedWork] = []
        self._latest = -1
        self._failed_groups: set[int] = set()
        self._stop = threading.Event()
        self._backstop = native.AbortTimer()
        self._thread = threading.Thread(target=self._watch, name="hangsim-watchdog", daemon=True)
        if rules.runs:
            self._thread.start()
        monitor.start(self._status)

    @property
    def is_busy(self) -> bool:
        """Whether destroy would wait for the thread in vain: it is stuck, or ending the process."""
        return self._is_ending or self._device.watchdog_is_stalled

    @property
    def is_pausing(self) -> bool:
        """Whether it has a failure to deal with, or is still in the pause after one."""
        is_due = any(work.is_given_up for work in self._watched())
        return self._rules.runs and (is_due or time.monotonic() < self.pauses_until)

    def release(self, communicator: EmulatedCommunicator) -> None:
        """`ncclCommAbort`: its kernels return at once, with their work undone."""
        communicator.is_aborted = True
        works = [*self._overdue, *self.pending]
        for each in [each for each in works if each.communicator is communicator]:
            each.finish(is_whole=False)
        communicator.close()

    def holds_lock_on(self, work: EmulatedWork) -> bool:
        """From its finding a failure to the abort, it keeps the group's list of works locked."""
        if not (self._is_ending and self._rules.ends == "process"):
            return False
        failed = self._failed_groups or {each.group.number for each in self._overdue}
        return work.group.number in failed

    def follow(self, work: EmulatedWork) -> None:
        self.pending.append(work)
        self._latest = work.sequence
        if len(self.pending) == 1 and not self._is_ending:
            self._arm_backstop()

    def retire(self, work: EmulatedWork) -> None:
        """A work that ends after its deadline, between two looks, has still timed out."""
        has_failed = work.is_given_up or time.monotonic() >= work.deadline
        if has_failed and (work.is_given_up or (self._rules.runs and not self._failed_groups)):
            self._overdue.append(work)
            self._is_ending |= self._rules.runs and self._rules.ends != "nothing"
        with contextlib.suppress(ValueError):
            self.pending.remove(work)

    def is_idle(self) -> bool:
        if not self._rules.runs:
            return not (self.pending and self._rules.raises_in_wait)
        if self._is_held_up and self._monitor.waits_for_store:
            return True
        is_active = self._is_ending or self._is_signalling or self._watched()
        return self._monitor.is_idle() and (self._device.watchdog_is_stalled or not is_active)

    def stop(self) -> None:
        self._monitor.stop()
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(timeout=1)
        self._backstop.set(0)

    def _status(self) -> dict[str, int]:
        oldest = next(iter(self.pending), None)
        return oldest.status() if oldest else {"enqueued": self._latest, "completed": self._latest}

    def _watched(self) -> list[EmulatedWork]:
        works = self._overdue + self.pending
        return [work for work in works if work.group.number not in self._failed_groups]

    def _rests(self) -> bool:
        """False once it is told to stop."""
        works = [] if self._device.watchdog_is_stalled else self._watched()
        with clock.watching(until=min((work.fails_at for work in works), default=inf)):
            return not self._stop.wait(_POLL_S)

    def _watch(self) -> None:
        while self._rests():
            if self._device.watchdog_is_stalled:
                self._backstop.set(0)
                continue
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
        self.pauses_until = time.monotonic() + self._rules.pause_s
        self._failed_groups.add(work.group.number)
        if not self._rules.logs:
            return
        self._is_ending = ends != "nothing"
        self._log(689, line)
        self._log(2303, self._text("work_status", prefix=work.prefix, **work.status()))
        self._backstop.set(0)
        self._print_stack()
        pause_s = self._rules.pause_s
        if self._rules.signals_dump:
            has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            before_s = min(_STACK_TRACE_S, pause_s) if has_agent else 0.0
            self._signal_dump(before_s)
            pause_s -= before_s
        if ends == "nothing":
            return
        if ends == "process":
            self._backstop.set(pause_s + _BACKSTOP_SLACK_S)
        time.sleep(pause_s)
        if self._rules.aborts_communicators:
            self._journal.write("woken")
        if self._gpus.has_streams and self._rules.aborts_communicators:
            self._wake_host(work)
        self._log(750, f"[Rank {work.index}] {self._text('operations_failed')}")
        if ends == "process":
            self._log(764, f"[Rank {work.index}] {self._text('process_down')}")
            self._terminate(work, cause)
        self.release(work.communicator)
        self._is_ending = False

    def _print_stack(self) -> None:
        if self._rules.needs_gil and gil.is_kept():
            self._journal.note(_GIL_NOTE)
            self._device.watchdog_is_stalled = True
            gil.wait()
            self._device.watchdog_is_stalled = False
            self.pauses_until = time.monotonic() + self._rules.pause_s

    def _wake_host(self, work: EmulatedWork) -> None:
        """On a busy machine the host is still given its second of the processor, if it wants it."""
        self._backstop.set(0)
        began_s = used_s = time.process_time()
        for communicator in list(work.emulated_group.communicators.values()):
            self.release(communicator)
        time.sleep(_ABORT_S)
        while used_s + _POLL_S < (used_s := time.process_time()) < began_s + _ABORT_S:
            time.sleep(_ABORT_S / 2)

    def _terminate(self, work: EmulatedWork, cause: str) -> NoReturn:
        text = self._text("watchdog_exit", prefix=work.prefix, error=cause)
        self._log(2119, text)
        native.abort(self._text("terminate", error=text))

    def _signal_dump(self, after_s: float) -> None:
        self._is_signalling = True
        time.sleep(after_s)
        self._backstop.set(0)
        self._is_held_up = True
        self._monitor.signal_dump()
        self._is_signalling = self._is_held_up = False

    def _arm_backstop(self) -> None:
        """These threads need the GIL, and the real ones do not. The kernel's timer needs none."""
        deadlines, after_s = [work.deadline for work in self._watched()], self._gil_abort_s()
        if deadlines and after_s is not None:
            left_s = max(0.0, min(deadlines) - time.monotonic())
            self._backstop.set(left_s + after_s + _BACKSTOP_SLACK_S)
        elif not self.is_busy:
            self._backstop.set(0)

    def _gil_abort_s(self) -> float | None:
        """How long after a timeout a rank that holds the GIL is aborted, if a peer has one too."""
        rules = self._rules
        if not rules.runs:
            return None
        if rules.needs_gil:
            return rules.heartbeat_s if rules.monitor_aborts else None
        return rules.pause_s if rules.ends == "process" else None

    def _text(self, name: str, **fields: object) -> str:
        return self._wording.text(name, **fields)

    def _log(self, line: int, text: str) -> None:
        native.log(self._rank, line, text)
