"""Finds a rank's launcher and node among the job's processes, and signals or kills them."""

import contextlib
import os
import signal
from collections.abc import Callable, Container, Iterable

import psutil

from ..protocol.clock import JobClock


class Nodes:
    """A node is a launcher and all that it started, or the ranks that the keeper started as one."""

    def __init__(self, ranks: Container[int], record: Callable[..., None], clock: JobClock) -> None:
        #: The node of each process that the keeper started.
        self.spawned: dict[int, int] = {}
        #: When the grace of a preemption ends, and who is then killed.
        self.graces: list[tuple[float, list[psutil.Process]]] = []
        self._ranks = ranks
        self._record = record
        self._clock = clock
        self._preempted: set[tuple[int, psutil.Process]] = set()

    def preempt(self, pid: int, index: int, number: int, grace_s: float | None, to: str) -> None:
        """A node gets a fault's signal once, however many of its ranks ask for it."""
        rank = psutil.Process(pid)
        launcher = _launcher(rank)
        if to == "launcher" and launcher is None:
            raise ProcessLookupError("the rank has no launcher")
        doomed = [rank] if to == "rank" else self._roots(rank)
        if to != "rank" and (index, doomed[0]) in self._preempted:
            return
        self._preempted.add((index, doomed[0]))
        # Found now: a launcher that the signal ends no longer leads to its ranks.
        everyone = _with_offspring(doomed)
        if grace_s is not None:
            self.graces.append((self._clock.time() + grace_s, everyone))
        ranks = [each for each in everyone if to == "all" and each.pid in self._ranks]
        if launcher and to != "rank":
            message = f"The launcher received {signal.Signals(number).name}."
            self._record("cancelled", launcher.pid, message=message)
            # Or their fate would depend on whether the launcher passes it on before they are gone.
            for each in ranks:
                self._record("signalled", each.pid, signal=number)
        for target in dict.fromkeys(doomed + ranks):
            with contextlib.suppress(psutil.Error):
                target.rlimit(psutil.RLIMIT_CORE, (0, 0))
                target.send_signal(number)

    def lose(self, pid: int) -> None:
        _kill(self._roots(psutil.Process(pid)))

    def end_graces(self) -> None:
        for grace in [each for each in self.graces if self._clock.is_past(each[0])]:
            self.graces.remove(grace)
            _kill(grace[1])

    def _roots(self, rank: psutil.Process) -> list[psutil.Process]:
        if launcher := _launcher(rank):
            return [launcher]
        node = self.spawned.get(rank.pid)
        beside = psutil.Process().children() if node is not None else [rank]
        alike = (each for each in beside if self.spawned.get(each.pid) == node)
        return sorted(alike, key=lambda each: each.pid)


def _launcher(rank: psutil.Process) -> psutil.Process | None:
    """The nearest Python above the rank, or with none the shell that started it."""
    above = []
    for parent in rank.parents():
        if parent.pid == os.getpid():
            break
        above.append(parent)
    pythons = [each for each in above if "python" in os.path.basename(each.exe())]
    return next(iter(pythons + above), None)


def _with_offspring(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += [process, *process.children(recursive=True)]
    return found


def _kill(processes: list[psutil.Process]) -> None:
    """All are stopped first, so that none lives to see another die."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in _with_offspring(processes):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
