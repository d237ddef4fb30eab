"""A command's options, however they are spelled, each with the line that it was written on."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from .findings import Value
from .shell import Command, Doubts
from .shell.doubts import is_known, marks, plain, unmarked


class Options:
    """By name: without the leading dashes, and with `-` for `_`. The last one given holds."""

    def __init__(self, values: Mapping[str, Value] | None = None) -> None:
        self.values = {name.replace("_", "-"): each for name, each in (values or {}).items()}

    def __or__(self, other: "Options") -> "Options":
        return Options(self.values | other.values)

    def get(self, *names: str) -> Value | None:
        given = [each for name, each in self.values.items() if name in names]
        return given[-1] if given else None

    def get_abbreviated(self, name: str, shortest: int) -> Value | None:
        """argparse takes any start of a name that is no other's."""
        return self.get(*(name[:length] for length in range(shortest, len(name) + 1)))


@dataclass(frozen=True)
class Written:
    """A command, beside the text that it came from."""

    command: Command
    lines: Sequence[str]
    doubts: Doubts

    def options(self, words: Sequence[str], *, bare: str = "") -> Options:
        """`bare` are the short options that never take the next word."""
        return options_of(words, self.value, bare)

    def variable(self, name: str) -> Value | None:
        """One that the command inherits, or that a wrapper such as `env` or srun gives it."""
        for word in reversed(self.command.words):
            if given := re.search(rf"(?:^|^--(?:export|env)=|,){name}=([^,]*)", word):
                return self.value(given[1], name)
        variable = self.command.variables.get(name)
        if variable and variable.is_exported and variable.items:
            return self.value(variable.text, name, variable.place)
        return None

    def value(self, text: str, name: str, place: str | None = None) -> Value:
        doubts = self.doubts
        place = place or self._place(name)
        return Value(plain(text), name, place, doubts.why_unknown(text), doubts.why_assumed(text))

    def _place(self, name: str) -> str:
        """Options are often gathered in a variable, many lines above their command."""
        pattern = re.compile(rf"(?<![\w-]){re.escape(name)}(?![A-Za-z_-])")
        for number in range(min(self.command.last_line, len(self.lines)), 0, -1):
            line = self.lines[number - 1]
            if not line.lstrip().startswith("#") and pattern.search(line):
                return f"{self.command.source}:{number}"
        return self.command.place


def options_of(words: Sequence[str], make: Callable[[str, str], Value], bare: str = "") -> Options:
    """`make` is given each option's text and flag."""
    values: dict[str, Value] = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        option = re.fullmatch(r"(--[^=]+)(=.*)?|(-[A-Za-z])(.+)?", word, re.DOTALL)
        if not option or not is_known(flag := plain(option[1] or option[3])):
            continue
        attached = option[2] or option[4]
        if attached is not None and plain(attached):
            text = attached.removeprefix("=")
        else:
            takes_next = is_value(following) and not (option[3] and flag[1] in bare)
            text = following if takes_next else marks(word)
        name = flag.lstrip("-").replace("_", "-")
        values.pop(name, None)
        values[name] = make(text, flag)
    return Options(values)


def is_value(word: str) -> bool:
    """Whether it can be the value of the option before it, and is not the script."""
    word = unmarked(word)
    return bool(word) and not (re.match(r"-\D", word) or word.endswith(".py"))
