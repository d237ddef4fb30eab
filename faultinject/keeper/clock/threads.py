"""Finds out from /proc whether every thread of a job is blocked, and in which system call.

This runs before each jump, so it keeps its files open, and reads little of a process that has not
run since the last time.
"""

import contextlib
import os
import time
from collections.abc import Iterator

_RUNNING = b"running\n"
#: Stopped by a signal or by a debugger, or dead and not yet reaped.
_INERT = (b"T", b"t", b"Z", b"X")
_PF_IO_WORKER = 0x10


class JobThread:
    """One thread, as /proc last showed it."""

    def __init__(self, pid: int, tid: int) -> None:
        self.pid, self.tid = pid, tid
        self.state = b"R"
        #: The number of the system call that it is in, its six arguments, and two registers.
        self.syscall = _RUNNING
        self.cpu_ticks = 0
        #: The kernel's own, for io_uring. /proc shows it in the call of the thread that caused it.
        self.is_io_worker = False
        self._files: dict[str, int] = {}

    @property
    def is_inert(self) -> bool:
        return self.state in _INERT

    @property
    def is_on_disk(self) -> bool:
        return self.state == b"D"

    def is_running(self) -> bool:
        """Unlike its state, this is true of a thread that lost the CPU on its way to sleep."""
        if self.state != b"Z":
            self.syscall = self._read("syscall")
        return self.state != b"Z" and self.syscall == _RUNNING

    def read_state(self) -> None:
        fields = self._read("stat").rpartition(b") ")[2].split(maxsplit=13)
        self.state, self.cpu_ticks = fields[0], int(fields[11]) + int(fields[12])
        self.is_io_worker = bool(int(fields[6]) & _PF_IO_WORKER)

    def children(self) -> Iterator[int]:
        return map(int, self._read("children").split())

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def _read(self, name: str) -> bytes:
        if name not in self._files:
            self._files[name] = os.open(f"/proc/{self.pid}/task/{self.tid}/{name}", os.O_RDONLY)
        return os.pread(self._files[name], 1 << 14, 0)


class JobProcess:
    """One process, and its threads."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.threads: dict[int, JobThread] = {}
        #: The CPU time that it had used when this look began, and at the last that found it idle.
        self.cpu = self.idle_cpu = -1

    @property
    def has_run(self) -> bool:
        return self.cpu != self.idle_cpu

    def read_cpu(self) -> int:
        return time.clock_gettime_ns(~self.pid << 3 | 2)  # As clock_getcpuclockid has it.

    def list_threads(self) -> None:
        listed = set(map(int, os.listdir(f"/proc/{self.pid}/task")))
        for tid in self.threads.keys() - listed:
            self.threads.pop(tid).close()
        for tid in listed - self.threads.keys():
            self.threads[tid] = JobThread(self.pid, tid)

    def close(self) -> None:
        while self.threads:
            self.threads.popitem()[1].close()


class JobChanged(Exception):
    """A process or a thread came or went during a look, which has to be begun again."""


class ProcessTree:
    """All that descends from this process.

    A look is `begin`, `first_busy`, whatever else there is to check, and `has_stood_still`. Threads
    are read one after another, so one could wake another that was read before it. It would have
    used CPU time to do so.
    """

    def __init__(self) -> None:
        self.processes: dict[int, JobProcess] = {}
        #: Counts the processes that have come or gone.
        self.changes = 0
        self._own = JobThread(os.getpid(), os.getpid())

    def threads(self) -> Iterator[JobThread]:
        for process in self.processes.values():
            yield from process.threads.values()

    def thread(self, pid: int, tid: int) -> JobThread | None:
        process = self.processes.get(pid)
        return process.threads.get(tid) if process else None

    def begin(self) -> None:
        unread = [*self.processes, *(p for p in self._own.children() if p not in self.processes)]
        while unread:
            pid = unread.pop()
            if pid not in self.processes:
                self.processes[pid] = JobProcess(pid)
                self.changes += 1
            try:
                children = self._read(self.processes[pid])
            except OSError:
                self._forget(pid)
                raise JobChanged from None
            unread += (child for child in children if child not in self.processes)

    def first_busy(self, last: set[int]) -> JobThread | None:
        """A thread that runs or waits for a disk. Those whose ids are in `last` come last."""
        for thread in sorted(self.threads(), key=lambda each: each.tid in last):
            if self.is_busy(thread):
                return thread
        return None

    def is_busy(self, thread: JobThread) -> bool:
        try:
            return thread.is_on_disk or thread.is_running()
        except PermissionError:
            return not thread.is_inert  # A setuid program may be waiting for anything.
        except OSError:
            raise JobChanged from None

    def has_stood_still(self) -> bool:
        with contextlib.suppress(OSError):
            return all(each.read_cpu() == each.cpu for each in self.processes.values())
        return False

    def note_idle(self) -> None:
        for process in self.processes.values():
            process.idle_cpu = process.cpu

    def _read(self, process: JobProcess) -> list[int]:
        """Returns its children, unless it cannot have any new ones."""
        process.cpu = process.read_cpu()
        if not process.has_run:
            return []
        process.list_threads()
        children: list[int] = []
        for thread in process.threads.values():
            was_dead = thread.state == b"Z"
            thread.read_state()
            children += thread.children()
            self.changes += thread.state == b"Z" and not was_dead
        return children

    def _forget(self, pid: int) -> None:
        """If only one of its threads has gone, it is read afresh in the next look."""
        self.processes[pid].close()
        if not os.path.exists(f"/proc/{pid}"):
            del self.processes[pid]
            self.changes += 1
        # Any of the others may have adopted its children.
        for process in self.processes.values():
            process.idle_cpu = -1
