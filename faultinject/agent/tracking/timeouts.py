"""The timeouts that a script asks torch for, and the cap on them."""

from __future__ import annotations

import sys
from datetime import timedelta

from ...protocol.record import JournalWriter
from . import frames

#: A script that works out a new timeout for each call would fill its record.
_MOST_NOTED = 200


class TimeoutLog:
    """Records each timeout's own value and where it was set, the first time that it is seen."""

    def __init__(self, journal: JournalWriter, cap_s: float | None) -> None:
        self._journal = journal
        self._cap = None if cap_s is None else timedelta(seconds=cap_s)
        self._noted: set[tuple[str, timedelta]] = set()

    def note(self, name: str, asked: timedelta) -> None:
        # One that is at the cap has been through here before.
        is_new = asked != self._cap and (name, asked) not in self._noted
        if is_new and len(self._noted) < _MOST_NOTED:
            self._noted.add((name, asked))
            stack = frames.describe(frames.trail(sys._getframe()))
            self._journal.write("asked", name=name, value_s=asked.total_seconds(), stack=stack)

    def capped(self, name: str, asked: timedelta) -> timedelta:
        """Notes it, and returns what it is to be."""
        self.note(name, asked)
        return asked if self._cap is None else min(asked, self._cap)
