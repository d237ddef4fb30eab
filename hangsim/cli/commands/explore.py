"""`hangsim explore`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from hangsim.scenarios import ScenarioError

from ..files import ForceOption, check_outputs, files_of_command, save_page, save_scenario
from ..options import HtmlOption, JsonOption
from ..output import CHECK_FAILED
from .inject import (
    BackendOption,
    CheckOption,
    CommandArgument,
    FakeGpusOption,
    PatienceOption,
    RerunOption,
    SameOption,
)

_INTERRUPTED = 130


def explore(
    command: CommandArgument = None,
    fake_gpus: FakeGpusOption = None,
    same: SameOption = None,
    check: CheckOption = None,
    rerun: RerunOption = False,
    faults: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Try only these faults: hang,kill,torn_write."),
    ] = None,
    patience: PatienceOption = "2h",
    budget: Annotated[str, typer.Option(metavar="DURATION", help="Wall-clock limit.")] = "10m",
    seed: Annotated[int, typer.Option(metavar="N", help="Sets the order of the trials.")] = 0,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Trials at once. One for each core by default.")
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Run only part I of N of the trials.")
    ] = None,
    tests: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="FILE", help="Write a pytest test for each finding."
        ),
    ] = None,
    force: ForceOption = False,
    backend: BackendOption = None,
    as_json: JsonOption = False,
    logs: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save each finding's logs in DIR.")
    ] = None,
    html: HtmlOption = None,
    fast_forward: Annotated[bool, typer.Option("--fast-forward", hidden=True)] = True,
) -> None:
    """Find where a job hangs or loses work, by injecting faults.

    The command runs hundreds of times, so give it a tiny model and a few steps. Have it write
    under {dir}, which is a fresh folder each time.
    """
    from hangsim.faultinject.exploring import search, writing
    from hangsim.reports import exploration as report

    if not command:
        raise ScenarioError(
            "explore needs a command: hangsim explore -- torchrun --nproc-per-node=2 "
            "--max-restarts=1 train.py --out '{dir}'"
        )
    inputs = [*files_of_command(command), *files_of_command([check or command[0]])]
    check_outputs(inputs, scenario=tests, force=force, html=html, logs=logs)
    # A CI runner's time limit comes as SIGTERM, and should leave the report so far.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with report.following(budget) as follow:
            found = search.explore(
                command,
                same=same or (),
                check=check,
                rerun=rerun,
                faults=faults,
                patience=patience or "",
                budget=budget,
                seed=seed,
                jobs=jobs,
                shard=shard,
                fake_gpus=fake_gpus,
                backend=backend,
                logs=logs,
                progress=follow,
            )
        status = CHECK_FAILED if found.own else 0
    except search.SearchInterrupted as interrupted:
        found, status = interrupted.exploration, _INTERRUPTED
    if as_json:
        print(found.to_json())
    else:
        report.show(found, tests)
    if tests and (found.trials or not status):
        terms = search.TrialTerms.of(
            command, same or (), check, rerun, patience, backend, fake_gpus
        )
        save_scenario(tests, writing.tests_for(found, terms, tests), force)
    if html:
        from hangsim.reports import pages

        save_page(html, pages.exploration_page(found))
    sys.exit(status)
