"""What each fault does to the parts of the model. None names an outcome."""

from collections.abc import Callable

import numpy as np

from hangsim.diagnosis.catalogue.messages import CUDA_ERRORS
from hangsim.scenarios import Fault
from hangsim.scenarios import faults as kind

from ..c10d.distributed import Distributed
from ..processes.messages import Trouble
from ..processes.ranks import SIGKILL, Ranks
from ..processes.reach import Reach
from ..processes.shm import SharedMemory
from ..time.arrays import NOBODY, Action, Ints
from ..time.clock import NEVER, ticks

_IN_THE_MAIN_THREAD = (kind.Delay, kind.Hang, kind.Exit, kind.Error, kind.Skip, kind.Oom)


def outlasts_restart(fault: Fault) -> bool:
    """A restart mends no cable and enlarges no /dev/shm."""
    if isinstance(fault, kind.Partition):
        return fault.duration is None
    return isinstance(fault, kind.ShmQuota | kind.SlowLink)


class Effects:
    """The things that can be done to a job, from outside it or by its own code."""

    def __init__(
        self,
        ranks: Ranks,
        reach: Reach,
        shm: SharedMemory,
        distributed: Distributed,
        on_stall: Callable[[Ints], None],
    ) -> None:
        self._ranks = ranks
        self._reach = reach
        self._shm = shm
        self._distributed = distributed
        self._on_stall = on_stall

    def needs_main_thread(self, fault: Fault) -> bool:
        """Whether it is the script's own doing, and so cannot happen inside a call."""
        if isinstance(fault, kind.CudaError):
            return fault.kind != "illegal_access" or not self._distributed.uses_nccl
        return isinstance(fault, _IN_THE_MAIN_THREAD)

    def apply(self, fault: Fault, hit: Ints, island: int | Ints, skip: Action | None) -> Ints:
        """Returns the ranks whose main thread goes on.

        `island` is where a partition leaves the ranks, and `skip` takes them past their step.
        """
        ranks, reach, distributed = self._ranks, self._reach, self._distributed
        now = ranks.clock.now
        duration = getattr(fault, "duration", None)
        until = NEVER if duration is None else now + ticks(duration)
        if isinstance(fault, kind.Delay | kind.Hang | kind.Freeze):
            self._on_stall(hit)
        match fault:
            case kind.Delay() | kind.Hang():
                due = ranks.wake.due[hit]
                work_left = np.where(due < NEVER, due - now, 0) * (until < NEVER)
                ranks.held[hit] = True
                ranks.wake.set(hit, until + work_left)
                return NOBODY
            case kind.Freeze():
                ranks.freeze(hit, until)
            case kind.Kill():
                ranks.failed[hit] = True
                return ranks.end(hit, "killed", SIGKILL)
            case kind.Exit():
                ranks.failed[hit] = True
                return ranks.leave(hit, "exited", fault.code)
            case kind.Skip():
                return skip(hit) if skip else hit
            case kind.CudaError() if not self.needs_main_thread(fault):
                distributed.streams.doomed[hit] = reach.disturbed = True
            case kind.Error() | kind.Oom() | kind.CudaError():
                return ranks.throw(hit, self._exception(fault))
            case kind.KernelHang():
                distributed.streams.hung[hit] = reach.disturbed = True
            case kind.WatchdogStall():
                distributed.watchdog.stall(hit)
            case kind.ShmQuota():
                self._shm.limit(hit, fault.size)
            case kind.Partition():
                reach.network.partition(hit, island, until)
            case kind.SlowLink():
                reach.network.throttle(hit, fault.bandwidth)
            case kind.StoreLoss():
                distributed.store.lose(hit)
            case kind.StoreStall():
                distributed.store.stall(hit, until)
        return hit

    def _exception(self, fault: Fault) -> Trouble:
        message = self._ranks.journal.message
        if isinstance(fault, kind.Oom):
            return Trouble("oom", message("oom", size="2.00 GiB"), own=True)
        if not isinstance(fault, kind.CudaError):
            return Trouble("user_error", message("injected_error"), own=True)
        if fault.kind == "unhandled":
            return Trouble("cuda_error", message("unhandled_cuda_error"), own=True)
        return Trouble("cuda_error", message("cuda_error", error=CUDA_ERRORS[fault.kind]), own=True)
