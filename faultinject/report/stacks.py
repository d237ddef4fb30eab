"""The stacks that a Run shows: of each rank's main thread, its other threads and its workers."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pydantic import BaseModel, ConfigDict

from hangsim.scenarios import RankSet

from ..evidence.process import Process
from ..evidence.stacks import CodeFolders, Frame, users_frame, without_hangsim
from . import remarks
from .places import stack

_MOST_ROWS = 4
_MOST_THREADS = 3
_MOST_FRAMES = 8
_A_LIBRARYS = re.compile(r"^<|-packages/|/lib(64)?/python3\.\d+/")
#: Where, in the standard library, a thread or a worker waits to be given something to do.
_WAITS_FOR_WORK = ("wait", "select", "poll", "_worker", "_recv")


class ThreadStack(BaseModel):
    """Where another thread of a rank was, or a process that it had started."""

    model_config = ConfigDict(frozen=True)

    name: str
    """The thread's, or `worker`."""
    frames: tuple[str, ...]
    idle: bool
    """It only waited for work, outside the user's code."""


class StackRow(BaseModel):
    """Where ranks were when they were stopped from outside."""

    model_config = ConfigDict(frozen=True)

    ranks: RankSet
    last_collective: str | None
    frames: list[str]
    """Of the main thread, as `file:line in function`, innermost first."""
    threads: list[ThreadStack] = []


def rows(last_seen: Mapping[Process, float], end: float) -> list[StackRow]:
    """Ranks that were in the same places share a row."""
    alike: dict[tuple[str | None, tuple[str, ...], tuple[ThreadStack, ...]], list[int]]
    alike = defaultdict(list)
    for process, at in last_seen.items():
        lines = _lines(without_hangsim(stack(process, at), process.python.folders))
        threads = tuple(dict.fromkeys(_others(process)))
        alike[remarks.last_collective(process, end), lines, threads].append(process.rank)
    return [
        StackRow(ranks=RankSet(ranks), last_collective=last, frames=[*lines], threads=[*threads])
        for (last, lines, threads), ranks in sorted(alike.items(), key=lambda item: min(item[1]))
    ]


def reports(stacks: list[StackRow], culprits: RankSet) -> list[list[str]]:
    """For the culprits and then the victims: a heading, and their innermost frames."""
    found = []
    for row in sorted(stacks, key=lambda row: not row.ranks & culprits)[:_MOST_ROWS]:
        role = "culprit" if row.ranks & culprits else "victim" if culprits else "running"
        lines = [f"{row.ranks.label} ({role}); last collective: {row.last_collective or 'none'}"]
        lines += (f"  {frame}" for frame in _excerpt(row.frames))
        for thread in [each for each in row.threads if not each.idle][:_MOST_THREADS]:
            lines += [f"  {thread.name}:", *(f"    {it}" for it in _excerpt(thread.frames))]
        found.append(lines)
    return found


def _excerpt(frames: Sequence[str]) -> list[str]:
    """The innermost, and the user's own line if a library's frames would hide it."""
    own = next((at for at, frame in enumerate(frames) if not _A_LIBRARYS.search(frame)), 0)
    if own <= _MOST_FRAMES:
        return [*frames[: max(own + 1, _MOST_FRAMES)]]
    return [*frames[:_MOST_FRAMES], "...", frames[own]]


def _others(process: Process) -> Iterator[ThreadStack]:
    folders = process.python.folders
    # A forked worker has all its parent's frames beneath its own.
    workers = (
        ("worker", list(itertools.takewhile(lambda frame: frame.function != "_bootstrap", each)))
        for each in process.workers
    )
    threads = (
        (each.name, each.stack)
        for number, each in process.threads.items()
        if number != process.python.pid and not _is_hangsims(each.name, each.stack, folders)
    )
    for name, whole in (*workers, *threads):
        if frames := without_hangsim(whole, folders):
            waits = (
                whole[0].file.startswith(folders.stdlib) and whole[0].function in _WAITS_FOR_WORK
            )
            user = users_frame(frames, folders)
            is_idle = waits and (user is None or "-packages/" in user.file)
            yield ThreadStack(name=name, frames=_lines(frames), idle=is_idle)


def _is_hangsims(name: str, frames: list[Frame], folders: CodeFolders) -> bool:
    """Whether all that it runs, beside `threading`, is the agent."""
    own = without_hangsim(frames, folders)
    is_bare = all(frame.file.endswith("/threading.py") for frame in own)
    return name.startswith("hangsim") or (is_bare and len(own) < len(frames))


def _lines(frames: Iterable[Frame]) -> tuple[str, ...]:
    return tuple(f"{each.file}:{each.line} in {each.function}" for each in frames)
