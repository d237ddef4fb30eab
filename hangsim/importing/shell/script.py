"""Goes through a script's statements, and writes down the commands that it would run."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hangsim.scenarios import ScenarioError

from . import conditions
from .conditions import Truth
from .doubts import Doubts, is_known, plain, unmarked
from .syntax import Node, last_line, parse
from .variables import Variable, Variables, merged
from .words import Expander

_MOST_STATEMENTS = 10_000
_MOST_PIECES = 100
_SHELL = re.compile(r"(.*/)?(ba|z)?sh")
_ONLY_PRINTS = ("echo", "printf", "which", "chmod", "cp", "mv", "rm", "cat", "ls", "sbatch")


@dataclass(frozen=True)
class Command:
    """A program with its arguments, after those that wrap it, such as srun."""

    words: tuple[str, ...]
    variables: Variables
    source: str
    last_line: int
    place: str


@dataclass
class Shell:
    """What the scripts of one job come to. `files` are those that they may name, by base name."""

    files: Mapping[str, tuple[str, str]]
    """The path and the text."""
    doubts: Doubts = field(default_factory=Doubts)
    commands: list[Command] = field(default_factory=list)
    written: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The place and the text of each here-document that goes to a file, by base name."""
    followed: set[str] = field(default_factory=set)
    unread: dict[str, str] = field(default_factory=dict)
    """The place of each `source` whose file is not at hand."""
    statements: int = 0
    pieces: int = 0

    def read(self, text: str, source: str, variables: Variables, line: int | None = None) -> None:
        try:
            _Piece(self, Expander(source, self.doubts, variables, line), ()).read(text)
        except RecursionError:
            raise ScenarioError(f"{source}: the script is nested too deeply to read.") from None


