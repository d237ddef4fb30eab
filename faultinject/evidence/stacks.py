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
_NEVER_THE_USERS = re.compile(r"^<frozen|/torch/")


class Frame(NamedTuple):
    """One line of a Python stack."""

    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class CodeFolders(NamedTuple):
    """Where a rank's Python has code that is not the user's. Each node may have its own paths."""

    stdlib: str
    #: That of `faultinject`.
    package: str

    def within(self, *names: str) -> tuple[str, ...]:
        """How the paths of these parts of the package begin. faulthandler writes them in ASCII."""
        escaped = self.package.encode("ascii", "backslashreplace").decode()
        return tuple(f"{folder}/{name}" for folder in (self.package, escaped) for name in names)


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


def users_frame(stack: Sequence[Frame], folders: CodeFolders) -> Frame | None:
    """The innermost frame of the user's own files, else of a framework that is not torch."""
    candidates = [
        frame
        for frame in without_hangsim(stack, folders)
        if not (_NEVER_THE_USERS.search(frame.file) or frame.file.startswith(folders.within("")))
    ]
    installed = list(filter(is_installed, candidates))
    typed_in = [frame for frame in candidates if frame.file.startswith("<")]
    return next(iter(own_frames(candidates, folders) + installed + typed_in), None)


def own_frames(stack: Sequence[Frame], folders: CodeFolders) -> list[Frame]:
    """Those in the user's own files."""
    others = ("<", folders.stdlib, *folders.within(""))
    return [
        frame
        for frame in stack
        if not (is_installed(frame) or frame.file.startswith(others))
        and not _NEVER_THE_USERS.search(frame.file)
    ]


def is_installed(frame: Frame) -> bool:
    return bool(_INSTALLED.search(frame.file))


def without_hangsim(stack: Sequence[Frame], folders: CodeFolders) -> list[Frame]:
    """Leaves out the agent's wrappers, and all that is around a function which hangsim called."""
    entry, wrappers = (
        folders.within("agent/entries.py", "keeper/"),
        folders.within("agent/", "protocol/"),
    )
    inside = itertools.takewhile(lambda frame: not frame.file.startswith(entry), stack)
    return [frame for frame in inside if not frame.file.startswith(wrappers)]
