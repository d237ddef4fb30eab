"""From a file, a library name or a mapping to a checked Scenario."""

import copy
import os
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from .. import checks
from ..errors import ScenarioError, quoted, way_out
from ..expectation import Expectation
from ..faults import AnyFault, Fault
from ..scenario import Scenario
from .document import MAX_BYTES, Document, decode, parse
from .mesh import make_mesh_groups
from .overrides import override
from .validation import placed, validate

LIBRARY = Path(__file__).parents[1] / "library"

Source = str | os.PathLike[str] | Mapping[str, Any] | Scenario


def load(
    source: Source,
    overrides: Mapping[str, Any] | None = None,
    faults: Iterable[Fault | str] = (),
) -> Scenario:
    """Reads a scenario from a file, the library, a mapping or another Scenario.

    `overrides` are as for `--set`, and `faults` are added to the scenario's own. Either makes it
    another job than the one its `expect` describes, so that is dropped.
    """
    document = _document(source)
    faults = list(faults)
    if overrides or faults:
        document.data.pop("expect", None)
    make_mesh_groups(document)
    for key, value in (overrides or {}).items():
        override(document, key, value, f"--set {key}")
    make_mesh_groups(document)
    for fault in faults:
        if document.data.get("faults") is None:
            document.data["faults"] = []
        if isinstance(listed := document.data["faults"], list):
            document.written_at(("faults", len(listed)), f"--fault {quoted(str(fault))}")
            listed.append(fault)
    scenario = validate(_scenario_adapter(), document)
    if mistakes := checks.mistakes(scenario):
        raise placed(mistakes, document)
    return scenario


def parse_fault(spec: str) -> Fault:
    """A fault from the words that `--fault` takes."""
    return validate(_fault_adapter(), Document(spec, f"--fault {quoted(spec)}"))


@cache
def _fault_adapter() -> TypeAdapter[Fault]:
    return TypeAdapter[Fault](AnyFault)


def parse_expectation(fields: Mapping[str, Any], place: str = "expect") -> Expectation:
    return validate(TypeAdapter(Expectation), Document(dict(fields), place))


def library() -> list[str]:
    """The names of the scenarios that come with hangsim."""
    return sorted(path.stem for path in LIBRARY.glob("*.yaml"))


def read(source: str | os.PathLike[str]) -> str:
    """The text of a file, or else of the library's scenario of that name."""
    name = os.fspath(source)
    path = LIBRARY / f"{name}.yaml" if name in library() and not os.path.isfile(name) else name
    try:
        with open(path, "rb") as file:
            return decode(file.read(MAX_BYTES + 1), name)
    except FileNotFoundError:
        hint = way_out(name, library())
        hint = hint if hint.startswith("Did") else "`hangsim list` shows the library."
        raise ScenarioError(f"{name}: no such file or library scenario. {hint}") from None
    except (OSError, ValueError) as error:
        if isinstance(error, ScenarioError):
            raise
        reason = getattr(error, "strerror", None) or error
        raise ScenarioError(f"{name}: cannot be read: {reason}. Name a YAML file.") from None


def schema() -> dict[str, Any]:
    """The JSON Schema of scenario files."""
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return draft | Scenario.model_json_schema()


def _document(source: Source) -> Document:
    if isinstance(source, Scenario):
        return Document(source.model_dump(mode="json", exclude_none=True), source.name)
    if isinstance(source, Mapping):
        return Document(copy.deepcopy(dict(source)), str(source.get("name", "scenario")))
    document = parse(read(source), os.fspath(source))
    if not isinstance(document.data, dict):
        found = "it is empty" if document.data is None else f"it holds {quoted(document.data)}"
        raise ScenarioError(
            f"{document.source}:1: this is no scenario: {found}. A scenario has cluster and "
            "program; `hangsim show rank0-slow-load` prints one."
        )
    document.data.setdefault("name", os.fsencode(Path(source).stem).decode(errors="replace"))
    return document


@cache
def _scenario_adapter() -> TypeAdapter[Scenario]:
    return TypeAdapter(Scenario)
