"""Builds the Run from the evidence."""

import cloudpickle

from hangsim import diagnosis
from hangsim.diagnosis import FaultRow, Mode, RankRow, explain, fold, status_of
from hangsim.scenarios import RankSet, Status

from ..errors import JobLostError
from ..evidence.clock import RunClock
from ..evidence.failures import RecordedError, distinct
from ..evidence.process import Process
from ..evidence.progress import steps_lost
from ..evidence.reading import Attempt, JobEvidence
from . import recovery, remarks, stacks, timers
from .causes import CAUSAL_SLACK_S, Cause, first_error
from .experiment import Experiment
from .observed import ErrorRow, ObservedRun
from .places import error_place, place
from .stacks import StackRow
from .timeline import Chronicle
from .waits import Moment

_LONGEST_QUOTE = 240


def build_run(
    experiment: Experiment, evidence: JobEvidence, launched: float, real_s: float
) -> ObservedRun:
    if experiment.script and evidence.origin is None and not remarks.was_interrupted(evidence):
        raise JobLostError(f"The ranks did not start: {remarks.last_words(evidence)}")
    return _Report(experiment, evidence, launched).run(round(real_s, 3))


class _Report:
    """Works out each field of one job's Run."""

    def __init__(self, experiment: Experiment, evidence: JobEvidence, launched: float) -> None:
        self._experiment = experiment
        self._scripted = experiment.script is not None
        self._evidence = evidence
        self._scale = experiment.script.time_scale if experiment.script else 1.0
        self._clock = RunClock.of(
            evidence, self._scale, launched, less_calls=not experiment.has_set_times
        )
        self._attempts = evidence.attempts()
        # A rank whose node was not restarted is still where its last attempt left it.
        self._final = {rank: each for attempt in self._attempts for rank, each in attempt.items()}
        ends = [each.ended for each in evidence.spawned.values() if each.ended]
        self._end = evidence.stopped[0] if evidence.stopped else max(ends, default=launched)
        if self._final and all(process.life.ended for process in self._final.values()):
            self._end = self._end_of(self._final)

    def run(self, real_s: float) -> ObservedRun:
        experiment, clock = self._experiment, self._clock
        rows = self._rows(self._final)
        status = status_of(rows) if rows else self._status_of_command()
        summaries = [self._summary(attempt, "failed") for attempt in self._attempts[:-1]]
        first = self._attempts[0] if summaries else self._final
        cause, moment = self._moment(first)
        graph = moment.graph()
        is_clean = cause is None and status == "completed" and not summaries
        stuck = (
            Moment(experiment, self._final, clock, self._end).graph().waits
            if status == "hung"
            else []
        )
        reason = self._evidence.stopped[1] if self._evidence.stopped and status == "hung" else None
        reporter, message = self._first_words(cause)
        if not rows:
            explanation = remarks.no_ranks(reason)
        elif reason and not (cause or graph.blame.ranks) and moment.starting:
            explanation = remarks.still_starting(moment.starting, reason)
        else:
            explanation = explain(graph, status)
        on_the_clock = timers.ClockReport(experiment, self._evidence, clock, self._end)
        timers_left = on_the_clock.timers(stuck) if reason else []
        if reason and (verdict := on_the_clock.verdict(timers_left)):
            explanation = f"{explanation} {verdict}"
        restart_error = self._restart_error()
        if restart_error:
            explanation = f"{explanation} {_on_the_restart(restart_error)}"
        capped = timers.capped(experiment, self._evidence)
        chronicle = Chronicle(experiment, self._attempts, clock, self._end)
        return ObservedRun(
            scenario=experiment.name,
            mode=self._mode(),
            status=status,
            symptom=cause.error.symptom if cause else None,
            culprits=[] if is_clean else list(graph.blame.ranks),
            explanation=explanation,
            detected_at_s=self._detection(first, cause),
            ended_at_s=clock.at(self._end),
            ended_by="exit" if not reason else "deadlock" if reason == "deadlock" else "horizon",
            restarts=len(summaries),
            recovered_at_s=self._at(recovery.recovered_at(self._attempts, self._final)),
            steps_lost=steps_lost(self._attempts),
            restart_error=restart_error,
            faults=[
                FaultRow.of(fault, self._fired(at)) for at, fault in enumerate(experiment.faults)
            ],
            attempts=summaries,
            notes=[
                *experiment.notes,
                *remarks.notes(experiment, self._evidence, self._attempts),
                *timers.on_the_capped(capped),
                *on_the_clock.notes(real_s),
            ],
            ranks=rows,
            message=message,
            reported_by=reporter,
            timeout=moment.timeout(),
            waits=[] if is_clean else graph.chain,
            stuck=stuck,
            timeline=chronicle.events(),
            time_scale=self._scale,
            spans=chronicle.spans(),
            results=self._results(),
            errors=self._errors(),
            stacks=self._stacks(),
            real_s=real_s,
            capped=capped,
            timers_left=timers_left,
            unseen=[]
            if self._scripted
            else list(remarks.unseen(self._evidence, self._attempts[-1])),
        )

    def _first_words(self, cause: Cause | None) -> tuple[int | None, str | None]:
        """The lowest rank that had the first error, and how it put it."""
        if cause is None or cause.process is None or cause.is_hearsay:
            return None, cause.error.message if cause else None
        return next(
            (self._experiment.reported(rank), error.message)
            for attempt in self._attempts
            for rank, process in sorted(attempt.items())
            for error in process.errors
            if error.symptom == cause.error.symptom
            and error.time <= cause.error.time + CAUSAL_SLACK_S
        )

    def _mode(self) -> Mode:
        calls = (call for each in self._final.values() for call in each.calls.values())
        uses_nccl = any(call.group and "nccl" in call.group.backend for call in calls)
        if self._experiment.backend == "nccl-emulated" or (
            self._experiment.backend and self._experiment.script
        ):
            return self._experiment.backend
        return "nccl" if uses_nccl else "gloo"

    def _status_of_command(self) -> Status:
        if self._evidence.stopped:
            return "hung"
        codes = [each.exit_code for each in self._evidence.spawned.values()]
        return "failed" if any(codes) else "completed"

    def _end_of(self, attempt: Attempt) -> float:
        return max(
            (process.life.ended or self._end for process in attempt.values()), default=self._end
        )

    def _moment(self, attempt: Attempt) -> tuple[Cause | None, Moment]:
        cause = first_error(attempt, self._evidence.cancelled)
        if cause and cause.process:
            return cause, Moment(self._experiment, attempt, self._clock, cause.error.time, cause)
        # With no error, what a launcher did to the others is not part of the picture.
        signalled = [time for each in attempt.values() for time, _ in each.life.signals]
        at = cause.error.time if cause else min(signalled, default=self._end_of(attempt))
        return cause, Moment(self._experiment, attempt, self._clock, at)

    def _summary(self, attempt: Attempt, status: Status) -> diagnosis.Attempt:
        cause, moment = self._moment(attempt)
        graph = moment.graph()
        return diagnosis.Attempt(
            started_at_s=self._clock.at(min(process.life.started for process in attempt.values())),
            detected_at_s=self._detection(attempt, cause),
            ended_at_s=self._clock.at(self._end_of(attempt)),
            symptom=cause.error.symptom if cause else None,
            culprits=list(graph.blame.ranks),
            explanation=explain(graph, status),
            ranks=self._rows(attempt),
        )

    def _rows(self, attempt: Attempt) -> list[RankRow]:
        return fold(self._row(rank, process) for rank, process in attempt.items())

    def _row(self, rank: int, process: Process) -> RankRow:
        fate = process.fate
        fatal = process.failures.fatal
        # A thread that the watchdog's abort wakes may raise anything in its last second.
        aborting = [each for each in process.errors[:1] if each.is_logged and fate != "raised"]
        error = next(iter(aborting + fatal + process.errors), None)
        when = error.time if error and fate == "raised" else process.life.ended
        where = (
            None
            if fate == "completed"
            else place(process, self._last_seen(process), self._scripted)
        )
        if error and fate != "stuck":
            where = error_place(process, error, self._scripted)
        return RankRow(
            ranks=RankSet([self._experiment.reported(rank)]),
            fate=fate,
            symptom=error.symptom if error else None,
            exit_code=process.life.exit_code,
            at_s=None if when is None else self._clock.at(when),
            where=where,
            message=error.message if error else None,
        )

    def _last_seen(self, process: Process) -> float:
        return (
            process.life.signals[0][0] if process.life.signals else process.life.ended or self._end
        )

    def _fired(self, index: int) -> float | None:
        if index in self._experiment.struck_at_launch and self._final:
            return 0.0
        times = [
            time
            for process in self._evidence.processes.values()
            for time, each, _ in process.faults.struck
            if each == index and index not in process.faults.impossible
        ]
        return self._clock.at(min(times)) if times else None

    def _restart_error(self) -> ErrorRow | None:
        failure = recovery.restart_failure(self._attempts)
        return self._error_row(len(self._attempts) - 1, *failure) if failure else None

    def _detection(self, attempt: Attempt, cause: Cause | None) -> float | None:
        times = (cause.error.time if cause else None, recovery.own_detection(attempt))
        return self._at(min(filter(None, times), default=None))

    def _at(self, time: float | None) -> float | None:
        return None if time is None else self._clock.at(time)

    def _errors(self) -> list[ErrorRow]:
        rows = [
            self._error_row(number, process, error, rank)
            for number, attempt in enumerate(self._attempts)
            for rank, process in attempt.items()
            for error in distinct(process.errors)
        ]
        return sorted(rows, key=lambda row: row.at_s)

    def _error_row(
        self, attempt: int, process: Process, error: RecordedError, rank: int | None = None
    ) -> ErrorRow:
        return ErrorRow(
            rank=self._experiment.reported(process.rank if rank is None else rank),
            attempt=attempt,
            at_s=self._clock.at(error.time),
            symptom=error.symptom,
            message=error.message,
            where=error_place(process, error, self._scripted),
            caught=not (error.is_fatal or error.is_logged),
        )

    def _stacks(self) -> list[StackRow]:
        stopped = [each for each in self._final.values() if each.fate in ("stuck", "terminated")]
        last_seen = {each: self._last_seen(each) for each in stopped if not self._scripted}
        return stacks.rows(last_seen, self._end)

    def _results(self) -> list[object]:
        paths = [
            self._evidence.folder / "results" / f"{rank}.pickle" for rank in sorted(self._final)
        ]
        return [cloudpickle.loads(path.read_bytes()) if path.exists() else None for path in paths]


def _on_the_restart(error: ErrorRow) -> str:
    where = f" in {error.where}" if error.where else ""
    lines = error.message.strip().splitlines() or [""]
    # Distributed checkpoint and a DataLoader pass an error on inside one of their own.
    words = lines[-1 if "Traceback (most recent call last)" in error.message else 0][
        :_LONGEST_QUOTE
    ]
    return f"The restart failed too, on rank {error.rank}{where}: {words}"
