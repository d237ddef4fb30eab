"""`hangsim list`, `show` and `schema`."""

import json
import re
import sys

from rich.table import Table

from hangsim.reports import terminal
from hangsim.scenarios import library, load, read, schema

from ..options import JsonOption, ScenarioArgument


def list_scenarios(as_json: JsonOption = False) -> None:
    """List the scenarios that come with hangsim."""
    scenarios = [load(name) for name in library()]
    if as_json:
        rows = [{"name": each.name, "description": each.description} for each in scenarios]
        print(json.dumps(rows, indent=2))
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    for scenario in scenarios:
        table.add_row(scenario.name, re.split(r"(?<=\.) ", scenario.description)[0])
    terminal.console().print(table)


def show(scenario: ScenarioArgument) -> None:
    """Print a scenario's YAML, to read or to copy."""
    text = read(scenario)
    sys.stdout.write(terminal.printable(text) if sys.stdout.isatty() else text)


def print_schema() -> None:
    """Print the JSON Schema of scenario files, for editors."""
    print(json.dumps(schema(), indent=2))
