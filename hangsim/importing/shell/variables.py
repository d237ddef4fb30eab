"""A shell's variables, and what is left of them after a condition that cannot be decided."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from .doubts import Doubts


@dataclass(frozen=True)
class Variable:
    """An array, or a plain variable as an array of one."""

    items: tuple[str, ...]
    place: str
    is_exported: bool = False

    @property
    def text(self) -> str:
        return self.items[0] if self.items else ""


Variables = dict[str, Variable]


def merged(outcomes: Sequence[Variables], place: str, doubts: Doubts) -> Variables:
    """What holds whichever of these came about."""
    result = {}
    for name in dict.fromkeys(name for outcome in outcomes for name in outcome):
        values = [outcome[name] for outcome in outcomes if name in outcome]
        first = values[0]
        reason = f"${name} depends on the condition at {place}"
        if any(each.items != first.items for each in values):
            first = replace(first, items=_shared(values, reason, doubts))
        elif len(values) < len(outcomes):
            first = replace(first, items=tuple(i + doubts.assumed(reason) for i in first.items))
        result[name] = first
    return result


def _shared(values: Sequence[Variable], reason: str, doubts: Doubts) -> tuple[str, ...]:
    """Branches often only add options to a list, whose start is then still known."""
    is_array = any(len(each.items) != 1 for each in values)
    lists = [list(each.items) if is_array else each.text.split() for each in values]
    pairs = takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False))
    start = [words[0] for words in pairs]
    added = [words[len(start) :] for words in lists if len(words) > len(start)]
    if len(added) == 1 and added[0][0].startswith("-"):
        words = [*start, *(word + doubts.assumed(reason) for word in added[0])]
    else:
        words = [*start, doubts.unknown(reason)]
    return tuple(words) if is_array else (" ".join(words),)
