"""The files that commands write.

They are checked before the work begins, which may take long and may not be repeatable.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from hangsim.diagnosis import Run
from hangsim.scenarios import ScenarioError

ForceOption = Annotated[bool, typer.Option("--force", help="Let -o replace a file.")]


def check_scenario_file(path: Path, inputs: Iterable[str], force: bool) -> None:
    """People edit scenarios, so one is replaced only when they ask."""
    _check("-o", path, inputs)
    if os.path.lexists(path) and not force:
        raise ScenarioError(f"-o {path}: the file exists. Name another, or add --force.")


def check_pictures(html: Path | None, trace: Path | None, inputs: Iterable[str]) -> None:
    taken = list(inputs)
    for flag, path in (("--html", html), ("--trace", trace)):
        if path:
            _check(flag, path, taken)
            taken.append(os.fspath(path))


def save(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ScenarioError(f"{path}: cannot be written: {error.strerror}. Name another.") from None


def save_pictures(
    html: Path | None, trace: Path | None, run: Run, beside: Run | None = None
) -> None:
    """Serves `--html` and `--trace`. For a crosscheck, `beside` is the simulated Run."""
    if html or trace:
        from hangsim.reports import pages

        runs = [beside, run] if beside else [run]
        if html:
            save(html, pages.run_page(*runs))
        if trace:
            save(trace, pages.perfetto_trace(*runs))


def _check(flag: str, path: Path, taken: Iterable[str]) -> None:
    if os.path.isdir(path):
        raise ScenarioError(f"{flag} {path}: this is a folder. Name a file.")
    if os.path.realpath(path) in map(os.path.realpath, taken):
        raise ScenarioError(f"{flag} {path}: the command already uses this file. Name another.")
    existing = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))
    if not os.access(existing, os.W_OK) or not (existing == path or os.path.isdir(existing)):
        raise ScenarioError(f"{flag} {path}: cannot be written. Name another.")
