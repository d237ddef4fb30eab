"""Decides `[ ... ]` and `[[ ... ]]`, where the script's own values are enough."""

import fnmatch
from collections.abc import Sequence

from .doubts import is_known, plain
from .syntax import Node
from .words import ARITHMETIC, Expander

#: Whether a command succeeds. None if that cannot be known.
Truth = bool | None

_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def of_words(words: Sequence[str]) -> Truth:
    """`test`. It knows nothing of files."""
    if not is_known("".join(words)):
        return None
    match [plain(word) for word in words]:
        case [left, "=" | "==" | "!=" as sign, right]:
            return (left == right) != (sign == "!=")
        case [left, sign, right] if sign in _COMPARISONS:
            try:
                return bool(ARITHMETIC[_COMPARISONS[sign]](int(left), int(right)))
            except ValueError:
                return None
        case ["!", *rest]:
            return negated(of_words(rest))
        case ["-z", text]:
            return not text
        case ["-n", text] | [text]:
            return bool(text)
    return None


def of_clause(node: Node, words: Expander) -> Truth:
    """`[[ ... ]]`."""
    match node["Type"], node.get("Op", ""):
        case "Word", _:
            return of_words([words.text(node)])
        case "ParenTest", _:
            return of_clause(node["X"], words)
        case "UnaryTest", "!":
            return negated(of_clause(node["X"], words))
        case "UnaryTest", sign:
            return of_words([sign, words.text(node["X"])])
        case "BinaryTest", "&&" | "||" as sign:
            sides = {of_clause(node["X"], words), of_clause(node["Y"], words)}
            decisive = sign == "||"
            return decisive if decisive in sides else None if None in sides else not decisive
        case "BinaryTest", "=" | "==" | "!=" as sign:
            truth = matches(words.text(node["X"]), [words.text(node["Y"])])
            return negated(truth) if sign == "!=" else truth
        case "BinaryTest", sign:
            return of_words([words.text(node["X"]), sign, words.text(node["Y"])])
    return None


def matches(text: str, patterns: Sequence[str]) -> Truth:
    if "*" in patterns:
        return True
    if not is_known(text + "".join(patterns)):
        return None
    return any(fnmatch.fnmatchcase(plain(text), plain(pattern)) for pattern in patterns)
