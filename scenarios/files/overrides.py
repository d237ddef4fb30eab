"""`--set timeouts.process_group=2h`: changes to a document before it is validated."""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import Path, ScenarioError, dotted, quoted, way_out
from ..scenario import Scenario
from .document import Document, parse


def parse_assignments(texts: Iterable[str], flag: str) -> dict[str, Any]:
    """The keys and values of `KEY=VALUE` arguments; a value is read as YAML."""
    assignments = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not key or not equals:
            raise ScenarioError(f"{flag} {quoted(text)}: write it as KEY=VALUE.")
        if key in assignments:
            raise ScenarioError(f"{flag} {key}: the key {quoted(key)} is repeated. Keep one.")
        assignments[key] = parse(value, f"{flag} {key}").data
    return assignments


def override(document: Document, key: str, value: Any, place: str) -> None:
    """Sets a dotted key. Its first part may be a step's name, and then means every such step."""
    head, *rest = re.sub(r"\[(\d+)\]", r".\1", key).split(".")
    named = list(_named_steps(document.data.get("program"), ("program",)))
    if head in Scenario.model_fields:
        starts: list[Path] = [(head,)]
    else:
        starts = [path for name, path in named if name == head]
    if not starts:
        hint = way_out(head, [*Scenario.model_fields, *(name for name, _ in named)])
        raise ScenarioError(f"{place}: {quoted(head)} is no key and no step's name. {hint}")
    for start in starts:
        document.written_at(_assign(document.data, (*start, *rest), value, place), place)


def _assign(data: Any, keys: Path, value: Any, place: str) -> Path:
    path: Path = ()
    for key in keys:
        if isinstance(data, list):
            if not re.fullmatch(r"\d{1,9}", str(key)) or int(key) >= len(data):
                raise ScenarioError(
                    f"{place}: {dotted(path)} has {len(data)} items, counted from 0, "
                    f"and no item {quoted(key)}."
                )
            key = int(key)
        elif not isinstance(data, dict):
            raise ScenarioError(
                f"{place}: {dotted(path)} is {quoted(data)}, which has no {quoted(key)}. "
                "Set it whole."
            )
        path = (*path, key)
        if len(path) == len(keys):
            data[key] = copy.deepcopy(value)
        elif isinstance(data, dict) and data.get(key) is None:
            data[key] = {}
        data = data[key]
    return path


def _named_steps(steps: Any, path: Path) -> Iterator[tuple[str, Path]]:
    for index, step in enumerate(steps if isinstance(steps, list) else ()):
        if isinstance(step, dict):
            if isinstance(step.get("name"), str):
                yield step["name"], (*path, index)
            yield from _named_steps(step.get("body"), (*path, index, "body"))
