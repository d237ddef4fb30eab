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
_EXITS_0 = "The job failed, but hangsim exits 0. To make CI fail, add --expect status=completed."

CommandArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="-- COMMAND", help="torchrun ... train.py, or any other command."),
]
DeadlineOption = Annotated[
    str | None,
    typer.Option(
        metavar="DURATION", help="End the job after this long, and print the ranks' stacks."
    ),
]
BackendOption = Annotated[
    str | None,
    typer.Option(
        metavar="gloo|nccl|nccl-emulated",
        help="nccl-emulated fails as NCCL does, on a CPU; nccl lets ranks share a GPU.",
    ),
]
FakeGpusOption = Annotated[
    int | None,
    typer.Option(metavar="N", help="Run a GPU-only script on the CPU, as if each node had N GPUs."),
]
FastForwardOption = Annotated[
    bool,
    typer.Option(
        "--fast-forward", help="Keep the real timeouts, and skip the time in which all ranks wait."
    ),
]
RunDirOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A folder that all nodes share, each running hangsim."),
]

SameOption = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="This file in {dir} must end up as in a healthy run."),
]
CheckOption = Annotated[
    str | None,
    typer.Option(metavar="CMD", help="This command must exit 0 after a job that completes."),
]
RerunOption = Annotated[
    bool,
    typer.Option("--rerun", help="Start a failed command once more, as a scheduler would."),
]
PatienceOption = Annotated[
    str | None,
    typer.Option(
        metavar="DURATION", help="A job is hung after this long without progress, on its clock."
    ),
]


def inject(
    command: CommandArgument = None,
    faults: FaultOption = None,
    fast_forward: FastForwardOption = False,
    deadline: DeadlineOption = None,
    cap_timeouts: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="Shorten the job's timeouts to this, except that of init."
        ),
    ] = None,
    backend: BackendOption = None,
    fake_gpus: FakeGpusOption = None,
    run_dir: RunDirOption = None,
    expects: ExpectOption = None,
    as_json: JsonOption = False,
    logs: LogsOption = None,
    html: HtmlOption = None,
    trace: TraceOption = None,
    patience: PatienceOption = None,
    same: SameOption = None,
    check: CheckOption = None,
    rerun: RerunOption = False,
) -> None:
    """Inject faults into an unchanged job, and report what it did.

    With --patience, --same, --check or --rerun it runs one trial as explore does: fast-forwarded,
    with a fresh folder for {dir}, and with exit status 1 for a finding.
    """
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
    output, findings = (_STDERR if as_json else _STDOUT, _STDERR), None
    try:
        if patience or same or check or rerun:
            from hangsim.faultinject.exploring import single

            _refuse_in_a_trial(deadline=deadline, cap_timeouts=cap_timeouts, run_dir=run_dir)
            terms = single.TrialTerms.of(
                command, same or (), check, rerun, patience, backend, fake_gpus
            )
            run, verdict = single.try_faults(terms, faults or (), logs=logs, output=output)
            findings = [verdict.summary] if verdict.summary else []
        else:
            run = injection.inject(
                command,
                faults=faults or (),
                backend=backend,
                fake_gpus=fake_gpus,
                fast_forward=fast_forward,
                deadline=deadline,
                cap_timeouts=cap_timeouts,
                logs=logs,
                run_dir=run_dir,
                output=output,
            )
    except Interrupted as interrupted:
        _show(interrupted.run, as_json, as_expected=False)
        sys.exit(_INTERRUPTED)
    if run.ranks:
        save_pictures(html, trace, run)
    elif html or trace:
        complain("No picture was written: the job had no ranks.")
    failures = failed_checks(run, [expected])
    if findings is not None:
        failures += findings
    elif run.status == "hung" and not (expected and expected.status):
        failures.append("the job hung. If it should, say --expect status=hung")
    _show(run, as_json, as_expected=expected is not None and not failures)
    if failures:
        complain("\n".join(f"FAILED: {failure}" for failure in failures))
        raise typer.Exit(CHECK_FAILED)
    if run.status == "failed" and not (expected and expected.status):
        print(f"\n{_EXITS_0}", file=sys.stderr if as_json else sys.stdout)


def _refuse_in_a_trial(**options: object) -> None:
    if name := next((name for name, value in options.items() if value is not None), None):
        raise ScenarioError(
            f"--{name.replace('_', '-')}: with --patience, --same, --check or --rerun, the job "
            "runs on one machine under its real timeouts, until the patience ends. Leave it out."
        )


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
