"""Just the times that follow one fault. A review asks for hundreds of these.

The healthy job is played once. Where a fault is to strike, its state is saved, the failure is
played to its end, and the job is taken back to go on in health.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from hangsim.diagnosis.reasons import reason
from hangsim.scenarios import Fault, Scenario, Status, Step, Symptom, Timeout, walk
from hangsim.scenarios.errors import Path
from hangsim.scenarios.steps import Loop

from ..job import Job, Start
from ..program.faults import Faults
from ..program.triggers import FaultHistory
from ..program.watcher import Watcher
from ..simulation import play
from ..time.arrays import Action, Ints, joined, without
from ..time.clock import NEVER, Clock, Phase, seconds, ticks
from ..time.savepoint import Savepoint
from ..time.state import Part


@dataclass(frozen=True)
class Trial:
    """A fault on one rank, and its moment in the healthy job."""

    fault: Fault
    time: int
    path: Path | None = None
    """If it strikes just before a step that the rank comes to at that time: the step."""
    visits_to_let_by: int = 0
    """Of those in that same instant."""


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


def probe(scenario: Scenario, trials: Sequence[Trial]) -> Iterator[tuple[int, Outcome]]:
    """What follows each trial, with no restart: in order of time, each with its index.

    A trial whose rank never gets that far is left out.
    """
    if not trials:
        return
    prober = _Prober(scenario)
    in_order = sorted(enumerate(trials), key=lambda each: each[1].time)
    for time, same in groupby(in_order, lambda each: each[1].time):
        saved = prober.go_up_to(time)
        for index, trial in same:
            if outcome := prober.follow(trial):
                yield index, outcome
            saved.restore()


class _Tripwire(Part):
    """Strikes a rank in front of a step. As a part of the job, it is never skipped past."""

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        self._armed: FaultHistory | None = None
        self._step: Step | None = None
        self._visits_to_let_by = 0

    def arm(self, history: FaultHistory, step: Step | None, visits_to_let_by: int) -> None:
        """With no `step`, for the rank's next."""
        self._armed, self._step, self._visits_to_let_by = history, step, visits_to_let_by

    def trip(self, faults: Faults, step: Step, cohort: Ints) -> Ints:
        if self._armed is None or not (self._step is None or self._step is step):
            return cohort
        if not (hit := self._armed.armed(cohort)).size:
            return cohort
        self._visits_to_let_by -= 1
        if self._visits_to_let_by >= 0:
            return cohort
        history, self._armed = self._armed, None
        return joined(without(cohort, hit), faults.strike(history, hit))


class _Prober(_TimesOnly):
    """Holds a healthy job, with a tripwire in front of each step."""

    def __init__(self, scenario: Scenario) -> None:
        self._steps = dict(walk(scenario.program))
        self._job = Job(scenario, [], Start.first(scenario), self, shortcuts=True)
        self._wire = _Tripwire(self._job.clock)
        self._job.begin()

    def before(self, step: Step) -> list[Action]:
        if isinstance(step, Loop):
            return []
        return [lambda cohort: self._wire.trip(self._job.faults, step, cohort)]

    def go_up_to(self, time: int) -> Savepoint:
        clock = self._job.clock
        clock.horizon = time - 1
        clock.run()
        clock.horizon = NEVER - 1
        return Savepoint(clock, self._job)

    def follow(self, trial: Trial) -> Outcome | None:
        job, history = self._job, FaultHistory(trial.fault, self._job.scenario)

        def strike() -> None:
            if job.faults.strike_at_once(history, job.ranks.all).size:
                self._wire.arm(history, None, 0)

        if trial.path:
            self._wire.arm(history, self._steps[trial.path], trial.visits_to_let_by)
        else:
            job.clock.at(trial.time, Phase.TIMED_FAULT, strike)
        job.clock.run()
        return None if history.fired_at is None else _outcome(job, trial.time)


def _outcome(job: Job, struck_at: int) -> Outcome:
    error, noticed_at = job.journal.first_error, job.journal.detected_at
    gone_at = job.ended_at if job.ended_by == "exit" else None
    unguarded = None
    if noticed_at is None and gone_at is None:
        reasons = (wait.unguarded for wait in job.at_end.chain if wait.unguarded)
        unguarded = next(reasons, reason("nobody_waits"))
    time_limit = ticks(job.settings.job.value_s) if job.settings.job else NEVER
    # A job that outlasts the limit is put back, and gets the whole of it again.
    time_limit *= max(1, -(-struck_at // time_limit))
    if time_limit < (NEVER if gone_at is None else gone_at):
        gone_at = time_limit
    return Outcome(
        noticed_after_s=None if noticed_at is None else seconds(noticed_at - struck_at),
        gone_after_s=None if gone_at is None else seconds(gone_at - struck_at),
        symptom=error.symptom if error else None,
        timeout=error.timeout if error else None,
        unguarded=unguarded,
    )
