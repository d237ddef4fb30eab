"""ProcessGroupNCCL's heartbeat monitor: it watches the watchdog, and the store for a signal."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from ...protocol.profile import WatchdogProfile
from ...protocol.wording import Wording
from ..system import clock, native
from ..tracking.calls import CallTracker
from ..tracking.damage import DeviceState
from .gpuside import GpuSide
from .group import EmulatedGroup

_DUMP_KEY = "exception_dump"
_SHORTEST_LOOK_S = 0.02
#: A store that is there answers sooner than this, on a busy machine too.
_SLOWEST_ANSWER_S = 0.2


class EmulatedMonitor:
    """The default group's monitor thread. It acts as `WatchdogRules` says."""

    def __init__(
        self,
        rules: WatchdogProfile,
        wording: Wording,
        world: EmulatedGroup,
        device: DeviceState,
        calls: CallTracker,
        gpus: GpuSide,
        *,
        has_network_fault: bool,
    ) -> None:
        """Only a store that is reached and does not answer is known to hold anything up."""
        self._has_network_fault = has_network_fault
        self._rules = rules
        self._wording = wording
        self._rank, self._prefix = world.index, world.prefix
        # No prefix keeps the signal from anyone who uses the store, now or after a restart.
        self._store = world.store._underlying_non_prefix_store
        self._device = device
        self._calls = calls
        self._gpus = gpus
        # It looks more often than the real one, so that no outcome depends on when it last did.
        self._look_s = max(min(rules.dump_poll_s, rules.heartbeat_s or 0) / 4, _SHORTEST_LOOK_S)
        self._listens = rules.signals_dump
        self._has_signalled = False
        self._asked_at: float | None = None
        self._sleeps_until = 0.0
        self._is_held_up = False
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self._is_dumping = False

    def start(self, status: Callable[[], dict[str, int]]) -> None:
        """`status` says which works were last enqueued and completed."""
        if self._rules.runs and self._rules.heartbeat_s:
            self._thread = threading.Thread(
                target=self._run, args=[status], name="hangsim-monitor", daemon=True
            )
            self._thread.start()

    @property
    def waits_for_store(self) -> bool:
        asked_at = self._asked_at
        patience_s = max(self._rules.dump_poll_s - self._look_s, _SLOWEST_ANSWER_S)
        if self._has_network_fault:
            return False
        return asked_at is not None and time.monotonic() > asked_at + patience_s

    def is_idle(self) -> bool:
        if self._thread is None or not self._thread.is_alive():
            return time.monotonic() > self._sleeps_until
        is_due = self._is_dumping or self._has_signalled or self._device.watchdog_is_stalled
        return self.waits_for_store or not is_due

    def signal_dump(self) -> None:
        """On the watchdog's thread. An unanswered question holds the store's one connection."""
        sender = threading.Thread(target=self._set_key, name="hangsim-signal", daemon=True)
        sender.start()
        sender.join(_SLOWEST_ANSWER_S if self._has_network_fault else None)
        self._has_signalled = True

    def stop(self) -> None:
        """A thread that sleeps after its dump, or waits for the store, does not hear of it."""
        self._is_held_up = self.waits_for_store
        self._stop.set()
        if self._thread and not self._is_held_up:
            self._thread.join(timeout=1)
        if self._asked_at is None:
            self._store = None  # Its host closes it only when nothing refers to it any more.

    def join(self, longest_sleep_s: float | None) -> None:
        """What the exit of the process waits for."""
        if self._thread and self._is_held_up:
            with self._calls.span("store_check"):
                self._thread.join()
        if longest_sleep_s is not None:
            self._sleeps_until = min(self._sleeps_until, time.monotonic() + longest_sleep_s)
        time.sleep(max(0.0, self._sleeps_until - time.monotonic()))

    def _run(self, status: Callable[[], dict[str, int]]) -> None:
        """Looks once a period, so it notices a stuck watchdog after one to two of them."""
        period_s = self._rules.heartbeat_s or 0
        looked, was_stalled = time.monotonic(), False
        while self._rests(until=looked + period_s):
            if time.monotonic() >= looked + period_s:
                if was_stalled and self._device.watchdog_is_stalled:
                    line = self._text("watchdog_stuck", seconds=round(period_s))
                    self._dump(line, "ProcessGroupNCCL watchdog hang")
                    return
                looked, was_stalled = time.monotonic(), self._device.watchdog_is_stalled
            if self._sender() is None:
                continue
            # The real one may take a whole poll to hear, and by then the store may be gone.
            self._is_dumping = True
            if not self._stop.wait(self._rules.dump_poll_s) and (sender := self._sender()):
                line = self._text("dump_signal", sender=sender, **status())
                self._dump(line, "collective timeout or exception")
                return
            self._is_dumping = False

    def _rests(self, until: float) -> bool:
        """False once it is told to stop."""
        with clock.watching(until):
            return not self._stop.wait(self._look_s)

    def _set_key(self) -> None:
        with contextlib.suppress(RuntimeError), self._calls.unrecorded():
            if (store := self._store) is not None:
                store.set(_DUMP_KEY, str(self._rank))

    def _sender(self) -> str | None:
        """Who has asked for a dump, in the log's words."""
        if self._has_signalled:
            return "this local rank"
        if not self._listens:
            return None
        self._asked_at, store = time.monotonic(), self._store
        try:
            with self._calls.unrecorded():
                is_set = store is not None and store.check([_DUMP_KEY])
                return f" rank {store.get(_DUMP_KEY).decode()}" if is_set else None
        except RuntimeError:
            self._listens = False
            return None
        finally:
            self._asked_at = None

    def _dump(self, line: str, reason: str) -> None:
        """The monitor gives the dump one more period, and then ends the process."""
        rules, period_s = self._rules, self._rules.heartbeat_s or 0
        self._is_dumping = True
        native.log(self._rank, 1914, line)
        self._gpus.dump()
        wakes_at = time.monotonic() + period_s
        if self._stop.wait(min(rules.dump_s, period_s)):
            return
        self._sleeps_until = wakes_at
        if self._stop.wait(wakes_at - time.monotonic()):
            return
        if rules.monitor_aborts:
            native.log(self._rank, 1967, self._text("monitor_abort", reason=reason))
            native.abort("")
        native.log(self._rank, 1971, self._text("monitor_disabled", reason=reason))

    def _text(self, name: str, **fields: object) -> str:
        return self._wording.text(name, prefix=self._prefix, **fields)
