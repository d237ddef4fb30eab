"""`hangsim simulate`."""

import time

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

_ADVICE_BUDGET_S = 1.0


def simulate(
    scenario: ScenarioArgument,
    sets: SetOption = None,
    faults: FaultOption = None,
    expects: ExpectOption = None,
    as_json: JsonOption = False,
    html: HtmlOption = None,
    trace: TraceOption = None,
    logs: LogsOption = None,
) -> None:
    """Simulate a scenario, and explain how it ends."""
    from hangsim import simulator
    from hangsim.experiments.advice import advise
    from hangsim.reports.progress import share_done

    check_outputs([scenario], html=html, trace=trace, logs=logs)
    asked = request(scenario, sets, faults, expects)
    began = time.perf_counter()
    with share_done(f"Simulating {asked.scenario.name}") as progress:
        spans = bool(html or trace)
        run = simulator.simulate(asked.scenario, logs=logs, spans=spans, progress=progress)
    trials = int(_ADVICE_BUDGET_S / (time.perf_counter() - began))
    run = run.model_copy(update={"notes": run.notes + asked.notes})
    save_pictures(html, trace, run)
    advice = [] if as_json else advise(asked.scenario, run, trials)
    report(run, [asked.scenario.expect, asked.expectation], as_json=as_json, advice=advice)
