"""For `record`: where in the script each call was made."""

from __future__ import annotations

import sys
from pathlib import Path

from ...protocol.record import CallRing, JournalWriter
from . import frames


class SitedRing(CallRing):
    """A ring that also writes down the stack of each call. Each distinct stack is written once."""

    def __init__(self, path: Path, journal: JournalWriter) -> None:
        super().__init__(path, journal)
        self._sites: dict[tuple[object, ...], int] = {}

    def begin(self, op: str, label: str, group: int, sequence: int, peer: int, size: int) -> int:
        number = super().begin(op, label, group, sequence, peer, size)
        trail = frames.trail(sys._getframe(1))
        first = self._sites.setdefault(tuple(trail), number)
        stack = frames.describe(trail) if first == number else None
        self._journal.write("site", call=number, first=first, stack=stack)
        return number