class _Piece:
    """A file, or a string that is run as shell."""

    def __init__(self, shell: Shell, words: Expander, wrappers: tuple[str, ...]) -> None:
        self._shell = shell
        self._words = words
        self._wrappers = wrappers
        self._functions: dict[str, Node] = {}
        self._exports_all = False
        self._left: str | None = None
        """The `exit`, `return` or `break` that is skipping what follows."""

    def read(self, text: str) -> None:
        self._shell.pieces += 1
        if self._shell.pieces > _MOST_PIECES:
            raise ScenarioError(f"{self._words.source}: it starts over {_MOST_PIECES} shells.")
        self._block(parse(text, self._words.source, line=self._words.line))

    def _block(self, statements: Sequence[Node]) -> Truth:
        truth: Truth = True
        for statement in statements:
            if self._left:
                break
            self._shell.statements += 1
            if self._shell.statements > _MOST_STATEMENTS:
                limit = f"{_MOST_STATEMENTS:,} commands, which is the limit"
                raise ScenarioError(f"{self._words.place(statement)}: it runs over {limit}.")
            truth = self._statement(statement.get("Cmd", {}), statement)
            truth = conditions.negated(truth) if statement.get("Negated") else truth
        return truth

    def _statement(self, node: Node, statement: Node) -> Truth:
        words = self._words
        match node.get("Type"):
            case "CallExpr":
                return self._call(node, statement)
            case "DeclClause":
                self._declare(node)
                return True
            case "BinaryCmd":
                return self._join(node)
            case "Block":
                return self._block(node.get("Stmts", ()))
            case "Subshell":
                before = dict(words.variables)
                self._block(node.get("Stmts", ()))
                words.variables, self._left = before, None
            case "TimeClause" if "Stmt" in node:
                return self._block([node["Stmt"]])
            case "IfClause":
                self._if(node)
            case "CaseClause":
                self._case(words.text(node["Word"]), node.get("Items", ()), node)
            case "ForClause" | "WhileClause":
                self._loop(node)
            case "FuncDecl":
                self._functions[node["Name"]["Value"]] = node["Body"]
            case "TestClause":
                return conditions.of_clause(node["X"], words)
            case "ArithmCmd" | "LetClause":
                results = [words.arithmetic(each) for each in node.get("Exprs") or [node["X"]]]
                return conditions.of_words([results[-1], "-ne", "0"])
        return None

    def _join(self, node: Node) -> Truth:
        left = self._block([node["X"]])
        if node["Op"] not in ("&&", "||"):
            self._block([node["Y"]])
            return None
        decisive = node["Op"] == "||"
        if left is not None:
            return left if left == decisive else self._block([node["Y"]])
        if not decisive and _is_setup(node["X"]):
            return self._block([node["Y"]])
        self._branch(None, lambda: self._block([node["Y"]]), lambda: None, node)
        return None

    def _if(self, node: Node) -> None:
        self._branch(
            self._block(node.get("Cond", ())),
            lambda: self._block(node.get("Then", ())),
            lambda: self._if(node["Else"]) if "Else" in node else None,
            node,
        )

    def _case(self, text: str, items: Sequence[Node], node: Node) -> None:
        if items:
            self._branch(
                conditions.matches(text, [self._words.text(p) for p in items[0]["Patterns"]]),
                lambda: self._block(items[0].get("Stmts", ())),
                lambda: self._case(text, items[1:], node),
                node,
            )

    def _loop(self, node: Node) -> None:
        """Its body is read once."""
        words, header = self._words, node.get("Loop", {})
        if "Name" in header:
            name, items = header["Name"]["Value"], words.fields(header.get("Items", ()))
            reason = f"${name} changes in the loop at {words.place(node)}"
            first = items[0] + words.doubts.assumed(reason) if items else None
            words.assign(name, [first or words.doubts.unknown(reason)], node)

        def body() -> None:
            self._block([*node.get("Cond", ()), *node.get("Do", ())])
            self._left = None if self._left in ("break", "continue") else self._left

        self._branch(None, body, lambda: None, node)

    def _branch(
        self, truth: Truth, then: Callable[[], object], otherwise: Callable[[], object], node: Node
    ) -> None:
        if truth is not None:
            (then if truth else otherwise)()
            return
        words, before, outcomes, left = self._words, self._words.variables, [], None
        for branch in (then, otherwise):
            words.variables, self._left = dict(before), None
            branch()
            # A branch that gives up is not the one in which the job runs.
            if self._left in ("exit", "return"):
                left = self._left
            else:
                outcomes.append(words.variables)
        self._left = None if outcomes else left
        words.variables = merged(outcomes or [before], words.place(node), words.doubts)

    def _declare(self, node: Node) -> None:
        words, exports = self._words, node["Variant"]["Value"] == "export"
        for each in node.get("Args", ()):
            if "Name" in each and not each.get("Naked"):
                self._assign(each, exports=exports)
                continue
            named = [each["Name"]["Value"]] if "Name" in each else words.fields([each["Value"]])
            for text in named:
                name, equals, value = text.partition("=")
                exports |= name.startswith("-") and "x" in name
                if equals:
                    words.assign(name, [value], each, exports=exports)
                elif exports and name in words.variables:
                    words.variables[name] = replace(words.variables[name], is_exported=True)

    def _assign(self, node: Node, *, exports: bool) -> None:
        words, name = self._words, node["Name"]["Value"]
        before = words.variables.get(name) if node.get("Append") or "Index" in node else None
        old = before.items if before else ()
        if "Array" in node:
            elements = node["Array"].get("Elems", ())
            items = [*old, *words.fields([each["Value"] for each in elements if "Value" in each])]
        elif "Index" in node:
            items = [words.doubts.unknown(f"${name} is changed at {words.place(node)}")]
        else:
            items = ["".join(old[:1]) + words.text(node.get("Value")), *old[1:]]
        words.assign(name, items, node, exports=exports or self._exports_all)

    def _call(self, node: Node, statement: Node) -> Truth:
        words = self._words
        fields = words.fields(node.get("Args", ()))
        before = dict(words.variables) if fields and "Assigns" in node else None
        for each in node.get("Assigns", ()):
            self._assign(each, exports=bool(fields))
        if not fields:
            return True
        redirects = {each["Op"]: each for each in statement.get("Redirs", ())}
        document = next((self._document(r) for op, r in redirects.items() if "Hdoc" in r), None)
        if document is not None and fields[0] in ("cat", "tee"):
            target = words.text(redirects[">"]["Word"]) if ">" in redirects else fields[-1]
            self._shell.written[base_name(target)] = (words.place(node), document)
        truth = self._run(fields, document, node)
        for each in node["Assigns"] if before is not None else ():
            name = each["Name"]["Value"]
            words.variables.pop(name, None)
            words.variables |= {name: before[name]} if before and name in before else {}
        return truth

    def _document(self, redirect: Node) -> str:
        delimiter = redirect["Word"]["Parts"][0]
        if delimiter["Type"] != "Lit" or "\\" in delimiter["Value"]:
            return "".join(part.get("Value", "") for part in redirect["Hdoc"].get("Parts", ()))
        return self._words.text(redirect["Hdoc"], is_quoted=True)

    def _run(self, fields: list[str], document: str | None, node: Node) -> Truth:
        words, name, arguments = self._words, plain(fields[0]), fields[1:]
        match name:
            case "[" | "test":
                return conditions.of_words(arguments[:-1] if name == "[" else arguments)
            case ":" | "true" | "false":
                return name != "false"
            case "exit" | "return" | "break" | "continue":
                self._left = name
            case "set":
                self._exports_all |= "allexport" in arguments or "-a" in arguments
                self._exports_all &= "+a" not in arguments
            case "unset":
                words.variables |= {each: Variable((), words.place(node)) for each in arguments}
            case "read" | "mapfile" | "readarray" if arguments:
                unknown = words.doubts.unknown(f"it is read at {words.place(node)}")
                for each in filter(str.isidentifier, arguments):
                    words.assign(each, [(document if "-d" in arguments else None) or unknown], node)
            case "eval":
                self._nested(" ".join(arguments), node, (), shares=True)
            case "source" | "." if arguments:
                if not self._follow(arguments, (), shares=True):
                    self._shell.unread[unmarked(arguments[0])] = words.place(node)
            case _ if name in self._functions:
                return self._function(name, arguments, node)
            case _ if name not in _ONLY_PRINTS:
                self._program(fields, document, node)
        return None

    def _function(self, name: str, arguments: list[str], node: Node) -> Truth:
        words = self._words
        outer = {key: each for key, each in words.variables.items() if _is_positional(key)}
        words.variables = _with_arguments(words.variables, arguments, words.place(node))
        truth = self._block([self._functions[name]])
        self._left = None if self._left == "return" else self._left
        kept = {key: each for key, each in words.variables.items() if not _is_positional(key)}
        words.variables = kept | outer
        return truth

    def _program(self, fields: list[str], document: str | None, node: Node) -> None:
        """One that is another shell, or a script at hand, is read in its turn."""
        for index, word in enumerate(fields):
            wrappers, rest = tuple(fields[:index]), fields[index + 1 :]
            if _SHELL.fullmatch(word):
                flags = next((i for i, each in enumerate(rest) if each[:1] != "-"), len(rest))
                if rest[flags:] and any(re.fullmatch(r"-[a-z]*c", each) for each in rest[:flags]):
                    return self._nested(rest[flags], node, wrappers, shares=False)
                if document and not rest[flags:]:
                    return self._nested(document, node, wrappers, shares=False)
            elif word.endswith(".sh") and self._follow(fields[index:], wrappers, shares=False):
                return None
        words = self._words
        self._shell.commands.append(
            Command(
                (*self._wrappers, *fields),
                dict(words.variables),
                words.source,
                words.line or last_line(node),
                words.place(node),
            )
        )
        return None

    def _follow(self, fields: list[str], wrappers: tuple[str, ...], *, shares: bool) -> bool:
        shell, name = self._shell, base_name(fields[0])
        if name in shell.written:
            place, text = shell.written[name]
            source, _, line = place.rpartition(":")
            words = Expander(source, shell.doubts, {}, int(line))
        elif name in shell.files and name not in shell.followed and is_known(name):
            source, text = shell.files[name]
            words = Expander(source, shell.doubts, {}, None)
            shell.followed.add(name)
        else:
            return False
        self._enter(text, words, wrappers, None if shares else fields[1:])
        return True

    def _nested(self, text: str, node: Node, wrappers: tuple[str, ...], *, shares: bool) -> None:
        outer = self._words
        words = Expander(outer.source, outer.doubts, {}, outer.line or last_line(node))
        self._enter(text, words, wrappers, None if shares else [])

    def _enter(
        self, text: str, words: Expander, wrappers: tuple[str, ...], arguments: list[str] | None
    ) -> None:
        """With `arguments` it is a shell of its own, which gets only what is exported."""
        piece = _Piece(self._shell, words, (*self._wrappers, *wrappers))
        if arguments is None:
            words.variables, piece._functions = self._words.variables, self._functions
        else:
            exported = {k: each for k, each in self._words.variables.items() if each.is_exported}
            words.variables = _with_arguments(exported, arguments, words.source)
        piece.read(text)
        if arguments is None:
            self._words.variables = words.variables


def base_name(path: str) -> str:
    return posixpath.basename(plain(path))


def _is_positional(name: str) -> bool:
    return name.isdecimal() or name in ("@", "*", "#")


def _with_arguments(variables: Variables, arguments: Sequence[str], place: str) -> Variables:
    given = {str(number): text for number, text in enumerate([*arguments, *[""] * 9], start=1)}
    given |= {"@": "\0".join(arguments), "*": " ".join(arguments), "#": str(len(arguments))}
    kept = {name: each for name, each in variables.items() if not _is_positional(name)}
    return kept | {name: Variable((text,), place) for name, text in given.items()}


def _is_setup(statement: Node) -> bool:
    """Whether it is no test, so that `&&` after it only stops at a failure."""
    node = statement.get("Cmd", {})
    if node.get("Type") == "BinaryCmd":
        return node["Op"] == "&&" and _is_setup(node["X"]) and _is_setup(node["Y"])
    name = (
        node["Args"][0]["Parts"][0].get("Value")
        if "Args" in node and "Variant" not in node
        else None
    )
    is_command = node.get("Type") in ("CallExpr", "DeclClause")
    return is_command and name not in ("[", "test", "grep", "command", "which")
