"""Matches a message's template in text whose spaces, quotes and line breaks cannot be trusted."""

import re
import string
from dataclasses import dataclass
from functools import cached_property

IGNORED = " \t\n\r\v\f'\"`\\"
"""What wrapping, quoting and escaping add to a message or take from it."""
NO_PATH = ("No route to host", "Connection timed out", "Network is unreachable")
"""The system's words for an address that cannot be reached."""

_DELETIONS = dict.fromkeys(map(ord, IGNORED + "\u2018\u2019\u201c\u201d"))
_BETWEEN_NUMBERS = re.compile(r"(?<=\d)\s+(?=\d)")
_NUMBER = r"-?\d{1,15}"
_CALL = r"(?:SequenceNumber=\d{1,15},?)?OpType=[A-Z_]+(?:,TensorShape=\[[\d,]*\],TensorDtypes=\w+)?"
_STAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d"
# A field that is not here is a whole number.
_FIELDS = {
    "_": r".{0,120}?",
    "address": r"[\w.:%-]{1,80}",
    "ccl": r"[A-Z]{1,2}CCL",
    "ended": _STAMP,
    "host": r"[\w.:%-]{1,80}?",
    "how": r"Killed|OutOfMemory|Segmentationfault|Buserror|Aborted|Terminated|Exitedwithexitcode",
    "key": r"\d{1,9}(?::\d{1,9})?",
    "keys": r"[\w/.:-]{0,200}?//(?:cuda|cpu)//\d{1,9}(?:[/:]\d{1,9})?",
    "missing": r"\[\d[\d,]{0,4000}\]|(?:\d{1,6}!?:\[[^\]]{0,600}\]){1,256}",
    "next": r".",
    "op": r"[A-Z_]{1,40}",
    "others": _CALL,
    "own": _CALL,
    "pg": r"\w{1,64}?(?:\([^()]{0,80}\))?",
    "ranks": r"\d[\d,-]{0,4000}",
    "signal": r"SIG[A-Z]{3,4}",
    "timeout": r"\d{1,4}:\d\d:\d\d",
    "verb": r"recv|send",
    "wait": r"(?:RDMA|NVL|forwarder|sender|receiver|coordinator|notify|dispatch|\([\w-]+\)){0,4}",
    "when": _STAMP,
}


def squeezed(text: str) -> str:
    """Without spaces and quotes, but with a NUL wherever two numbers would run together."""
    return _BETWEEN_NUMBERS.sub("\0", text).translate(_DELETIONS)


@dataclass(frozen=True)
class Phrase:
    """Some words of a message, with `{fields}` where ranks, timeouts and the like stand."""

    template: str

    @cached_property
    def anchor(self) -> str:
        """The longest stretch that never varies."""
        return max((literal for literal, _ in self._parts), key=len)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        expression = ""
        for literal, field in self._parts:
            expression += re.escape(literal)
            if field:
                name = "?:" if field == "_" else f"?P<{field}>"
                expression += f"({name}{_FIELDS.get(field, _NUMBER)})"
        return re.compile(expression, re.ASCII)

    @property
    def _parts(self) -> list[tuple[str, str | None]]:
        parsed = string.Formatter().parse(self.template)
        return [(squeezed(literal), field) for literal, field, _, _ in parsed]
