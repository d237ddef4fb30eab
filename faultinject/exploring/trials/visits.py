"""Reads the surveys of a run: each time that a rank came to a place where a fault could strike."""

import json
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...evidence.process import Process
from ...evidence.stacks import Frame, frames, own_frames, users_frame, without_hangsim

STEP = "optimizer_step"
WRITES = ("checkpoint", "file")

#: What every call passes through, and so tells none from another.
_PLUMBING = ("distributed_c10d", "c10d_logger", "_ops", "overrides", "serialization", "optimizer")
#: Values under which NCCL's watchdog ends no process.
_NO_HANDLING = ("ASYNC_ERROR_HANDLING=0", "ASYNC_ERROR_HANDLING=2", "BLOCKING_WAIT=1")


@dataclass(frozen=True)
class Site:
    """A call, and the lines that led to it."""

    #: A fault's `at`, or `optimizer_step`.
    at: str
    #: The same, but `open`, `create`, `rename`, `remove` or `link` for a file.
    op: str
    #: In the user's own files, innermost first.
    lines: tuple[Frame, ...]
    #: The innermost line of a framework, or else of torch, that the user's led to.
    within: Frame | None

    @property
    def where(self) -> str:
        return named(self.lines[0] if self.lines else self.within)


@dataclass(frozen=True)
class Visit:
    """One pass of a rank through a site."""

    site: Site
    #: As a fault would count it.
    nth: int
    #: How many optimizer steps the process had done by then.
    steps: int
    time: float = field(compare=False)
    is_on_main_thread: bool = field(compare=False)


class FileRead(NamedTuple):
    """A file that a rank opened for reading."""

    path: str
    time: float
    user: Frame | None


class StepSetting(NamedTuple):
    """How an optimizer stood before a step."""

    rates: list[float]
    has_state: bool


@dataclass(eq=False)
class Trace:
    """All that the survey of one process holds."""

    process: Process
    visits: list[Visit] = field(default_factory=list)
    reads: list[FileRead] = field(default_factory=list)
    #: The files that it made or changed, each with when it began to.
    written: list[tuple[float, str]] = field(default_factory=list)
    #: The files that it renamed: from where, and to where.
    moves: list[tuple[str, str]] = field(default_factory=list)
    #: One for each optimizer step.
    settings: list[StepSetting] = field(default_factory=list)
    #: The installed modules that it imported, in order.
    modules: list[str] = field(default_factory=list)
    #: Its handler of SIGTERM, if it has set one in Python.
    handler: Frame | None = None
    #: The installed package that this handler belongs to, or "" if it is the job's own.
    handler_package: str = ""
    store_port: str | None = None

    @property
    def steps(self) -> int:
        return self.visits[-1].steps if self.visits else 0

    @property
    def collectives(self) -> list[Visit]:
        ops = {call.op for call in self.process.calls.values() if call.is_collective}
        return [each for each in self.visits if each.site.at in ops]

    @property
    def ignored_timeouts(self) -> str:
        """The variables, if any, under which a timeout of NCCL's does not end it."""
        given = (f"{name}={value}" for name, value in self.process.member.variables.items())
        return " and ".join(each for each in given if each.endswith(_NO_HANDLING))

    def where(self, stack: list[Frame]) -> str | None:
        frame = users_frame(stack, self.process.python.folders)
        return frame and named(frame)


#: Of one attempt, by rank.
Traces = dict[int, Trace]


def named(frame: Frame | None) -> str:
    return f"{frame.place} in {frame.function}" if frame else "an unknown line"


def read_trace(folder: Path, process: Process) -> Trace:
    trace, folders = Trace(process), process.python.folders
    stacks: dict[int, tuple[tuple[Frame, ...], Frame | None]] = {}
    counts: Counter[str] = Counter()
    file_op, setting = "", StepSetting([], True)
    for event in _events(folder / f"{process.python.pid}.jsonl"):
        match event["event"]:
            case "stack":
                stack = without_hangsim(frames(event["stack"]), folders)
                own = tuple(own_frames(stack, folders))
                inner = stack[: stack.index(own[0])] if own else stack
                torchs = (it for it in inner if "/torch/" in it.file and not _is_plumbing(it))
                stacks[event["number"]] = own, users_frame(inner, folders) or next(torchs, None)
            case "file":
                file_op = event["op"]
                trace.written.append((event["time"], event["path"]))
                if event["source"]:
                    trace.moves.append((event["source"], event["path"]))
            case "setting":
                setting = StepSetting(event["rates"], event["has_state"])
            case "visit":
                counts[at := event["at"]] += 1
                site = Site(at, file_op if at == "file" else at, *stacks[event["stack"]])
                visit = Visit(
                    site, counts[at], counts[STEP], event["time"], event["on_main_thread"]
                )
                trace.visits.append(visit)
                trace.settings += [setting] * (at == STEP)
            case "read":
                lines, within = stacks[event["stack"]]
                trace.reads.append(FileRead(event["path"], event["time"], (*lines, within)[0]))
            case "modules":
                trace.modules += event["names"]
            case "port":
                trace.store_port = event["port"]
            case "handler":
                trace.handler, trace.handler_package = Frame(*event["frame"]), event["package"]
    saves = (call for call in process.calls.values() if call.op == "checkpoint" and call.key)
    trace.written += ((call.began, os.path.abspath(call.key)) for call in saves)
    trace.written.sort()
    return trace


def _is_plumbing(frame: Frame) -> bool:
    return Path(frame.file).stem in _PLUMBING


def _events(path: Path) -> list[dict[str, Any]]:
    """A process that is killed may leave half a line."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return list(map(json.loads, lines))
