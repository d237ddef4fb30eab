"""Decides whether a job is idle: whether only the passing of time can make anything happen."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

from .channels import Channels
from .deadlines import TimedWait
from .syscalls import blockage
from .threads import JobChanged, JobThread, ProcessTree


class Hold(NamedTuple):
    """Why the clock cannot jump."""

    kind: Literal["running", "disk", "outside", "timer", "traffic", "change"]
    thread: JobThread | None = None
    #: What it waits for, or what is being sent.
    detail: str = ""


class IdleCheck:
    """Looks at a job's threads, at what each waits for, and at its connections."""

    def __init__(self) -> None:
        self.tree = ProcessTree()
        #: Where each thread waited at the last look that found the job idle, by its id.
        self.places: dict[int, Hashable] = {}
        self._channels = Channels(lambda: self.tree.processes)
        self._suspects: list[JobThread] = []

    def suspect(self, wait: TimedWait) -> None:
        """Its thread has been woken. Looking there first saves a whole look that would fail."""
        if thread := self.tree.thread(wait.pid, wait.tid):
            self._suspects.append(thread)

    def busy_suspect(self) -> Hold | None:
        try:
            while self._suspects:
                thread = self._suspects[-1]
                if self.tree.thread(thread.pid, thread.tid) is thread and thread.is_running():
                    thread.read_state()
                    return Hold("running", thread)
                self._suspects.pop()
        except OSError:
            self._suspects.clear()
        return None

    def begin(self) -> Hold | None:
        """The waits that `hold` is given must be read after this."""
        try:
            self.tree.begin()
        except JobChanged:
            return Hold("change")
        return None

    def hold(self, waits: list[TimedWait], watchers: set[int]) -> Hold | None:
        # Bytes that arrive after this wake a thread, which is then seen to run.
        traffic = self._channels.traffic()
        try:
            if thread := self.tree.first_busy(last=watchers):
                self._suspects += [] if thread.tid in watchers else [thread]
                return Hold("disk" if thread.is_on_disk else "running", thread)
            timed = {each.tid: each for each in waits if not each.signal}
            found = self._outside(timed)
        except (JobChanged, OSError):
            return Hold("change")
        if not self.tree.has_stood_still():
            return Hold("change")
        if found is None:
            self.tree.note_idle()
        return found or (Hold("traffic", detail=traffic) if traffic else None)

    def _outside(self, timed: dict[int, TimedWait]) -> Hold | None:
        places = {}
        for process in self.tree.processes.values():
            for thread in process.threads.values():
                # Whoever waits for an io_uring worker holds the clock by that wait.
                if thread.is_inert or thread.is_io_worker:
                    continue
                if not process.has_run and thread.tid in self.places:
                    places[thread.tid] = self.places[thread.tid]
                    continue
                wait = timed.get(thread.tid)
                if found := self._awaited_by(thread, is_timed=wait is not None):
                    return found
                number, *_, stack, _ = thread.syscall.split()
                places[thread.tid] = thread.pid, number, stack, wait and wait.length.bit_length()
        self.places = places
        return None

    def _awaited_by(self, thread: JobThread, is_timed: bool) -> Hold | None:
        pid = thread.pid
        blocked = blockage(pid, thread.syscall)
        if blocked is None:
            return Hold("outside", thread, f"system call {thread.syscall.split()[0].decode()}")
        if blocked.lock is not None and (lock := self._channels.outer_lock(pid, blocked.lock)):
            return Hold("outside", thread, lock)
        for fd in blocked.descriptors:
            if way_out := self._channels.way_out(pid, fd):
                return Hold("outside", thread, way_out)
        return Hold("timer", thread) if blocked.has_timeout and not is_timed else None
