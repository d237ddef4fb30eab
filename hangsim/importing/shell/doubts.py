"""What cannot be known from a script, kept in its text as private-use characters.

They pass through variables, quoting and a second parse by `bash -c` as any other character does.
"""

import re

from hangsim.scenarios import ScenarioError

_FIRST_UNKNOWN, _FIRST_ASSUMED, _MOST = 0xF0000, 0x100000, 0xFFF0
_UNKNOWN = re.compile("[\U000f0000-\U000fffff]")
_ASSUMED = re.compile("[\U00100000-\U0010ffff]")


class Doubts:
    """The reason behind each mark."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._reasons: list[str] = []

    def unknown(self, reason: str) -> str:
        """Stands for text that could be anything."""
        return chr(_FIRST_UNKNOWN + self._number(reason))

    def assumed(self, reason: str) -> str:
        """Follows text that is only likely, such as a variable's default."""
        return chr(_FIRST_ASSUMED + self._number(reason))

    def why_unknown(self, text: str) -> str | None:
        mark = _UNKNOWN.search(text)
        return self._reasons[ord(mark[0]) - _FIRST_UNKNOWN] if mark else None

    def why_assumed(self, text: str) -> str | None:
        mark = _ASSUMED.search(text)
        return self._reasons[ord(mark[0]) - _FIRST_ASSUMED] if mark else None

    def _number(self, reason: str) -> int:
        if reason not in self._numbers:
            if len(self._reasons) == _MOST:
                raise ScenarioError(f"The scripts have over {_MOST:,} unknown values.")
            self._numbers[reason] = len(self._reasons)
            self._reasons.append(reason)
        return self._numbers[reason]


def is_known(text: str) -> bool:
    return not _UNKNOWN.search(text)


def plain(text: str) -> str:
    """Without the marks of what is assumed."""
    return _ASSUMED.sub("", text)


def marks(text: str) -> str:
    """What a result that is worked out from this text inherits."""
    mark = _UNKNOWN.search(text) or _ASSUMED.search(text)
    return mark[0] if mark else ""


def unmarked(text: str) -> str:
    """Without any mark: for showing a text, and for a file that has such characters of its own."""
    return _UNKNOWN.sub("...", plain(text))
