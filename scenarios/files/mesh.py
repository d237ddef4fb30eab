"""Makes the groups of `parallel` right after init, as `init_device_mesh` does."""

from collections.abc import Iterator
from typing import Any

from ..fields import squashed
from .document import Document


def make_mesh_groups(document: Document) -> None:
    """Adds a new_group step for each that the program uses and does not make itself."""
    parallel, program = document.data.get("parallel"), document.data.get("program")
    if not (isinstance(parallel, dict) and isinstance(program, list)):
        return
    steps = list(_steps(program))
    used = [step.get("group") for step in steps]
    made = [step.get("group") for step in steps if _is(step, "new_group")]
    missing = [name for name in map(squashed, parallel) if name in used and name not in made]
    after = next((index + 1 for index, step in enumerate(program) if _is(step, "init")), None)
    if after is None or not missing:
        return
    program[after:after] = [{"op": "new_group", "group": name} for name in missing]
    moved = {}
    for path, place in document.places.items():
        if path[:1] == ("program",) and path[1:] and int(path[1]) >= after:
            path = ("program", int(path[1]) + len(missing), *path[2:])
        moved[path] = place
    document.places = moved


def _is(step: Any, op: str) -> bool:
    return isinstance(step, dict) and squashed(step.get("op")) == squashed(op)


def _steps(steps: Any) -> Iterator[dict[str, Any]]:
    for step in steps if isinstance(steps, list) else ():
        if isinstance(step, dict):
            yield step
            yield from _steps(step.get("body"))
