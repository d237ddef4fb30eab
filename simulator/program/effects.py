"""What each fault does to the parts of the model. None names an outcome."""

from collections.abc import Callable

import numpy as np

from hangsim.diagnosis.catalogue.messages import CUDA_ERRORS
from hangsim.scenarios import Fault
from hangsim.scenarios import faults as kind
from hangsim.scenarios.steps import Checkpoint, Spread

from ..c10d.distributed import Distributed
from ..launchers.launcher import Launcher
from ..launchers.monitors import Heartbeats
from ..processes.messages import Trouble
from ..processes.ranks import SIGABRT, SIGKILL, Ranks
from ..processes.reach import Reach
from ..processes.shm import SharedMemory
from ..time.arrays import NOBODY, Action, Ints
from ..time.clock import NEVER, Phase, ticks

_WAITS = (kind.Delay, kind.Hang, kind.HoldGil, kind.StorageStall)
_IN_THE_MAIN_THREAD = (
    *_WAITS,
    kind.Exit,
    kind.Error,
    kind.Skip,
    kind.Oom,
    kind.Nan,
    kind.StorageFault,
)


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
        launcher: Launcher,
        heartbeats: Heartbeats,
        on_stall: Callable[[Ints], None],
    ) -> None:
        self._ranks = ranks
        self._reach = reach
        self._shm = shm
        self._distributed = distributed
        self._launcher = launcher
        self._heartbeats = heartbeats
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
        if isinstance(fault, (*_WAITS, kind.Freeze)):
            self._on_stall(hit)
        if isinstance(fault, kind.HoldGil):
            self._heartbeats.hold_gil(hit, until)
            distributed.watchdog.hold_gil(hit, until)
        match fault:
            case kind.Delay() | kind.Hang() | kind.HoldGil() | kind.StorageStall():
                due = ranks.wake.due[hit]
                work_left = np.where(due < NEVER, due - now, 0) * (until < NEVER)
                ranks.held[hit] = True
                ranks.wake.set(hit, until + work_left)
                return NOBODY
            case kind.Freeze():
                ranks.freeze(hit, until)
            case kind.Kill():
                self._kill(hit)
                return NOBODY
            case kind.TornWrite():
                return self._tear(hit, fault.fraction)
            case kind.NodeLoss():
                self._launcher.lose(self._launcher.nodes_of(hit))
                self._kill(self._launcher.ranks_on(self._launcher.nodes_of(hit)))
                return NOBODY
            case kind.Signal():
                return self._preempt(hit, fault)
            case kind.Exit():
                ranks.failed[hit] = True
                return ranks.leave(hit, "exited", fault.code)
            case kind.Skip():
                return skip(hit) if skip else hit
            case kind.CudaError() if not self.needs_main_thread(fault):
                distributed.streams.doomed[hit] = reach.disturbed = True
            case kind.Error() | kind.Oom() | kind.CudaError() | kind.DiskFull():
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

    def _kill(self, hit: Ints, exit_code: int = SIGKILL) -> None:
        self._ranks.failed[hit[self._ranks.remaining[hit]]] = True
        self._ranks.end(hit, "aborted" if exit_code == SIGABRT else "killed", exit_code)

    def _tear(self, hit: Ints, fraction: float) -> Ints:
        """The ranks are at a checkpoint, and die in it."""
        step = self._ranks.instruction_of(int(hit[0])).step
        assert isinstance(step, Checkpoint)
        takes_s = step.takes.median if isinstance(step.takes, Spread) else step.takes
        left = ticks(fraction * takes_s)
        self._ranks.wake.set(hit, self._ranks.clock.now + left + 1)
        self._ranks.later(hit, left, self._kill)
        return NOBODY

    def _preempt(self, hit: Ints, fault: kind.Signal) -> Ints:
        """A scenario's ranks handle no signal. A frozen one takes it when it thaws."""
        ranks, launcher, exit_code = self._ranks, self._launcher, -kind.SIGNALS[fault.name]
        nodes = launcher.nodes_of(hit)
        doomed = hit if fault.to == "rank" else launcher.ranks_on(nodes)
        if fault.grace is not None:
            due = ranks.clock.now + ticks(fault.grace)
            ranks.clock.at(due, Phase.CLOSE, lambda: self._kill(doomed))
        is_passed_on = fault.to != "rank" and launcher.take_signal(nodes, fault.name)
        if is_passed_on or (fault.to == "launcher" and launcher.has_agents):
            return hit
        if exit_code == SIGKILL:
            self._kill(doomed)
        elif fault.name == "INT":
            error = Trouble("user_error", ranks.journal.message("interrupt"), own=True)
            ranks.fail_soon(doomed, error)
        else:
            ranks.later(doomed, 0, lambda due: self._kill(due, exit_code))
        return NOBODY

    def _exception(self, fault: Fault) -> Trouble:
        message = self._ranks.journal.message
        if isinstance(fault, kind.Oom):
            return Trouble("oom", message("oom", size="2.00 GiB"), own=True)
        if isinstance(fault, kind.DiskFull):
            return Trouble("user_error", message("disk_full"), own=True)
        if not isinstance(fault, kind.CudaError):
            return Trouble("user_error", message("injected_error"), own=True)
        if fault.kind == "unhandled":
            return Trouble("cuda_error", message("unhandled_cuda_error"), own=True)
        return Trouble("cuda_error", message("cuda_error", error=CUDA_ERRORS[fault.kind]), own=True)
