"""`hangsim record`."""

from pathlib import Path
from typing import Annotated

import typer

from hangsim.reports import terminal
from hangsim.scenarios import ScenarioError, format_duration, load, walk

from ..files import ForceOption, check_outputs, files_of_command, save_scenario
from ..output import CHECK_FAILED, complain
from .inject import (
    BackendOption,
    CommandArgument,
    DeadlineOption,
    FakeGpusOption,
    FastForwardOption,
    RunDirOption,
)


def record(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The scenario to write.")
    ],
    command: CommandArgument = None,
    deadline: DeadlineOption = None,
    backend: BackendOption = None,
    fake_gpus: FakeGpusOption = None,
    fast_forward: FastForwardOption = False,
    run_dir: RunDirOption = None,
    force: ForceOption = False,
) -> None:
    """Run a healthy job, and write it as a scenario."""
    from hangsim.faultinject.recording import recorder
    from hangsim.simulator import simulate

    if not command:
        raise ScenarioError(
            "record needs a command: hangsim record -o job.yaml -- torchrun --nproc-per-node=2 "
            "train.py"
        )
    check_outputs(files_of_command(command), scenario=output, force=force, run_dir=run_dir)
    recording = recorder.record(
        command,
        output.stem,
        backend=backend,
        fake_gpus=fake_gpus,
        fast_forward=fast_forward,
        deadline=deadline,
        run_dir=run_dir,
        output=(1, 2),
    )
    if recording.text is None:
        terminal.show(recording.run)
        complain(f"FAILED: {recording.notes[0]} Nothing was written.")
        raise typer.Exit(CHECK_FAILED)
    save_scenario(output, recording.text, force)
    scenario = load(output)
    replay = simulate(scenario)
    steps = sum(1 for _ in walk(scenario.program))
    print(terminal.printable(f"Wrote {output}: {scenario.world_size} ranks, {steps} steps."))
    for note in recording.notes:
        print(terminal.printable(note))
    if replay.status != "completed":
        complain(f"FAILED: the job completed, but its scenario does not: {replay.explanation}")
        raise typer.Exit(CHECK_FAILED)
    print(f"Simulated, it completes in {format_duration(replay.ended_at_s)}.")
    print("The durations are this run's. Give it the real job's before you trust a review.")
