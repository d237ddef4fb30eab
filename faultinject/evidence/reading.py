"""Reads a run directory while the job writes to it."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..protocol.clock import JobClock
from .ledger import Ledger
from .numbering import restore_numbers
from .process import Process
from .stacks import parse_dump
from .timers import ClockReading

#: The processes of one attempt, by rank.
Attempt = dict[int, Process]


@dataclass
class Spawned:
    """A process that a keeper started: a command, a launcher or a rank."""

    host: str
    pid: int
    node: int
    log: Path
    exit_code: int | None = None
    ended: float | None = None


@dataclass
class JobEvidence:
    """All that the ranks, launchers and keepers of one job have recorded so far."""

    folder: Path
    clock: JobClock = field(default_factory=JobClock)
    #: By host and pid.
    processes: dict[tuple[str, int], Process] = field(default_factory=dict)
    spawned: dict[tuple[str, int], Spawned] = field(default_factory=dict)
    #: When, and why, a supervisor stopped the job before it ended.
    stopped: tuple[float, str] | None = None
    #: When the scheduler's time limit or a launcher's wait ended the job, and in what words.
    cancelled: tuple[float, str] | None = None
    #: When each host's keeper began to end what was left, and the hosts where it has.
    closing: dict[str, float] = field(default_factory=dict)
    closed: set[str] = field(default_factory=set)
    #: How a fast-forwarded job stood when it ended, or was stopped.
    last_reading: ClockReading | None = None
    #: By rank, the optimizer steps that its last weights have had. Only in a surveyed job.
    steps_kept: dict[int, int] = field(default_factory=dict)
    _offsets: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    _by_stem: dict[str, Process] = field(default_factory=dict)

    @property
    def origin(self) -> float | None:
        """When all ranks were ready, or the first came to init."""
        path = self.folder / "origin"
        return float(os.readlink(path)) if path.is_symlink() else None

    @property
    def living(self) -> list[Process]:
        return [process for process in self.processes.values() if process.life.ended is None]

    def poll(self) -> None:
        # Witnesses first: whatever they say has ended has then written all its own events.
        witnessed = [
            json.loads(line)
            for _, text in self._growth("hosts", ".jsonl")
            for line in text.splitlines()
        ]
        for stem, text in self._growth("ranks", ".jsonl"):
            process = self._by_stem.setdefault(stem, Process(self.folder / "ranks" / stem))
            for line in text.splitlines():
                process.take(**json.loads(line))
            self.processes[process.python.host, process.python.pid] = process
        for stem, text in self._growth("ranks", ".log", only=set(self._by_stem)):
            self._by_stem[stem].failures.take_output(text, self.clock.time())
        for event in sorted(witnessed, key=lambda event: event["time"]):
            self._witness(**event)

    def read_calls(self) -> None:
        for process in self.processes.values():
            process.read_calls()

    def conclude(self) -> None:
        """The last reading, once the keeper has closed."""
        self.poll()
        self.read_calls()
        for process in self.processes.values():
            cutoff = self.closing.get(process.python.host, self.clock.time())
            cutoff = min(cutoff, self.stopped[0]) if self.stopped else cutoff
            if stack := parse_dump(self.dump_of(process), process.python.main_thread):
                dumped = process.life.signals[0][0] if process.life.signals else cutoff
                process.stacks.append((min(dumped, cutoff), stack))
            process.conclude(cutoff)
        for attempt in self.attempts():
            restore_numbers(attempt)
            Ledger(attempt).settle()

    def dump_of(self, process: Process) -> str:
        return process.stem.with_name(f"{process.stem.name}.stacks").read_text(errors="replace")

    def attempts(self) -> list[Attempt]:
        """A new attempt begins when a rank gets another process."""
        everyone = sorted(self.processes.values(), key=lambda process: process.life.started)
        parents = {(process.python.host, process.python.parent) for process in everyone}
        latest = {process.rank: process for process in everyone if not process.member.stands_for}
        attempts: list[Attempt] = [{}]
        for process in everyone:
            parent = self.processes.get((process.python.host, process.python.parent))
            # It had a rank's variables and never called init: a launcher, or a rank's own child.
            is_helper = process.member.torch is None and (
                (process.python.host, process.python.pid) in parents
                or (parent is not None and parent.member.torch is not None)
                or (process.life.exit_code == 0 and latest.get(process.rank) is not process)
            )
            if not (process.member.stands_for or (is_helper and not process.faults.struck)):
                # Nodes restart one by one, so each rank fills the attempts in its own time.
                free = [attempt for attempt in attempts if process.rank not in attempt]
                if not free:
                    attempts.append({})
                (free or attempts[-1:])[0][process.rank] = process
        for process in everyone:
            for rank in process.member.stands_for or ():
                attempts[0].setdefault(rank, process)
        return attempts

    def _witness(self, event: str, time: float, host: str, pid: int = 0, **fields: Any) -> None:
        match event:
            case "stopped":
                self.stopped = self.stopped or (time, fields["reason"])
            case "cancelled":
                self.cancelled = self.cancelled or (time, fields["message"])
            case "clock":
                self.last_reading = self.last_reading or ClockReading.of(**fields)
            case "closing":
                self.closing[host] = time
            case "closed":
                self.closed.add(host)
            case "spawned":
                log = self.folder / "hosts" / f"{host}-{pid}.log"
                self.spawned[host, pid] = Spawned(host, pid, fields["node"], log)
            case _:
                if event == "reaped" and (spawned := self.spawned.get((host, pid))):
                    spawned.ended, spawned.exit_code = time, fields["code"]
                if process := self.processes.get((host, pid)):
                    process.take(event, time, **fields)

    def _growth(
        self, subfolder: str, suffix: str, only: set[str] | None = None
    ) -> list[tuple[str, str]]:
        """The whole lines that each file has gained, by the file's stem."""
        grown = []
        for entry in os.scandir(self.folder / subfolder):
            stem = entry.name.removesuffix(suffix)
            if stem == entry.name or (only is not None and stem not in only):
                continue
            if entry.stat().st_size > self._offsets[entry.path]:
                with open(entry.path, "rb") as file:
                    file.seek(self._offsets[entry.path])
                    data = file.read()
                whole = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
                self._offsets[entry.path] += len(whole)
                if whole:
                    grown.append((stem, whole.decode(errors="replace")))
        return grown
