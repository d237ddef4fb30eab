"""Just the times of a job with one fault: a review asks for a hundred of these."""

from dataclasses import dataclass

from hangsim.diagnosis.reasons import reason
from hangsim.scenarios import Scenario, Status, Symptom, Timeout

from ..job import Job, Start
from ..program.faults import FaultHistory
from ..program.watcher import Watcher
from ..simulation import play
from ..time.clock import NEVER, seconds, ticks


@dataclass(frozen=True)
class Outcome:
    """What follows one fault. Times count from it; None is never."""

    noticed_after_s: float | None
    gone_after_s: float | None
    symptom: Symptom | None
    timeout: Timeout | None
    unguarded: str | None
    """Why no timer of the job's own fired, if none did."""


class _TimesOnly(Watcher):
    """Leaves out all that a probe does not need."""

    medians = True
    wants_culprits = False
    heeds_time_limit = False


def status_after_restarts(scenario: Scenario) -> Status:
    return play(scenario, _TimesOnly()).status


def probe(scenario: Scenario) -> Outcome | None:
    """What follows the scenario's one fault, with no restart. None if it never strikes."""
    (history,) = histories = [FaultHistory(fault, scenario) for fault in scenario.faults]
    job = Job(scenario, histories, Start.first(scenario), _TimesOnly(), shortcuts=True)
    job.run()
    if history.fired_at is None:
        return None
    error, noticed_at = job.journal.first_error, job.journal.detected_at
    gone_at = job.ended_at if job.ended_by == "exit" else None
    unguarded = None
    if noticed_at is None and gone_at is None:
        stuck = job.at_end.chain
        reasons = (wait.unguarded for wait in stuck if wait.unguarded)
        unguarded = next(reasons, reason("nobody_waits"))
    time_limit = ticks(job.settings.job.value_s) if job.settings.job else NEVER
    if time_limit < (NEVER if gone_at is None else gone_at):
        gone_at = max(time_limit, history.fired_at)
    return Outcome(
        noticed_after_s=None if noticed_at is None else seconds(noticed_at - history.fired_at),
        gone_after_s=None if gone_at is None else seconds(gone_at - history.fired_at),
        symptom=error.symptom if error else None,
        timeout=error.timeout if error else None,
        unguarded=unguarded,
    )
