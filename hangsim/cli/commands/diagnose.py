"""`hangsim diagnose`."""

from __future__ import annotations

import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from hangsim.reports import terminal
from hangsim.scenarios import RankSet, ScenarioError

from ..files import ForceOption, check_outputs, save_scenario
from ..options import JsonOption
from ..output import CHECK_FAILED, complain

if TYPE_CHECKING:
    from hangsim.diagnosis.postmortem import Diagnosis


def diagnose(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH...",
            help="Logs, Flight Recorder dumps, or folders or zips of them. - is standard input.",
        ),
    ] = None,
    world_size: Annotated[
        int | None,
        typer.Option(metavar="N", help="The job's world size, so that silent ranks are noticed."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="Write a scenario of the failure."),
    ] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Find the first failure in a job's logs, and its culprit."""
    from hangsim.diagnosis import postmortem
    from hangsim.diagnosis.postmortem import sources
    from hangsim.reports.progress import share_done

    paths = paths or ([] if sys.stdin is None or sys.stdin.isatty() else ["-"])
    if output:
        inputs = (each.path or "/dev/stdin" for each in sources.find(paths))
        check_outputs(inputs, scenario=output, force=force)
        if sources.would_find(paths, output):
            raise ScenarioError(
                f"-o {output}: it would be read as one of the logs. End its name in .yaml."
            )
    with share_done("Reading") as progress:
        diagnosis = postmortem.diagnose(paths, world_size=world_size, progress=progress)
    scenario = _write_scenario(diagnosis, output, force) if output else None
    if as_json:
        notes = [*diagnosis.notes, scenario] if scenario else diagnosis.notes
        print(diagnosis.model_copy(update={"notes": notes}).to_json())
    else:
        _show(diagnosis, scenario)
    if output and not scenario:
        why = "no scenario tried fails so" if diagnosis.symptom else "there is no failure to repeat"
        complain(f"{output} was not written: {why}.")
        raise typer.Exit(CHECK_FAILED)


def _write_scenario(diagnosis: Diagnosis, output: Path, force: bool) -> str | None:
    """Says what was written, if anything was."""
    from hangsim.experiments.reproduction import reproduce

    found = reproduce(diagnosis, re.sub(r"[^\w.-]", "-", output.stem, flags=re.ASCII))
    if found is None:
        return None
    save_scenario(output, found.yaml, force)
    lacks = f", but not {', '.join(found.different)}" * bool(found.different)
    return (
        f"Wrote {output}. Simulated, it gives {', '.join(found.same)}{lacks}. "
        f"Run it on real processes: hangsim run {shlex.quote(str(output))}"
    )


def _show(diagnosis: Diagnosis, scenario: str | None) -> None:
    out = terminal.console()
    nothing = "no known failure" if diagnosis.evidence else "no failure"
    headline = Text(diagnosis.symptom or nothing, "bold red" if diagnosis.symptom else "bold")
    if diagnosis.culprits:
        headline.append(f", culprit {RankSet(diagnosis.culprits).label}", "not bold default")
        headline.append(f" ({diagnosis.confidence} confidence)", "not bold dim default")
    elif diagnosis.symptom:
        headline.append(", culprit unknown", "not bold default")
    out.print(headline)
    terminal.paragraph(out, diagnosis.explanation)
    for each in diagnosis.evidence:
        place = each.file if each.line is None else f"{each.file}:{each.line}"
        writer = "" if each.rank is None else f", rank {each.rank}"
        out.print()
        out.print(
            Text(_shown(f"{place}{writer}: {each.shows}", out.encoding), "dim"), soft_wrap=True
        )
        # Unwrapped, so that the line can be searched for.
        out.print("  " + _shown(each.text, out.encoding), soft_wrap=True)
    out.print()
    echoes = f"{', '.join(diagnosis.echoes)}: later, or caused by the first failure"
    sections = (
        ("Echoes", [echoes] * bool(diagnosis.echoes)),
        ("Next", diagnosis.next_steps),
        ("Notes", [_shown(note, out.encoding) for note in diagnosis.notes]),
        ("Scenario", [_shown(scenario, out.encoding)] if scenario else []),
    )
    terminal.print_sections(out, sections)


def _shown(text: str, encoding: str) -> str:
    """A log's text on one line, and in what the terminal can print."""
    return terminal.printable(text.replace("\n", " ")).encode(encoding, "replace").decode(encoding)
