"""Writes a rank's exceptions to its record."""

from __future__ import annotations

from ...protocol.record import JournalWriter
from . import frames

_LONGEST_MESSAGE = 4000
# A loop that catches the same error for ever must not fill the disk.
_MOST_ERRORS = 200


class ErrorReporter:
    """Does what torchrun's error file does, and for exceptions that the script catches too."""

    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        self._count = 0

    def report(
        self,
        error: BaseException,
        *,
        call: int = 0,
        origin: frames.Trail | None = None,
        fatal: bool = False,
    ) -> None:
        """`origin` is where the call was made. A `fatal` error reached the top of the script."""
        self._count += 1
        if self._count > _MOST_ERRORS and not fatal:
            return
        kind = type(error)
        self._journal.write(
            "error",
            type=kind.__qualname__
            if kind.__module__ == "builtins"
            else f"{kind.__module__}.{kind.__qualname__}",
            text=str(error)[:_LONGEST_MESSAGE],
            identity=vars(error).setdefault("_hangsim_number", self._count),
            call=call,
            fatal=fatal,
            stack=frames.describe(origin or [])
            or frames.of_error(error) + ([] if fatal else frames.of_main_thread()),
        )
