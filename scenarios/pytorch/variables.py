"""How torch and NCCL read their environment variables."""

import re
from collections.abc import Mapping

from ..errors import Mistake, quoted

_TRUE = ("y", "yes", "t", "true", "on")
_FALSE = ("n", "no", "f", "false", "off")


class Variables:
    """A rank's environment. It remembers what was asked for, so that the rest can be pointed out.

    A value that cannot be read raises Mistake.
    """

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self.consulted: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._env

    @property
    def unused(self) -> list[str]:
        return [name for name in self._env if name not in self.consulted]

    def assignment(self, name: str) -> str:
        """`NAME=value`, as it was given."""
        return f"{name}={self._env[name]}"

    def flag(self, name: str, default: bool) -> bool:
        return bool(self.number(name, int(default)))

    def number(self, name: str, default: int, most: int = 30_000_000) -> int:
        text = self.text(name).lower()
        if name not in self._env:
            return default
        if text in _TRUE + _FALSE:
            return int(text in _TRUE)
        if not re.fullmatch(r"\d{1,9}", text) or int(text) > most:
            problem = f"{quoted(self._env[name])} is not a whole number from 0 to {most:,}."
            raise Mistake(("stack", "env", name), problem)
        return int(text)

    def text(self, name: str) -> str:
        self.consulted.add(name)
        return self._env.get(name, "").strip()
