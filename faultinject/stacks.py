"""Python stacks, and the frame in them that is the user's."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_MOST_DUMPED = 100
_OUTERMOST = ("<module>", "_bootstrap")
_INSTALLED = re.compile(r"/(?:site|dist)-packages/")
_NEVER_THE_USERS = re.compile(r"^<frozen|/torch/|/faultinject/(?:agent|keeper)/")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def frames(recorded: Iterable[Sequence[Any]]) -> list[Frame]:
    return [Frame(*each) for each in recorded]


def parse_dump(text: str, thread: int) -> list[Frame]:
    """One thread's frames, innermost first, from the last dump that faulthandler wrote."""
    blocks = re.findall(rf"(?m)(?:[Tt]hread 0x0*{thread:x}\b|^Stack \().*\n((?:  .*\n)*)", text)
    found = _DUMPED_FRAME.findall(blocks[-1]) if blocks else []
    return [Frame(file, int(line), function) for file, line, function in found]


def is_whole(dumped: Sequence[Frame]) -> bool:
    """Whether a dump, which is written a frame at a time, has come to where the thread began."""
    return len(dumped) >= _MOST_DUMPED or any(frame.function in _OUTERMOST for frame in dumped)


def users_frame(stack: Sequence[Frame], libraries: Sequence[str]) -> Frame | None:
    """The innermost frame of the user's own files, else of a framework that is not torch."""
    inside = without_hangsim(stack)
    candidates = [frame for frame in inside if not _NEVER_THE_USERS.search(frame.file)]
    installed = [frame for frame in candidates if _INSTALLED.search(frame.file)]
    own = [
        frame
        for frame in candidates
        if frame not in installed and not frame.file.startswith(tuple(libraries))
    ]
    in_files = [frame for frame in own if not frame.file.startswith("<")]
    return next(iter(in_files + installed + own), None)


def without_hangsim(stack: Sequence[Frame]) -> list[Frame]:
    """Leaves out the agent's wrappers, and all that is around a function which hangsim called."""
    inside = itertools.takewhile(lambda frame: not frame.file.endswith("/agent/entries.py"), stack)
    return [frame for frame in inside if "/faultinject/agent/" not in frame.file]
