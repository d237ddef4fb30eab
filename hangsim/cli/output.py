"""How a command reports a Run, and the status that it exits with."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import typer

from hangsim.diagnosis import Run
from hangsim.diagnosis.run import NOTHING_SEEN
from hangsim.reports import terminal
from hangsim.scenarios import Expectation

if TYPE_CHECKING:
    from hangsim.experiments.advice import Advice

CHECK_FAILED = 1
BAD_INPUT = 2
HOST_CANNOT = 3


def complain(message: str) -> None:
    print(terminal.printable(message), file=sys.stderr)


def failed_checks(run: Run, expectations: Iterable[Expectation | None]) -> list[str]:
    """The expectations that do not hold, and the faults that never fired."""
    lines = [line for expected in expectations if expected for line in run.unmet(expected)]
    if run.faults and not run.ranks:
        lines = [NOTHING_SEEN]
    return lines + [
        f"the fault {fault.fault} (faults[{index}]) never fired"
        for index, fault in enumerate(run.faults)
        if fault.fired_at_s is None
    ]


def report(
    run: Run,
    expectations: Sequence[Expectation | None],
    *,
    as_json: bool,
    advice: Sequence["Advice"] = (),
) -> None:
    """Prints the Run; exits 1 if a check failed."""
    failures = failed_checks(run, expectations)
    if as_json:
        print(run.to_json())
    else:
        terminal.show(run, advice, as_expected=any(expectations) and not failures)
    if failures:
        complain("\n".join(f"FAILED: {failure}" for failure in failures))
        raise typer.Exit(CHECK_FAILED)
