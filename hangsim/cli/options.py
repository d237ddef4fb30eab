"""The arguments that several commands share, and the scenario that they add up to."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from hangsim.scenarios import (
    Expectation,
    Scenario,
    ScenarioError,
    load,
    parse_assignments,
    parse_expectation,
)
from hangsim.scenarios.files.loader import Source

from .output import complain

ScenarioArgument = Annotated[
    str,
    typer.Argument(
        metavar="SCENARIO", help="A YAML file, a name from `hangsim list`, or a file to import."
    ),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change the scenario: timeouts.process_group=2h, or load_model.takes=5m for a step.",
    ),
]
FaultOption = Annotated[
    list[str] | None,
    typer.Option(
        "--fault", metavar="SPEC", help="Add a fault: 'hang ranks=2 at=all_reduce nth=3'."
    ),
]
ExpectOption = Annotated[
    list[str] | None,
    typer.Option("--expect", metavar="KEY=VALUE", help="Exit 1 unless true: status=completed."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
LogsOption = Annotated[
    Path | None,
    typer.Option("--logs", metavar="DIR", help="Save each rank's standard error in DIR."),
]
HtmlOption = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Write the report as an HTML page.")
]
TraceOption = Annotated[
    Path | None, typer.Option("--trace", metavar="FILE", help="Write a trace for Perfetto.")
]


@dataclass(frozen=True)
class Request:
    """A scenario as the command line changed it."""

    scenario: Scenario
    expectation: Expectation | None
    """From `--expect`; it is checked as well as the scenario's own."""
    notes: list[str]


def request(
    source: str, sets: list[str] | None, faults: list[str] | None, expects: list[str] | None
) -> Request:
    from hangsim.importing import import_files, is_job_file

    given: Source = source
    if is_job_file(source):
        imported = import_files([source], Path(source).stem)
        to_edit = (
            f"To see or correct what was read: hangsim import {shlex.quote(source)} -o job.yaml"
        )
        complain("\n".join([*imported.report(), to_edit]))
        given = imported.data
    scenario = load(given, parse_assignments(sets or (), "--set"), faults or ())
    notes = []
    if (sets or faults) and scenario.expect is None and _has_expect(source):
        flag = "--set" if sets else "--fault"
        notes.append(f"The scenario's own expect is not checked, because {flag} changed the job.")
    return Request(scenario, expectation(expects), notes)


def expectation(expects: list[str] | None) -> Expectation | None:
    if not expects:
        return None
    return parse_expectation(parse_assignments(expects, "--expect"), "--expect")


def _has_expect(source: str) -> bool:
    try:
        return load(source).expect is not None
    except ScenarioError:
        return False
