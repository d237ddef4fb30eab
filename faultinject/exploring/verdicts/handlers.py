"""Finds the user's `except` or `suppress` that kept an error from ending the job."""

import ast
import contextlib
import tokenize
from collections.abc import Iterable, Iterator

from ...evidence.stacks import Frame, own_frames
from ..trials.trial import Blow
from ..trials.visits import Trace, named


def swallower(blow: Blow, traces: Iterable[Trace]) -> str | None:
    """Around the fault if that raised, or else around another rank's error."""
    for trace in sorted(traces, key=lambda each: each is not blow.trace):
        for error in trace.process.errors:
            stack = [*error.stack]
            if trace is blow.trace and blow.visit:
                stack += blow.visit.site.lines
            folders = trace.process.python.folders
            own = [] if error.is_fatal or error.is_logged else own_frames(stack, folders)
            if found := next(filter(None, map(_handler_around, own)), None):
                return named(found)
    return None


def _handler_around(frame: Frame) -> Frame | None:
    with contextlib.suppress(OSError, SyntaxError, ValueError), tokenize.open(frame.file) as file:
        if lines := list(_handlers(ast.parse(file.read()), frame.line)):
            return frame._replace(line=lines[-1])
    return None


def _handlers(node: ast.AST, line: int) -> Iterator[int]:
    """Outermost first, less those that only pass the error on."""
    if isinstance(node, ast.Try) and _holds(node.body, line):
        kept = [each for each in node.handlers if not isinstance(each.body[-1], ast.Raise)]
        yield from (each.lineno for each in kept[-1:])
    elif isinstance(node, ast.With) and _holds(node.body, line):
        yield from (node.lineno for item in node.items if "suppress(" in ast.unparse(item))
    for child in ast.iter_child_nodes(node):
        yield from _handlers(child, line)


def _holds(body: list[ast.stmt], line: int) -> bool:
    return body[0].lineno <= line <= (body[-1].end_lineno or 0)
