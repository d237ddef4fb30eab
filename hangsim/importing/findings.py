"""What the files say of a job, where each says it, and what could not be made out."""

import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from hangsim.scenarios.errors import quoted
from hangsim.scenarios.ranks import MAX_RANKS
from hangsim.scenarios.units import MAX_DURATION_S


class Strength(IntEnum):
    """Of two findings for one key the stronger holds, and of equals the later."""

    GUESS = 0
    DEFAULT = 1
    """A tool's own, for what its user leaves out."""
    STATED = 2


@dataclass(frozen=True)
class Value:
    """The value of one option, variable or key."""

    text: str
    name: str
    place: str
    unknown: str | None = None
    """Why the text is not known, if it is not."""
    assumed: str | None = None
    """What it depends on, if it is only likely."""

    @property
    def origin(self) -> str:
        return f"{self.place} {self.name}"


@dataclass(frozen=True)
class Finding:
    """A value for the scenario, and the remark that is written beside it."""

    value: Any
    origin: str
    strength: Strength = Strength.STATED
    is_guess: bool = False

    @property
    def remark(self) -> str:
        return f"GUESS: {self.origin}" if self.is_guess else self.origin


@dataclass
class Findings:
    """By the scenario's dotted keys. Keys without a dot are for the readers and the program."""

    found: dict[str, Finding] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Each begins with a place."""
    unused: list[str] = field(default_factory=list)
    """Notes on what was understood, but has no place in a scenario. They put no value in doubt."""

    def __contains__(self, key: str) -> bool:
        return key in self.found

    def get(self, key: str, default: Any = None) -> Any:
        return self.found[key].value if key in self.found else default

    def put(self, key: str, finding: Finding) -> None:
        if key not in self.found or finding.strength >= self.found[key].strength:
            self.found[key] = finding

    def state(self, key: str, value: Any, given: Value) -> None:
        origin = given.origin + f", {given.assumed}" * bool(given.assumed)
        self.put(key, Finding(value, origin, is_guess=bool(given.assumed)))

    def default(self, key: str, value: Any, origin: str) -> None:
        self.put(key, Finding(value, origin, Strength.DEFAULT))

    def guess(self, key: str, value: Any, reason: str) -> None:
        self.put(key, Finding(value, reason, Strength.GUESS, is_guess=True))

    def adopt(self, key: str, other: str, *, is_guess: bool = False) -> None:
        """For want of a value of its own, `key` takes that of another."""
        if known := self.found.get(other):
            is_guess |= known.is_guess
            strength = Strength.GUESS if is_guess else Strength.DEFAULT
            self.put(key, Finding(known.value, known.origin, strength, is_guess))

    def note(self, place: str, text: str) -> None:
        if (line := f"{place}: {text}") not in self.notes:
            self.notes.append(line)

    def leave_out(self, given: Value, why: str) -> None:
        if (line := f"{given.place}: {given.name} is left out: {why}.") not in self.unused:
            self.unused.append(line)

    def unresolved(self, given: Value, problem: str) -> None:
        self.note(given.place, f"{given.name} is not resolved: {given.unknown or problem}.")

    def text(self, given: Value | None) -> str | None:
        """None, with a note, if it is not known."""
        if given and given.unknown:
            self.unresolved(given, "")
        return given.text.strip() if given and not given.unknown else None

    def number(self, given: Value | None, least: int = 1, most: int = MAX_RANKS) -> int | None:
        """None, with a note, if it is given and is no whole number in this range."""
        if given is None or (text := self.text(given)) is None:
            return None
        if re.fullmatch(r"\d[\d_]{0,17}(\.0*)?", text, re.ASCII):
            number = int(text.partition(".")[0].replace("_", ""))
            if least <= number <= most:
                return number
        self.unresolved(given, f"{quoted(text)} is not a whole number from {least} to {most:,}")
        return None

    def count(self, key: str, given: Value | None, least: int = 1, most: int = MAX_RANKS) -> None:
        if given and (number := self.number(given, least, most)) is not None:
            self.state(key, number, given)

    def timeout(self, key: str, given: Value | None, unit_s: int = 1) -> None:
        if given and (number := self.number(given, most=10**15)):
            self.seconds(key, number * unit_s, given)

    def seconds(self, key: str, seconds: float, given: Value) -> None:
        if seconds > MAX_DURATION_S:
            self.note(given.place, f"{given.name} is cut to a year, the longest in a scenario.")
        self.state(key, min(seconds, MAX_DURATION_S), given)
