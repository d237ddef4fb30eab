"""Expands a word as bash does: quotes, variables, arithmetic and splitting."""

import fnmatch
import operator
import re
from collections.abc import Callable, Iterator, Sequence

from hangsim.scenarios import ScenarioError

from .doubts import Doubts, is_known, marks, plain
from .syntax import Node, first_line
from .variables import Variable, Variables

MOST_CHARACTERS = 200_000
"""In one word or array. A few lines that each double a variable would fill any memory."""

_BREAK = "\0"
"""Between the fields of a word. No script can hold it."""
_SET_BY_SLURM = "${} is set only when the job runs"
ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: int(a / b),
    "%": lambda a, b: a - b * int(a / b),
    "**": lambda a, b: int(float(a) ** b),
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
}


class Expander:
    """The words of one piece of script, under the variables as they now stand."""

    def __init__(self, source: str, doubts: Doubts, variables: Variables, line: int | None) -> None:
        """`line` is given for a piece that is a string of the script, as with `bash -c`."""
        self.source = source
        self.line = line
        self.doubts = doubts
        self.variables = variables

    def place(self, node: Node) -> str:
        return f"{self.source}:{self.line or first_line(node)}"

    def text(self, word: Node | None, *, is_quoted: bool = False) -> str:
        """As in an assignment, where nothing is split."""
        parts = self._parts(word or {}, is_quoted=is_quoted, splits=False)
        return self._bounded("".join(parts).replace(_BREAK, " "), word or {})

    def fields(self, words: Sequence[Node]) -> list[str]:
        found = []
        for word in words:
            whole = self._bounded("".join(self._parts(word, is_quoted=False, splits=True)), word)
            pieces = [piece for piece in whole.split(_BREAK) if plain(piece)]
            is_empty_string = not pieces and all(map(_is_plainly_quoted, word.get("Parts", ())))
            found += [""] if is_empty_string else pieces
        return found

    def assign(self, name: str, items: Sequence[str], node: Node, *, exports: bool = False) -> None:
        self._bounded(" ".join(items), node)
        exports |= name in self.variables and self.variables[name].is_exported
        self.variables[name] = Variable(tuple(items), self.place(node), exports)

    def arithmetic(self, node: Node) -> str:
        """A number with the marks of its operands, or an unknown."""
        match node.get("Type"), node.get("Op", ""):
            case "Word", _:
                text = self.text(node).strip()
                return self._value(text) if text.isidentifier() else text
            case "ParenArithm", _:
                return self.arithmetic(node["X"])
            case "UnaryArithm", "-" | "+" as sign:
                return self.calculate("0", sign, self.arithmetic(node["X"]), node)
            case "UnaryArithm", "++" | "--" as step:
                return self._update(node, step[0], "1")
            case "BinaryArithm", "=" | "+=" | "-=" | "*=" | "/=" as sign:
                return self._update(node, sign[:-1], self.arithmetic(node["Y"]))
            case "BinaryArithm", sign:
                left, right = self.arithmetic(node["X"]), self.arithmetic(node["Y"])
                return self.calculate(left, sign, right, node)
        return self._unknown("the arithmetic", node)

    def calculate(self, left: str, sign: str, right: str, node: Node) -> str:
        if not is_known(left + right):
            return marks(left + right)
        try:
            result = ARITHMETIC[sign](int(plain(left)), int(plain(right)))
            return f"{int(result):.0f}"[:24] + marks(left + right)
        except (KeyError, ValueError, ArithmeticError):
            return self._unknown("the arithmetic", node)

    def _update(self, node: Node, sign: str, value: str) -> str:
        name = self.text(node["X"])
        value = self.calculate(self._value(name), sign, value, node) if sign else value
        self.assign(name, [value], node)
        return value

    def _parts(self, word: Node, *, is_quoted: bool, splits: bool) -> Iterator[str]:
        for part in word.get("Parts", ()):
            match part["Type"]:
                case "Lit":
                    escaped = r'\\([$`"\\])' if is_quoted else r"\\(.)"
                    yield re.sub(escaped, r"\1", part.get("Value", "").replace("\\\n", ""))
                case "SglQuoted":
                    yield part.get("Value", "")
                case "DblQuoted":
                    yield from self._parts(part, is_quoted=True, splits=False)
                case _:
                    text = self._expansion(part)
                    yield re.sub(r"\s+", _BREAK, text) if splits else text

    def _expansion(self, part: Node) -> str:
        match part["Type"]:
            case "ParamExp":
                return self._parameter(part)
            case "ArithmExp":
                return self.arithmetic(part.get("X", {}))
            case "CmdSubst":
                return self._output(part)
        return self._unknown("the pattern", part)

    def _output(self, part: Node) -> str:
        """Of all commands, only `echo` and `expr` print what their words say."""
        calls = [statement.get("Cmd", {}) for statement in part.get("Stmts", ())]
        match self.fields(calls[0].get("Args", ())) if len(calls) == 1 else []:
            case ["echo", *words] if not any(word.startswith("-") for word in words[:1]):
                return " ".join(words)
            case ["expr", result, *rest] if len(rest) % 2 == 0 and len(set(rest[::2])) == 1:
                for sign, operand in zip(rest[::2], rest[1::2], strict=True):
                    result = self.calculate(result, sign, operand, part)
                return result
        return self.doubts.unknown(f"it takes the output of a command, at {self.place(part)}")

    def _parameter(self, part: Node) -> str:
        name = part.get("Param", {}).get("Value", "")
        if part.keys() & {"Excl", "Slice", "Names"}:
            return self._unknown(f"the use of ${name}", part)
        value = self._value(name)
        if (variable := self.variables.get(name)) and "Index" in part:
            value = self._element(variable, part)
        elif "Length" in part and is_known(value):
            value = str(len(plain(value)))
        if "Exp" in part:
            return self._operation(name, value, part)
        if replacement := part.get("Repl"):
            old, new = self.text(replacement.get("Orig")), self.text(replacement.get("With"))
            if not (old and is_known(value + old)) or re.search(r"[*?\[#%]", old):
                return self._unknown(f"the use of ${name}", part)
            count = value.count(old) if replacement.get("All") else 1
            self._bounded(new * min(count, MOST_CHARACTERS // (len(new) + 1) + 2), part)
            return value.replace(old, new, count)
        return value

    def _element(self, variable: Variable, part: Node) -> str:
        index, items = self.text(part["Index"]), variable.items
        if index not in ("@", "*"):
            number = plain(self.arithmetic(part["Index"]))
            is_there = number in map(str, range(len(items))) and "Length" not in part
            return items[int(number)] if is_there else self._unknown("the index", part)
        if "Length" in part:
            return str(len(items)) if is_known("".join(items)) else marks("".join(items))
        return (_BREAK if index == "@" else " ").join(items)

    def _operation(self, name: str, value: str, part: Node) -> str:
        sign, operand = part["Exp"]["Op"], self.text(part["Exp"].get("Word"))
        is_given = name in self.variables and bool(plain(value) or not sign.startswith(":"))
        doubt = "" if name in self.variables else self.doubts.assumed(f"unless ${name} is set")
        match sign.lstrip(":"):
            case "-" | "=" if not is_given:
                if sign.endswith("="):
                    self.assign(name, [operand + doubt], part)
                return operand + doubt
            case "-" | "=" | "?":
                return value
            case "+":
                return operand if is_given else ""
            case "#" | "##" | "%" | "%%" if is_known(value + operand) and len(value) < 1000:
                return _trimmed(plain(value), sign, plain(operand)) + marks(value)
        return self._unknown(f"the use of ${name}", part)

    def _value(self, name: str) -> str:
        if name in self.variables:
            return self.variables[name].text
        if name.startswith("SLURM_"):
            return self.doubts.unknown(_SET_BY_SLURM.format(name))
        what = "is not set in the script" if name.isidentifier() else "is the script's argument"
        return self.doubts.unknown(f"${name} {what}")

    def _unknown(self, what: str, node: Node) -> str:
        return self.doubts.unknown(f"{what} at {self.place(node)} cannot be worked out")

    def _bounded(self, text: str, node: Node) -> str:
        if len(text) > MOST_CHARACTERS:
            limit = f"{MOST_CHARACTERS:,} characters, which is the limit"
            raise ScenarioError(f"{self.place(node)}: a value grows past {limit}.")
        return text


def _is_plainly_quoted(part: Node) -> bool:
    """Quotes keep an empty word, but not those around an empty array."""
    has_array = any("Index" in inner for inner in part.get("Parts", ()))
    return part["Type"] in ("SglQuoted", "DblQuoted") and not has_array


def _trimmed(text: str, sign: str, pattern: str) -> str:
    """`${text#pattern}` and its kin."""
    lengths = range(len(text) + 1)
    for length in reversed(lengths) if len(sign) == 2 else lengths:
        cut = length if sign[0] == "#" else len(text) - length
        gone, kept = (text[:cut], text[cut:]) if sign[0] == "#" else (text[cut:], text[:cut])
        if fnmatch.fnmatchcase(gone, pattern):
            return kept
    return text
