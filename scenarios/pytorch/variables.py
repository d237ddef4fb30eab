"""How torch and NCCL read their environment variables. Each reader has rules of its own."""

import re
from collections.abc import Mapping

from ..errors import Mistake, quoted

_TRUE = ("y", "yes", "t", "true")
_FALSE = ("n", "no", "f", "false")
_WORDS = dict.fromkeys((*_TRUE, "on"), 1) | dict.fromkeys((*_FALSE, "off"), 0)
_MOST = 30_000_000


class Variables:
    """A rank's environment. It remembers what was asked for, so that the rest can be pointed out.

    A value that is neither a whole number nor a word for yes or no raises Mistake. One that a
    person would understand, but its reader does not, is `rejected` or `misread` as it really is.
    """

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self.consulted: set[str] = set()
        self.rejected: list[str] = []
        """Those on which their reader raises."""
        self.misread: list[str] = []
        """Those that say yes, and that their reader takes for no."""

    def __contains__(self, name: str) -> bool:
        return name in self._env

    @property
    def unused(self) -> list[str]:
        return [name for name in self._env if name not in self.consulted]

    def assignment(self, name: str) -> str:
        """`NAME=value`, as it was given."""
        return f"{name}={self._env[name]}"

    def text(self, name: str) -> str:
        self.consulted.add(name)
        return self._env.get(name, "").strip()

    def meaning(self, name: str, default: int, most: int = _MOST) -> int:
        """What a person means by it."""
        text = self.text(name).lower()
        if name not in self._env:
            return default
        if text in _WORDS:
            return _WORDS[text]
        if not re.fullmatch(r"\d{1,9}", text) or int(text) > most:
            problem = f"{quoted(self._env[name])} is not a whole number from 0 to {most:,}."
            raise Mistake(("stack", "env", name), problem)
        return int(text)

    def flag(self, name: str, default: bool) -> bool:
        """As c10d's getCvarBool reads it, which raises on `on`, `off` and 2."""
        meant = self.meaning(name, int(default))
        if name in self._env and self.text(name).lower() not in (*_TRUE, *_FALSE, "0", "1"):
            self.rejected.append(name)
        return bool(meant)

    def number(self, name: str, default: int, most: int = _MOST) -> int:
        """As c10d's getCvarInt and Python's `int` read it, which raise on a word."""
        if self.text(name).lower() in _WORDS:
            self.rejected.append(name)
        return self.meaning(name, default, most)

    def is_one(self, name: str) -> bool:
        """For those that are only compared with "1"."""
        if self.meaning(name, 0) and self.text(name) != "1":
            self.misread.append(name)
        return self.text(name) == "1"

    def nccl_number(self, name: str, default: int, most: int = _MOST) -> int:
        """As NCCL reads its own, to which any word is 0."""
        meant, is_word = self.meaning(name, default, most), self.text(name).lower() in _WORDS
        if meant and is_word:
            self.misread.append(name)
        return 0 if is_word else meant
