"""YAML (or JSON) as plain data that remembers the line of every value.

Scalars stay text, so that YAML's own guesses (`2.10` as 2.1, `10:00` as 600) never apply and each
field reads its value by its own rules.
"""

import json
import re
import warnings
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from ..errors import Path, ScenarioError, dotted, quoted

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
_JSON = re.compile(r'\s*(//|\{\s*(//|"))')
#: Editors allow `//` in JSON, and so does DeepSpeed.
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*"?)|(?<![^\s,{])//.*')


@dataclass
class Document:
    """A scenario file's values, and the line or option at which each was written."""

    data: Any
    source: str
    places: dict[Path, str] = field(default_factory=dict)

    def place(self, path: Path) -> str:
        """Where the value at `path`, or the nearest one around it, was written."""
        while path and path not in self.places:
            path = path[:-1]
        return self.places.get(path, self.source)

    def written_at(self, path: Path, place: str) -> None:
        """Records that all under `path` now comes from `place`."""
        kept = {known: at for known, at in self.places.items() if known[: len(path)] != path}
        self.places = kept | {path: place}


def decode(content: bytes, source: str) -> str:
    if len(content) > MAX_BYTES:
        raise ScenarioError(f"{source}: over the limit of {MAX_BYTES:,} bytes. Use a loop step.")
    try:
        # YAML tells UTF-8, UTF-16 and UTF-32 apart by the same rule as JSON, which needs no guess.
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ScenarioError(f"{source}:{line}: this is not UTF-8 text. Save it as UTF-8.") from None


def parse(text: str, source: str) -> Document:
    document = Document(None, source)
    if _JSON.match(text):
        text = _STRING_OR_COMMENT.sub(r"\1", text)
    root = _compose(text.replace("\N{NO-BREAK SPACE}", " "), source)
    if root is not None:
        document.data = _Converter(document).convert(root, ())
    return document


def _compose(text: str, source: str) -> Node | None:
    if re.search(rf"(?:[\[{{]\s*){{{MAX_DEPTH + 1}}}", text):
        # The parser takes quadratic time to find this out.
        raise ScenarioError(f"{source}: nested more than {MAX_DEPTH} deep.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            node: Node | None = YAML(typ="safe", pure=True).compose(text)
        return node
    except RecursionError:
        raise ScenarioError(f"{source}: nested more than {MAX_DEPTH} deep.") from None
    except (YAMLError, ValueError, AssertionError, OverflowError) as error:
        if "\t" in text:
            indented = re.sub(r"(?m)^[ \t]+", lambda lead: lead[0].expandtabs(2), text)
            return _compose(indented.replace("\t", " "), source)
        if isinstance(error, MarkedYAMLError) and (mark := error.problem_mark):
            begun = error.context_mark.line if error.context_mark else mark.line
            context = f" ({error.context}, from line {begun + 1})" if begun != mark.line else ""
            raise ScenarioError(
                f"{source}:{mark.line + 1}: this is not valid YAML: {error.problem}{context}. "
                "Check the indentation, brackets and quotes."
            ) from None
        first_line = str(error).partition("\n")[0]
        raise ScenarioError(f"{source}: this is not valid YAML: {first_line}.") from None


def _text(node: ScalarNode) -> str:
    """JSON escapes an emoji as two halves, which YAML's parser leaves apart."""
    return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


class _Converter:
    """Turns YAML's nodes into a Document, within the limits on depth and size."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.values = 0

    def convert(self, node: Node, path: Path, depth: int = 0) -> Any:
        place = self.place(node)
        self.document.places[path] = place
        self.values += 1
        if depth > MAX_DEPTH:
            raise ScenarioError(f"{place}: nested more than {MAX_DEPTH} deep.")
        if self.values > MAX_VALUES:
            raise ScenarioError(f"{place}: more than {MAX_VALUES:,} values, aliases expanded.")
        if isinstance(node, ScalarNode):
            return None if str(node.tag) == _NULL else _text(node)
        if isinstance(node, MappingNode):
            return self.mapping(node, path, depth + 1)
        return [self.convert(item, (*path, at), depth + 1) for at, item in enumerate(node.value)]

    def mapping(self, node: MappingNode, path: Path, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise ScenarioError(f"{self.place(key)}: a key must be a word. Remove a bracket.")
            if str(key.tag) == _MERGE:
                bases = self.convert(value, path, depth)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise ScenarioError(f"{self.place(key)}: << takes a mapping's alias.")
                    merged = base | merged
                continue
            name = _text(key)
            inner = (*path, name)
            if name in own:
                raise ScenarioError(
                    f"{self.place(key)}: {dotted(inner)}: the key {quoted(name)} is repeated "
                    f"(first at {self.document.place(inner)}). Keep one."
                )
            own[name] = self.convert(value, inner, depth)
            self.document.places[inner] = self.place(key)
        return merged | own

    def place(self, node: Node) -> str:
        return f"{self.document.source}:{node.start_mark.line + 1}"
