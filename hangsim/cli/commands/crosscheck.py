"""`hangsim crosscheck`."""

from typing import TYPE_CHECKING

import typer
from rich.table import Table
from rich.text import Text

from hangsim.diagnosis import Run, first_error_row
from hangsim.reports import terminal
from hangsim.scenarios import RankSet, format_duration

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
from ..output import CHECK_FAILED, complain, failed_checks
from .inject import FastForwardOption
from .run import BackendOption, RanksOption, TimeScaleOption

if TYPE_CHECKING:
    from hangsim.experiments.comparison import Comparison


def crosscheck(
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
    """Compare a scenario's simulation with a real run of it."""
    from hangsim.experiments import comparison
    from hangsim.reports.progress import waiting

    check_outputs([scenario], html=html, trace=trace, logs=logs)
    asked = request(scenario, sets, faults, expects)
    with waiting(f"Playing {asked.scenario.name} on real processes"):
        both = comparison.crosscheck(
            asked.scenario,
            backend=backend,
            time_scale=time_scale,
            ranks=ranks,
            logs=logs,
            fast_forward=fast_forward,
        )
    own, notes = comparison.own_expectation(asked.scenario, both.real)
    both = both.model_copy(update={"notes": both.notes + asked.notes + notes})
    save_pictures(html, trace, both.real, beside=both.simulated)
    if as_json:
        print(both.to_json())
    else:
        _show(both)
    failures = [] if both.agree else ["the simulated and the real run disagree"]
    if failures := failures + failed_checks(both.real, [own, asked.expectation]):
        complain("\n".join(f"FAILED: {failure}" for failure in failures))
        raise typer.Exit(CHECK_FAILED)


def _show(both: "Comparison") -> None:
    out = terminal.console()
    runs = (both.simulated, both.real)
    verdict = ("AGREE", "bold green") if both.agree else ("DISAGREE", "bold red")
    name = terminal.short_name(both.scenario)
    out.print(Text.assemble((name, "bold"), f": simulated and {both.real.mode} ", verdict))
    table = Table(box=None, padding=(0, 2, 0, 0), header_style="bold")
    for heading in ("", *(f"{run.mode}, {run.world_size:,} ranks" for run in runs)):
        table.add_column(heading, overflow="fold")
    simulated, real = map(_column, runs)
    for title in simulated:
        table.add_row(Text(title, "bold"), *(Text(each[title]) for each in (simulated, real)))
    out.print()
    terminal.print_trimmed(out, table)
    for run in runs:
        if (row := first_error_row(run)) and row.message:
            message = terminal.printable(row.message.strip().splitlines()[0][:400])
            out.print()
            who = Text(f"{run.mode}, rank {row.ranks.first}: ", "dim")
            out.print(who + Text(message, "red"), soft_wrap=True)
    out.print()
    for note in both.notes:
        terminal.paragraph(out, note)
    for note in both.real.notes:
        terminal.paragraph(out, Text(terminal.printable(note), "dim"))


def _column(run: Run) -> dict[str, str]:
    fates: dict[str, RankSet] = {}
    for row in run.ranks:
        fates[row.fate] = fates.get(row.fate, RankSet()) | row.ranks
    return {
        "Status": run.status + (f", restarts: {run.restarts}" if run.restarts else ""),
        "Symptom": run.symptom or "none",
        "Culprits": RankSet(run.culprits).label if run.culprits else "none",
        "Detected": "never" if run.detected_at_s is None else format_duration(run.detected_at_s),
        "Ended": f"{format_duration(run.ended_at_s)} ({run.ended_by})",
        "Ranks": "\n".join(f"{ranks.label} {fate}" for fate, ranks in fates.items()),
    }
