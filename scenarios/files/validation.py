"""Turns what pydantic and the checks find into messages that name place, value and way out."""

from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from ..errors import Mistake, Path, ScenarioError, dotted, quoted
from .document import Document

_MOST_SHOWN = 8
_PROBLEMS = {
    "bool_parsing": "{value} is not true or false.",
    "bool_type": "{value} is not true or false.",
    "string_type": "{value} is not text. Put it in quotes.",
    "model_type": "{value} is not a mapping. Write it as {{key: value}}.",
    "dict_type": "{value} is not a mapping. Write it as {{key: value}}.",
    "tuple_type": '{value} is not a list. Start each item with "- ".',
    "too_short": "it is empty. Add a step, such as {{op: init}}.",
    "missing": "this key is missing. Add it.",
    "less_than_equal": "{value} is too large. The most is {le}.",
}

T = TypeVar("T")


def validate(adapter: TypeAdapter[T], document: Document) -> T:
    try:
        return adapter.validate_python(document.data)
    except ValidationError as error:
        details = error.errors()
        # A list whose only items are wrong is also reported as empty.
        real = [d for d in details if not (d["type"] == "too_short" and d["input"])]
        raise placed((_mistake(detail, document.data) for detail in real), document) from None


def placed(mistakes: Iterable[Mistake], document: Document) -> ScenarioError:
    lines = [
        ": ".join(filter(None, (document.place(mistake.path), dotted(mistake.path), str(mistake))))
        for mistake in mistakes
    ]
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN:] = [f"... and {len(lines) - _MOST_SHOWN} more."]
    return ScenarioError("\n".join(lines))


def _mistake(detail: ErrorDetails, data: Any) -> Mistake:
    path = _without_tags(detail["loc"], data)
    context = detail.get("ctx", {})
    if isinstance(cause := context.get("error"), ValueError):
        return Mistake((*path, *(cause.path if isinstance(cause, Mistake) else ())), str(cause))
    template = _PROBLEMS.get(detail["type"], "{value} does not fit here. {reason}.")
    fields = {**context, "value": quoted(detail["input"]), "reason": detail["msg"]}
    return Mistake(path, template.format(**fields))


def _without_tags(location: Path, data: Any) -> Path:
    """Pydantic names the member of each union that it tried; the user wrote no such level."""
    path: list[str | int] = []
    tag_is_next = not (isinstance(data, dict) and "fault" not in data)
    for part in location:
        if tag_is_next or str(part).startswith("<"):
            tag_is_next = False
            continue
        tag_is_next = isinstance(part, int) and path != ["monitors"]
        path.append(part)
    return tuple(path)
