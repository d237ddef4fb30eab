"""`hangsim run`."""

from typing import Annotated

import typer

from ..files import check_outputs, save_pictures
from ..options import (
    ExpectOption,
    FaultOption,
    HtmlOption,
    JsonOption,
    LogsOption,
    ScenarioArgument,
    SetOption,
    TraceOption,
    request,
)
from ..output import report
from .inject import FastForwardOption

BackendOption = Annotated[
    str | None,
    typer.Option(
        "--backend",
        metavar="gloo|nccl|nccl-emulated",
        help="By default the scenario's own; NCCL is emulated where there is no GPU.",
    ),
]
TimeScaleOption = Annotated[
    float | None,
    typer.Option(
        "--time-scale", metavar="X", help="Multiply every duration by X. 1 keeps the times."
    ),
]
RanksOption = Annotated[
    int | None, typer.Option("--ranks", metavar="N", help="Run only N of the scenario's ranks.")
]


def run(
    scenario: ScenarioArgument,
    backend: BackendOption = None,
    fast_forward: FastForwardOption = False,
    time_scale: TimeScaleOption = None,
    ranks: RanksOption = None,
    sets: SetOption = None,
    faults: FaultOption = None,
    expects: ExpectOption = None,
    as_json: JsonOption = False,
    logs: LogsOption = None,
    html: HtmlOption = None,
    trace: TraceOption = None,
) -> None:
    """Run a scenario on real processes, shrunk to fit this machine."""
    from hangsim.experiments.comparison import own_expectation
    from hangsim.faultinject import playing
    from hangsim.reports.progress import waiting

    check_outputs([scenario], html=html, trace=trace, logs=logs)
    asked = request(scenario, sets, faults, expects)
    with waiting(f"Playing {asked.scenario.name} on real processes"):
        seen = playing.run(
            asked.scenario,
            backend=backend,
            time_scale=time_scale,
            ranks=ranks,
            logs=logs,
            fast_forward=fast_forward,
        )
    own, notes = own_expectation(asked.scenario, seen)
    seen = seen.model_copy(update={"notes": seen.notes + asked.notes + notes})
    save_pictures(html, trace, seen)
    report(seen, [own, asked.expectation], as_json=as_json)
