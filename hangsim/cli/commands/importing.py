"""`hangsim import`."""

from pathlib import Path
from typing import Annotated

import typer

from hangsim.reports import terminal
from hangsim.scenarios import load

from ..files import ForceOption, check_outputs, save_scenario
from ..output import CHECK_FAILED, complain


def import_job(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="An sbatch script or a PyTorchJob, Accelerate's YAML, DeepSpeed's JSON.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Save the scenario, and do not print it."
        ),
    ] = None,
    into: Annotated[
        str | None,
        typer.Option("--into", metavar="RECORDING", help="Take the program from this scenario."),
    ] = None,
    force: ForceOption = False,
) -> None:
    """Make a scenario from the files that start a job. None of them is run."""
    from hangsim.importing import import_files
    from hangsim.simulator import simulate

    check_outputs([*files, *filter(None, [into])], scenario=output, force=force)
    imported = import_files(files, (output or Path(files[0])).stem, into)
    scenario = load(imported.data)
    if output:
        save_scenario(output, imported.text, force)
        size = f"{scenario.world_size:,} ranks under {scenario.stack.launcher}"
        print(terminal.printable(f"Wrote {output}: {size}."))
        for line in imported.report():
            print(terminal.printable(line))
    else:
        print(imported.text, end="")
    if into and (run := simulate(scenario)).status != "completed":
        complain(f"FAILED: at this size the recording does not complete: {run.explanation}")
        raise typer.Exit(CHECK_FAILED)
