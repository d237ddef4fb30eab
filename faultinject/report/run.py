"""Builds the Run from the evidence."""

import signal
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

import cloudpickle
from pydantic import BaseModel, ConfigDict, Field

from hangsim import diagnosis
from hangsim.diagnosis import Event, FaultRow, Mode, RankRow, Run, Span, explain, fold, status_of
from hangsim.scenarios import Expectation, RankSet, Status, Symptom

from ..errors import JobLostError
from ..evidence.clock import RunClock
from ..evidence.failures import RecordedError
from ..evidence.process import Process
from ..evidence.reading import Attempt, JobEvidence
from ..evidence.stacks import without_hangsim
from ..protocol.record import State
from . import remarks, restarts
from .causes import CAUSAL_SLACK_S, Cause, first_error
from .experiment import Experiment
from .places import error_place, place, stack
from .waits import Moment

_Kind = Literal["fault", "error", "launcher", "end"]
_MOST_SPANS = 2000
_MOST_STACKS = 4
_MOST_FRAMES = 8


class ErrorRow(BaseModel):
    """An error that a rank raised or logged."""

    model_config = ConfigDict(frozen=True)

    rank: int
    attempt: int
    at_s: float
    symptom: Symptom
    message: str
    where: str | None
    caught: bool
    """It was raised, and did not reach the top of the script."""


class StackRow(BaseModel):
    """Where ranks were when they were stopped from outside."""

    model_config = ConfigDict(frozen=True)

    ranks: RankSet
    last_collective: str | None
    frames: list[str]
    """Of the main thread, as `file:line in function`, innermost first."""


class ObservedRun(Run):
    """A Run of real processes, with the evidence that only they leave."""

    errors: list[ErrorRow] = Field(default_factory=list)
    stacks: list[StackRow] = Field(default_factory=list)
    unseen: list[int] = Field(default_factory=list)
    """Ranks that the job's world size implies, and of which nothing was seen."""

    def unmet(self, expected: Expectation) -> list[str]:
        """That all went well cannot be told from some of the ranks."""
        lines = super().unmet(expected)
        all_well = (expected.status == "completed", expected.symptom == "none")
        if self.unseen and (any(all_well) or expected.culprits == RankSet()):
            lines.append(
                f"nothing was seen of {RankSet(self.unseen).label}, so the job may have failed "
                "there. Run inject on each node with one --run-dir, and Python without -I, -E or -S"
            )
        return lines

    def story(self) -> str:
        stacks = ("\n".join(report) for report in self.stack_reports())
        return "\n\n".join([super().story(), *stacks])

    def stack_reports(self) -> list[list[str]]:
        """For the culprits and then the victims: a heading, and their innermost frames."""
        culprits = RankSet(self.culprits)
        reports = []
        for row in sorted(self.stacks, key=lambda row: not row.ranks & culprits)[:_MOST_STACKS]:
            role = "culprit" if row.ranks & culprits else "victim" if culprits else "running"
            heading = (
                f"{row.ranks.label} ({role}); last collective: {row.last_collective or 'none'}"
            )
            reports.append([heading, *(f"  {frame}" for frame in row.frames[:_MOST_FRAMES])])
        return reports


