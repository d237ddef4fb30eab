"""The Work objects that a script holds for emulated calls, and what waiting on one does."""

from __future__ import annotations

import time
import weakref
from collections import deque
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ...protocol.profile import WatchdogProfile
from ..backend import OperatorCall
from ..system import clock
from ..system.patching import Original
from ..tracking.calls import CallTracker
from .work import EmulatedWork

_FEWEST_HELD = 8

_dist: Any = dist


class WorkHandles:
    """Leads from each `torch.distributed.Work` that was handed out to the work behind it."""

    def __init__(self, calls: CallTracker) -> None:
        self._calls = calls
        self._works: weakref.WeakKeyDictionary[Any, EmulatedWork] = weakref.WeakKeyDictionary()
        # Python gets the same object back from C++ only as long as somebody holds it.
        self._on_their_way: deque[Any] = deque(maxlen=_FEWEST_HELD)

    def hand_out(self, work: EmulatedWork, outcome: tuple[Any, Any]) -> Any:
        """What the work's operator is to return."""
        handle, result = outcome
        self._works[handle] = work
        self._on_their_way.append(handle)
        return result

    def make_room(self, count: int) -> None:
        """For a batch, whose handles all reach the script at once."""
        self._on_their_way = deque(maxlen=max(_FEWEST_HELD, count))

    def let_go(self) -> None:
        self._on_their_way.clear()

    def find(self, handle: Any) -> EmulatedWork | None:
        return self._works.get(handle)

    def is_completed(self, original: Original, handle: Any) -> Any:
        work = self._works.get(handle)
        return original(handle) if work is None else work.future.done()

    def poll(
        self,
        work: EmulatedWork,
        timeout: timedelta | None,
        rules: WatchdogProfile,
        *,
        tells_watchdog: bool = False,
    ) -> None:
        """The part of `WorkNCCL::wait` that raises: with a timeout of its own, or no watchdog."""
        # From 2.8 a plain call makes no work to wait on, so only an explicit wait can raise.
        is_plain = not _argument(work.call, "async_op", default=True)
        raises = not rules.runs and (rules.raises_in_wait or not is_plain)
        if timeout or raises:
            until = work.started + timeout.total_seconds() if timeout else work.deadline
            while not work.future.done():
                failure = work.failure() if raises else None
                if failure or time.monotonic() >= until:
                    error = _dist.DistBackendError(failure[1] if failure else work.timeout_text())
                    self._calls.fail(work.call.number, error)
                    work.is_given_up = tells_watchdog
                    work.on_finish(work)
                    work.communicator.close()
                    raise error
                clock.pause(0.005, min(until, work.fails_at) if raises else until)


def _argument(call: OperatorCall, name: str, default: Any) -> Any:
    names = (argument.name for argument in call.operator._schema.arguments)
    return dict(zip(names, call.args, strict=False)).get(name, default)
