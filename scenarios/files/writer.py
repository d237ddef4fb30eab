"""Writes a scenario as the library's files are laid out: a line a section, a group or a step."""

import io
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from ..errors import Path
from .document import parse

_REMARK_COLUMN = 30
_WORD_OR_QUANTITY = re.compile(r"[A-Za-z_][\w-]*|\d+(\.\d+)?[a-zA-Z][\w.]*")
"""Other text is quoted. Left to itself ruamel.yaml writes some, `?a` say, that it cannot read."""


def to_yaml(
    document: Mapping[str, Any],
    comment: Iterable[str] = (),
    remarks: Mapping[Path, str] | None = None,
) -> str:
    """The text of a scenario that is given as plain data, under the lines of a comment.

    Each of `remarks` is written beside the key or the step at its path.
    """
    root = CommentedMap({key: _styled(part) for key, part in without_blanks(document).items()})
    if "groups" in root:
        root["groups"].fa.set_block_style()
    for path in remarks or ():
        section: Any = root
        for key in path[:-1] if path[0] != "program" else ():
            section = section.get(key, CommentedMap())
            section.fa.set_block_style()
    if lines := [row for line in comment for row in line.splitlines() or [""]]:
        root.yaml_set_start_comment("\n".join(_comment(line) for line in lines))
    yaml, text = YAML(), io.StringIO()
    yaml.width = sys.maxsize
    # Escaped, a no-break space or a byte that is not UTF-8 in a user's text is read back as it was.
    yaml.allow_unicode = False
    yaml.indent(sequence=4, offset=2)
    yaml.dump(root, text)
    return _remarked(text.getvalue(), remarks) if remarks else text.getvalue()


def _remarked(text: str, remarks: Mapping[Path, str]) -> str:
    places, lines = parse(text, "").places, text.split("\n")
    for path, remark in remarks.items():
        if path in places:
            number = int(places[path].lstrip(":")) - 1
            lines[number] = f"{lines[number]:<{_REMARK_COLUMN}}  {_comment(remark)}"
    return "\n".join(lines)


def _comment(text: str) -> str:
    """YAML allows no control character, even in a comment."""
    return f"# {''.join(each if each.isprintable() else ' ' for each in text)}".rstrip()


def without_blanks(value: Any) -> Any:
    """Leaves out, at any depth, the keys whose value is None or has nothing in it."""
    if isinstance(value, list):
        return [without_blanks(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    kept = {key: without_blanks(item) for key, item in value.items()}
    return {key: item for key, item in kept.items() if item not in (None, {}, [])}


def _styled(value: Any) -> Any:
    """All on one line, but for a list of steps or faults, and a loop that holds one."""
    styled: CommentedMap | CommentedSeq
    if isinstance(value, list):
        styled = CommentedSeq(map(_styled, value))
        fits_a_line = not any(isinstance(item, dict) for item in value)
    elif isinstance(value, dict):
        styled = CommentedMap({key: _styled(item) for key, item in value.items()})
        fits_a_line = "body" not in value
    elif isinstance(value, str) and not _WORD_OR_QUANTITY.fullmatch(value):
        return DoubleQuotedScalarString(value)
    else:
        return value
    if fits_a_line:
        styled.fa.set_flow_style()
    return styled