def build_run(experiment: Experiment, evidence: JobEvidence, launched: float) -> ObservedRun:
    if experiment.script and evidence.origin is None and not remarks.was_interrupted(evidence):
        raise JobLostError(f"The ranks did not start: {remarks.last_words(evidence)}")
    return _Report(experiment, evidence, launched).run()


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

    def run(self) -> ObservedRun:
        experiment, clock = self._experiment, self._clock
        rows = self._rows(self._final)
        status = status_of(rows) if rows else self._status_of_command()
        summaries = [self._summary(attempt, "failed") for attempt in self._attempts[:-1]]
        cause, moment = self._moment(self._attempts[0] if summaries else self._final)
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
        return ObservedRun(
            scenario=experiment.name,
            mode=self._mode(),
            status=status,
            symptom=cause.error.symptom if cause else None,
            culprits=[] if is_clean else list(graph.blame.ranks),
            explanation=explanation,
            detected_at_s=clock.at(cause.error.time) if cause else None,
            ended_at_s=clock.at(self._end),
            ended_by="exit" if not reason else "deadlock" if reason == "deadlock" else "horizon",
            restarts=len(summaries),
            recovered_at_s=self._recovery(),
            faults=[
                FaultRow.of(fault, self._fired(at)) for at, fault in enumerate(experiment.faults)
            ],
            attempts=summaries,
            notes=[*experiment.notes, *remarks.notes(experiment, self._evidence, self._attempts)],
            ranks=rows,
            message=message,
            reported_by=reporter,
            timeout=moment.timeout(),
            waits=[] if is_clean else graph.chain,
            stuck=stuck,
            timeline=self._timeline(),
            time_scale=self._scale,
            spans=[span for each in self._attempts for span in self._spans(each)],
            results=self._results(),
            errors=self._errors(),
            stacks=self._stacks(),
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

    def _spans(self, attempt: Attempt) -> Iterator[Span]:
        kinds: dict[str, Literal["work", "stalled"]] = {"work": "work", "stall": "stalled"}
        for rank, process in attempt.items():
            calls = list(process.calls.values())[-(_MOST_SPANS // len(attempt)) :]
            for call, following in zip(calls, [*calls[1:], None], strict=False):
                # A call that is still on its way when the next begins no longer holds the rank.
                ends = (
                    call.ended,
                    following.began if following else None,
                    process.life.ended,
                    self._end,
                )
                yield Span(
                    rank=self._experiment.reported(rank),
                    start_s=self._clock.at(call.began),
                    end_s=self._clock.at(min(filter(None, ends))),
                    label=call.label or call.op,
                    kind=kinds.get(call.op, "call"),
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
            detected_at_s=self._clock.at(cause.error.time) if cause else None,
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
        error = next(iter(fatal + process.errors), None)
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

    def _recovery(self) -> float | None:
        inits = [
            call.ended
            for process in self._attempts[-1].values()
            for call in list(process.calls.values())
            if call.op == "init" and call.sequence == 1 and call.state == State.DONE and call.ended
        ]
        is_whole = len(self._attempts) > 1 and len(inits) == len(self._final)
        # A lazy NCCL init is no recovery if the first call then goes by an old id.
        is_recovery = is_whole and not restarts.took_old_id(self._attempts[-1])
        return self._clock.at(max(inits)) if is_recovery else None

    def _timeline(self) -> list[Event]:
        events = []
        for number, attempt in enumerate(self._attempts):
            alike: dict[tuple[_Kind, str], list[tuple[float, int]]] = defaultdict(list)
            for rank, process in attempt.items():
                if number:
                    alike["launcher", "was started again"].append((process.life.started, rank))
                for time, kind, text in self._events(process):
                    alike[kind, text].append((time, rank))
            for (kind, text), sightings in alike.items():
                for time, together in _bunches(sightings):
                    ranks = RankSet(map(self._experiment.reported, together))
                    events.append(
                        Event(at_s=self._clock.at(time), kind=kind, ranks=ranks, text=text)
                    )
        return sorted(events, key=lambda event: event.at_s)

    def _events(self, process: Process) -> Iterator[tuple[float, _Kind, str]]:
        for time, index, _ in process.faults.struck[:20]:
            where = place(process, time, self._scripted)
            struck = f"was struck by {self._experiment.faults[index].fault}"
            yield time, "fault", f"{struck} in {where}" if where else struck
        for error in _distinct(process.errors):
            verb = "logged" if error.is_logged else "raised" if error.is_fatal else "caught"
            where = error_place(process, error, self._scripted)
            yield error.time, "error", f"{verb} {error.symptom}" + (f" in {where}" if where else "")
        for time, number in process.life.signals:
            yield time, "launcher", f"was sent {signal.Signals(number).name}"
        if process.life.ended and process.fate != "terminated":
            yield process.life.ended, "end", process.ending

    def _errors(self) -> list[ErrorRow]:
        rows = [
            ErrorRow(
                rank=self._experiment.reported(rank),
                attempt=number,
                at_s=self._clock.at(error.time),
                symptom=error.symptom,
                message=error.message,
                where=error_place(process, error, self._scripted),
                caught=not (error.is_fatal or error.is_logged),
            )
            for number, attempt in enumerate(self._attempts)
            for rank, process in attempt.items()
            for error in _distinct(process.errors)
        ]
        return sorted(rows, key=lambda row: row.at_s)

    def _stacks(self) -> list[StackRow]:
        alike: dict[tuple[str | None, tuple[str, ...]], list[int]] = defaultdict(list)
        for rank, process in self._final.items():
            if process.fate in ("stuck", "terminated") and not self._experiment.script:
                frames = without_hangsim(
                    stack(process, self._last_seen(process)), process.python.folders
                )
                lines = tuple(f"{each.file}:{each.line} in {each.function}" for each in frames)
                alike[remarks.last_collective(process, self._end), lines].append(rank)
        return [
            StackRow(ranks=RankSet(ranks), last_collective=last, frames=list(lines))
            for (last, lines), ranks in sorted(alike.items(), key=lambda item: min(item[1]))
        ]

    def _results(self) -> list[object]:
        paths = [
            self._evidence.folder / "results" / f"{rank}.pickle" for rank in sorted(self._final)
        ]
        return [cloudpickle.loads(path.read_bytes()) if path.exists() else None for path in paths]


def _bunches(sightings: list[tuple[float, int]]) -> list[tuple[float, list[int]]]:
    """The ranks that did a thing at about the same time, and when the first of them did."""
    bunches: list[tuple[float, list[int]]] = []
    for time, rank in sorted(sightings):
        if not bunches or time > bunches[-1][0] + CAUSAL_SLACK_S:
            bunches.append((time, []))
        bunches[-1][1].append(rank)
    return bunches


def _distinct(errors: list[RecordedError]) -> list[RecordedError]:
    """A watchdog logs one failure several times on its way down."""
    logged: set[str] = set()
    kept = []
    for error in errors:
        if not (error.is_logged and error.symptom in logged):
            kept.append(error)
        logged.add(error.symptom)
    return kept
