"""`hangsim inject`."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from hangsim.reports import terminal
from hangsim.scenarios import ScenarioError

from ..files import check_outputs, files_of_command, save_pictures
from ..options import (
    ExpectOption,
    FaultOption,
    HtmlOption,
    JsonOption,
    LogsOption,
    TraceOption,
    expectation,
)
from ..output import CHECK_FAILED, complain, failed_checks

if TYPE_CHECKING:
    from hangsim.faultinject.report import ObservedRun

_INTERRUPTED = 130
_STDOUT, _STDERR = 1, 2

CommandArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="-- COMMAND", help="torchrun ... train.py, or any other command."),
]
DeadlineOption = Annotated[
    str | None,
    typer.Option(
        metavar="DURATION", help="Take each rank's stack and end the job after this long."
    ),
]
BackendOption = Annotated[
    str | None,
    typer.Option(
        metavar="gloo|nccl|nccl-emulated",
        help="nccl-emulated fails as NCCL does, on a CPU; nccl lets ranks share a GPU.",
    ),
]
RunDirOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A folder that all nodes share, each running hangsim."),
]


def inject(
    command: CommandArgument = None,
    faults: FaultOption = None,
    deadline: DeadlineOption = None,
    cap_timeouts: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="Shorten the job's timeouts to this, start-up excepted."
        ),
    ] = None,
    backend: BackendOption = None,
    run_dir: RunDirOption = None,
    expects: ExpectOption = None,
    as_json: JsonOption = False,
    logs: LogsOption = None,
    html: HtmlOption = None,
    trace: TraceOption = None,
) -> None:
    """Run an unmodified job with faults in it, and report what it did."""
    from hangsim.faultinject import injection
    from hangsim.faultinject.supervisor import Interrupted

    if not command:
        raise ScenarioError(
            "inject needs a command: hangsim inject --fault 'kill ranks=1 at=all_reduce' "
            "-- torchrun --nproc-per-node=2 train.py"
        )
    check_outputs(files_of_command(command), html=html, trace=trace, logs=logs, run_dir=run_dir)
    expected = expectation(expects)
    # A CI runner's time limit comes as SIGTERM, and the stacks are wanted most just then.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run = injection.inject(
            command,
            faults=faults or (),
            backend=backend,
            deadline=deadline,
            cap_timeouts=cap_timeouts,
            logs=logs,
            run_dir=run_dir,
            output=(_STDERR if as_json else _STDOUT, _STDERR),
        )
    except Interrupted as interrupted:
        _show(interrupted.run, as_json, as_expected=False)
        sys.exit(_INTERRUPTED)
    if run.ranks:
        save_pictures(html, trace, run)
    elif html or trace:
        complain("No picture was written: the job had no ranks.")
    failures = failed_checks(run, [expected])
    if run.status == "hung" and not (expected and expected.status):
        failures.append("the job hung. If it should, say --expect status=hung")
    _show(run, as_json, as_expected=expected is not None and not failures)
    if failures:
        complain("\n".join(f"FAILED: {failure}" for failure in failures))
        raise typer.Exit(CHECK_FAILED)


def _show(run: "ObservedRun", as_json: bool, as_expected: bool) -> None:
    if as_json:
        print(run.to_json())
        return
    print()
    terminal.show(run, as_expected=as_expected)
    out = terminal.console()
    for heading, *frames in run.stack_reports():
        out.print()
        terminal.paragraph(out, Text(terminal.printable(heading), "bold"))
        out.print(terminal.printable("\n".join(frames)), soft_wrap=True)
