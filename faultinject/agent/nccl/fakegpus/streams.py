"""Puts each of NCCL's works in the order of its GPU's streams, and in the Flight Recorder."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from pathlib import Path

from ....protocol.plan import Plan
from ....protocol.profile import Profile
from ....protocol.record import State
from ...backend import OperatorCall
from ...cuda.gpu.devices import node
from ...cuda.gpu.limits import limits
from ...cuda.ordering import QueuedKernel
from ...tracking import frames
from ..gpuside import GpuSide
from ..work import EmulatedWork
from .recorder import FlightRecorder

_IN_PLACE = ("all_reduce", "reduce", "broadcast", "send", "barrier")
_SHARED_NOTE = (
    "A rank that is not the first of its node called NCCL on cuda:0. Real NCCL refuses two ranks "
    'on one GPU, with "Duplicate GPU detected". Call torch.cuda.set_device(LOCAL_RANK) first.'
)


class FakeGpuSide(GpuSide):
    """The fake GPUs of one rank, as NCCL's parts see them."""

    has_streams = True

    def __init__(self, plan: Plan, profile: Profile) -> None:
        #: That of the latest init, and this rank's number in it.
        self.profile, self.rank = profile, 0
        self.recorder = FlightRecorder(profile.nccl_version)
        self.kernels: weakref.WeakKeyDictionary[EmulatedWork, QueuedKernel] = (
            weakref.WeakKeyDictionary()
        )
        self._plan = plan
        self._aborts = 0

    def launch(self, work: EmulatedWork) -> None:
        call = work.call
        self.kernels[work] = kernel = QueuedKernel(
            call.args, is_send=call.name == "send", is_transfer=call.name in ("send", "recv")
        )
        if not kernel.index and node.count() > 1 and os.environ.get("LOCAL_RANK", "0") != "0":
            limits.note(_SHARED_NOTE)
        entry = self.recorder.record(work, work.emulated_group, self.profile.recorder)
        origin, ring, number = frames.trail(sys._getframe()), work.ring, call.number
        if not kernel.turn.is_done:
            ring.mark(number, State.UNSTARTED)
            aborts = self._aborts
            work.await_turn = lambda: kernel.turn.wait() and self._aborts == aborts
        work.on_end = functools.partial(self._end, kernel, entry, call, origin)

    def dump(self) -> None:
        """Where the job has asked for it. torch's own choice may hold the dump of a real job."""
        rules = self.profile.recorder
        if not rules.entries:
            return
        asked = rules.asked_prefix and Path(f"{rules.asked_prefix}{self.rank}")
        path = asked or self._plan.path("dumps", f"{rules.own_prefix}{self.rank}")
        try:
            path.write_bytes(self.recorder.pickled())
        except OSError as error:
            limits.note(f"The Flight Recorder's dump was not written: {path}: {error.strerror}.")

    def _end(
        self,
        kernel: QueuedKernel,
        entry: dict[str, object],
        call: OperatorCall,
        origin: frames.Trail,
        error: Exception | None,
        is_whole: bool,
    ) -> None:
        if error is not None:
            said = str(error).partition("\n")[0]
            limits.refuse(f"this {call.name}, which gloo cannot carry ({said})", origin)
        if is_whole:
            self.recorder.retire(entry)
        else:
            self._aborts += 1
            # A GPU leaves any garbage there. This one is the same in each run.
            for tensor in () if call.name in _IN_PLACE else call.outputs():
                tensor.data.zero_()
        kernel.task.finish()
