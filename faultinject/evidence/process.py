"""One process of a job, as its record shows it."""

import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hangsim.diagnosis import Fate

from .calls import CallHistory, RecordedCall
from .failures import ErrorHistory, RecordedError
from .faults import StrikeHistory
from .lifetime import Lifetime
from .stacks import CodeFolders, Frame, frames, parse_dump
from .timers import AskedTimeout, PythonThread

_SIGKILL = 9
_NO_FOLDERS = CodeFolders("", "")


@dataclass(frozen=True)
class Interpreter:
    """The Python that a rank runs in: which process of which host it is, and who started it."""

    host: str = ""
    pid: int = 0
    parent: int = 0
    main_thread: int = 0
    under_torchrun: bool = False
    folders: CodeFolders = _NO_FOLDERS


@dataclass
class Membership:
    """A process's place in the job, and what it gave `init_process_group`."""

    rank: int = 0
    world_size: int = 0
    #: Its version. None if it never called init.
    torch: str | None = None
    #: The string, as scenarios spell it.
    backend: str = "undefined"
    is_eager: bool = False
    hosts_store: bool = False
    #: Those that configure torch.distributed, as init found them.
    variables: dict[str, str] = field(default_factory=dict)
    #: The ranks whose launcher this is, if it is one.
    stands_for: list[int] | None = None


@dataclass(eq=False)
class Process:
    """A worker, in torchrun's word: one attempt of one rank. Each event goes to the part for it."""

    #: The path of its files, less their suffix.
    stem: Path
    python: Interpreter = field(default_factory=Interpreter)
    member: Membership = field(default_factory=Membership)
    life: Lifetime = field(default_factory=Lifetime)
    history: CallHistory = field(default_factory=CallHistory)
    failures: ErrorHistory = field(default_factory=ErrorHistory)
    faults: StrikeHistory = field(default_factory=StrikeHistory)
    #: Of the main thread, with when each was taken.
    stacks: list[tuple[float, list[Frame]]] = field(default_factory=list)
    #: By the kernel's id. Taken at the job's first error, and when it is stopped.
    threads: dict[int, PythonThread] = field(default_factory=dict)
    timeouts: list[AskedTimeout] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def rank(self) -> int:
        return self.member.rank

    @property
    def calls(self) -> dict[int, RecordedCall]:
        return self.history.calls

    @property
    def errors(self) -> list[RecordedError]:
        return self.failures.errors

    @property
    def workers(self) -> list[list[Frame]]:
        """The stacks of the processes that it started and that did not finish, as last taken."""
        folder = self.stem.parent.with_name("workers") / self.stem.name
        return [read_worker_dump(path) for path in sorted(folder.glob("*.[0-9]*"))]

    @property
    def log(self) -> Path:
        return self.stem.with_name(f"{self.stem.name}.log")

    @property
    def fate(self) -> Fate:
        return self.life.fate(self.failures.fatal)

    @property
    def ending(self) -> str:
        """How it ended, as said of it."""
        number = -(self.life.exit_code or 0)
        if self.fate == "killed" and number not in (0, _SIGKILL):
            return f"was killed by signal {number} ({signal.strsignal(number)})"
        endings = {"completed": "finished", "aborted": "aborted", "killed": "was killed"}
        return endings.get(self.fate, f"exited with code {self.life.exit_code}")

    def take(self, event: str, time: float, **fields: Any) -> None:
        """Takes in one event, from the process's own journal or from a witness's."""
        match event:
            case "start":
                self.life.started = time
                self.member = Membership(fields.pop("rank"), fields.pop("world_size"))
                folders = CodeFolders(fields.pop("stdlib"), fields.pop("package"))
                self.python = Interpreter(**fields, folders=folders)
            case "rank" | "init" | "store":
                vars(self.member).update(fields)
            case "stand_in":
                self.member.stands_for = fields["ranks"]
            case "ready" | "leaving" | "quit" | "idle" | "signalled" | "reaped" | "gone":
                self.life.take(event, time, fields)
            case "name" | "group" | "timeout" | "limit" | "site":
                self.history.take(event, time, fields, self.rank)
            case "error" | "unwinding" | "woken":
                self.failures.take(event, time, fields)
            case "fault" | "impossible" | "deferred" | "severed" | "frozen" | "gil_held":
                self.faults.take(event, time, fields)
            case "threads":
                found = fields["threads"]
                self.threads = {tid: PythonThread(name, frames(at)) for tid, name, at in found}
            case "asked":
                asked = AskedTimeout(fields["name"], fields["value_s"], frames(fields["stack"]))
                self.timeouts.append(asked)
            case "note":
                self.notes.append(fields["text"])
        if event in ("fault", "stack") and "stack" in fields and "in_worker" not in fields:
            self.stacks.append((time, frames(fields["stack"])))

    def read_calls(self) -> None:
        self.history.read(self.stem.with_name(f"{self.stem.name}.calls"))

    def conclude(self, cutoff: float) -> None:
        """Forgets what ending the job did to the process, and fills in what no hook saw."""
        self.failures.forget_after(cutoff, self.life.ended)
        self.faults.forget_after(cutoff)
        self.history.forget_after(cutoff)
        self.life.forget_after(cutoff, has_raised=bool(self.failures.fatal))


def read_worker_dump(path: Path) -> list[Frame]:
    """A worker that finishes takes its file away."""
    try:
        return parse_dump(path.read_text(errors="replace"), 0)
    except FileNotFoundError:
        return []
