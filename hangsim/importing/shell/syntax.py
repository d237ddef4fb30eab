"""A script's syntax tree, from shfmt's parser."""

import json
import re
import subprocess
from importlib import metadata
from typing import Any

from hangsim.scenarios import ScenarioError

#: As `shfmt --to-json` prints it. A field that is empty or false is left out.
Node = dict[str, Any]

_PATIENCE_S = 10


def parse(text: str, source: str, *, line: int | None = None) -> list[Node]:
    """The statements. `line` is where the text stands in `source`, if it is not the whole file."""
    shfmt = next(file for file in metadata.files("shfmt-py") or () if file.stem == "shfmt")
    command = [str(shfmt.locate()), "--language-dialect=bash", "--to-json"]
    try:
        done = subprocess.run(
            command, input=text.encode(errors="replace"), capture_output=True, timeout=_PATIENCE_S
        )
    except subprocess.TimeoutExpired:
        raise ScenarioError(f"{source}: the script is nested too deeply to read.") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").partition("\n")[0]
        at = re.search(r"(\d+):\d+: (.*)", said)
        place, problem = (f"{source}:{line or at[1]}", at[2]) if at else (source, said)
        raise ScenarioError(f"{place}: this is not valid bash: {problem}. Fix it, and try again.")
    statements: list[Node] = json.loads(done.stdout).get("Stmts", [])
    return statements


def first_line(node: Node) -> int:
    return int(node.get("Pos", {}).get("Line", 1))


def last_line(node: Node) -> int:
    return int(node.get("End", {}).get("Line", 1))
