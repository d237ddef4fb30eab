"""The record of one process: a journal of rare events, and a ring of its latest calls.

Both are files, written without buffering, so they survive SIGKILL and can be read while the
process is stopped. Times are `time.time()`, the one clock that several machines share.
"""

from __future__ import annotations

import enum
import itertools
import json
import mmap
import os
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .clock import CLOCK_VARIABLE, Word, words_of

RING_CALLS = 16384
#: In a rank's log of its progress, in place of a digest.
UNREAD_WEIGHTS = "?" * 16
NO_PEER = -1
NO_GROUP = -1
_FEW_CALLS = 256


class State(enum.IntEnum):
    """How far a call has come: what torch's Work would say of it, and more."""

    #: The call has not returned to its caller.
    INSIDE = 1
    #: Handed to the backend, and not finished yet.
    PENDING = 2
    #: Pending, and Python waits for it.
    AWAITED = 3
    #: Handed to a GPU stream, which does not say when it is finished.
    QUEUED = 4
    #: Handed to a stream that never gets to it, so no peer hears of it.
    UNSTARTED = 5
    DONE = 6
    FAILED = 7


# Bound once for the path of every collective: before Python 3.12, looking up a member is slow.
INSIDE, PENDING, AWAITED, DONE = State.INSIDE, State.PENDING, State.AWAITED, State.DONE


class RingSlot(NamedTuple):
    """One call. `op` and `label` are numbers that `name` events explain; so is `group`."""

    state: int
    ended: float
    number: int
    began: float
    op: int
    label: int
    group: int
    sequence: int
    peer: int
    size_bytes: int


_ENTRY = struct.Struct("<qdqdiiiqiq")
_STATUS = struct.Struct("<qd")


class JournalWriter:
    """Appends a process's rare events to its file, a line of JSON each."""

    def __init__(self, path: Path, now: Callable[[], float] = time.time) -> None:
        """`now` is for a process that is not on the job's clock itself."""
        self._now = now
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)

    def write(self, event: str, **fields: Any) -> None:
        line = json.dumps({"event": event, "time": self._now(), **fields})
        os.write(self._fd, line.encode() + b"\n")

    def note(self, text: str) -> None:
        """Adds a sentence to the notes of the Run."""
        self.write("note", text=text)

    def close(self) -> None:
        os.close(self._fd)


class CallRing:
    """A rank's latest calls, as torch's Flight Recorder keeps them, but in a mapped file."""

    def __init__(self, path: Path, journal: JournalWriter) -> None:
        with open(path, "w+b") as file:
            file.truncate(RING_CALLS * _ENTRY.size)
            self._memory = mmap.mmap(file.fileno(), 0)
        self._journal = journal
        self._numbers = itertools.count(1)
        self._name_numbers = itertools.count(1)
        self._names: dict[str, int] = {}
        self._calls_made = words_of(os.environ.get(CLOCK_VARIABLE))[Word.CALLS :]
        self.latest = 0

    def begin(self, op: str, label: str, group: int, sequence: int, peer: int, size: int) -> int:
        self.latest = number = next(self._numbers)
        self._calls_made[0] += 1
        names = self._names
        _ENTRY.pack_into(
            self._memory,
            number % RING_CALLS * _ENTRY.size,
            INSIDE,
            0.0,
            number,
            time.time(),
            names.get(op) or self._introduce(op),
            names.get(label) or self._introduce(label),
            group,
            sequence,
            peer,
            size,
        )
        return number

    def mark(self, number: int, state: State) -> None:
        if self.latest - number < RING_CALLS:
            ended = time.time() if state >= DONE else 0.0
            _STATUS.pack_into(self._memory, number % RING_CALLS * _ENTRY.size, state, ended)

    def _introduce(self, name: str) -> int:
        number = next(self._name_numbers)
        self._journal.write("name", number=number, name=name)
        self._names[name] = number
        return number


def group_name(members: list[int], key: str = "") -> str:
    """What a Run calls the timeout of a script's group. torch names the default group "0"."""
    return "process_group" if key.endswith(" 0") else f"group {members}"


def read_ring(path: Path) -> Iterator[RingSlot]:
    """Calls count from 1, so the first slot is the last to be filled."""
    with path.open("rb") as file:
        first, slots = file.read(_ENTRY.size), file.read(_FEW_CALLS * _ENTRY.size)
        # Most rings are nearly empty, and reading them whole would be a twentieth of a short test.
        if any(slots[-_ENTRY.size :]):
            slots += file.read() + first
    entries = itertools.takewhile(lambda fields: fields[0], _ENTRY.iter_unpack(slots))
    return map(RingSlot._make, entries)
