"""Does for a trial what a cluster's scheduler would: starts it, runs it again, gives up on it."""

import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...evidence.reading import JobEvidence
from ...keeper.forks import python_arguments
from ...keeper.process import Spawn
from ...protocol.record import State
from ...supervisor.launchers import Command, LaunchSite, Order
from .visits import STEP

#: Why a trial was stopped, if its own clock ran out.
OUT_OF_PATIENCE = "silence"


class CalledOff(Exception):
    """The search has no more use for this trial."""


@dataclass
class TrialCommand(Command):
    """The user's command, as a fork of a warm keeper if it is a program of this Python's."""

    #: For its temporary files. Launchers leave some there, and so do ranks that are killed.
    tmp: Path

    def spawns(self, site: LaunchSite) -> list[Spawn]:
        env = {**site.env, "TMPDIR": str(self.tmp)}
        if site.is_warm and (arguments := python_arguments(self.command, site.cwd)):
            return [Spawn(["python", *arguments], env, site.cwd, warm=True)]
        return [Spawn(list(self.command), env, site.cwd)]

    def react(self, evidence: JobEvidence) -> list[Order]:
        """When a job's command has failed, a scheduler ends what is left of it."""
        if not all(each.exit_code for each in evidence.spawned.values()):
            return []
        return [(process.python.pid, signal.SIGKILL) for process in evidence.living]


@dataclass
class TrialScheduler:
    """Waits for a job while it makes progress, and for `patience_s` of its own time after that."""

    reruns: bool
    patience_s: float
    called_off: threading.Event | None = None
    _due: float = field(default=0.0, init=False)

    def reason_to_stop(self, evidence: JobEvidence) -> str | None:
        if self.called_off and self.called_off.is_set():
            raise CalledOff
        self._due = self._due or evidence.clock.time() + self.patience_s
        if not evidence.clock.is_past(self._due):
            return None
        evidence.read_calls()
        self._due = max(_progress(evidence), default=0.0) + self.patience_s
        return OUT_OF_PATIENCE if evidence.clock.is_past(self._due) else None

    def requeues(self, evidence: JobEvidence) -> bool:
        codes = [each.exit_code for each in evidence.spawned.values()]
        return self.reruns and len(codes) == 1 and bool(codes[0])


def _progress(evidence: JobEvidence) -> Iterator[float]:
    """In a job that trains, a loop of collectives may get nowhere. In any other it is the work."""
    processes = evidence.processes.values()
    done = [it for each in processes for it in each.calls.values() if it.state == State.DONE]
    steps = [call for call in done if call.op == STEP]
    yield from (call.began for call in steps or (each for each in done if each.is_collective))
    for process in processes:
        yield process.life.started
        yield from (time for time, _, _ in process.faults.struck[:1])
