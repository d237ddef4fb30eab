"""Plays a scenario, attempt after attempt, and reports it as a Run."""

import os
from collections.abc import Iterator

from hangsim.diagnosis import (
    Attempt,
    Event,
    FaultRow,
    Run,
    WaitGraph,
    awaited,
    explain,
    status_of,
)
from hangsim.diagnosis.reasons import restart_warnings
from hangsim.scenarios import RankSet, Scenario, walk

from .job import Job
from .program.faults import FaultHistory
from .program.watcher import Watcher
from .reporting import logs as log_files
from .time.clock import seconds

_MOST_EVENTS = 40
_KINDS = ("step", "fault", "wait", "error", "launcher", "end")


def play(
    scenario: Scenario,
    watcher: Watcher,
    *,
    logs: str | os.PathLike[str] | None = None,
    shortcuts: bool = True,
) -> Run:
    if logs is not None:
        log_files.check(scenario.world_size, logs)
    histories = [FaultHistory(fault, scenario) for fault in scenario.faults]
    attempts: list[Attempt] = []
    timeline: list[Event] = []
    played = []
    job = first = Job(scenario, histories, None, watcher, shortcuts=shortcuts)
    while True:
        job.run()
        played += [job.ranks] if logs is not None else []
        timeline += job.journal.timeline()
        if job.scheduler.has_cancelled or not job.launcher.restarts():
            break
        attempts.append(_attempt(job))
        job = Job(scenario, histories, job, watcher, shortcuts=shortcuts)
        timeline.append(_restart(job))
    if logs is not None:
        log_files.write(played, job.network, logs)

    rows = job.ranks.rows()
    status = status_of(rows)
    at_end = _at_end(job) if status != "completed" else WaitGraph(seconds(job.ended_at))
    cause = first.at_first_error or (at_end if first is job else _at_end(first))
    error = first.journal.first_error
    timeline += (
        Event(
            at_s=wait.since_s,
            kind="wait",
            ranks=wait.ranks,
            text=f"began to wait for {awaited(wait)}",
        )
        for wait in cause.chain[:2]
    )
    timeline.sort(
        key=lambda event: (event.at_s, _KINDS.index(event.kind), event.ranks.first, event.text)
    )
    return Run(
        scenario=scenario.name,
        mode="simulated",
        status=status,
        symptom=error.symptom if error else None,
        culprits=list(cause.blame.ranks),
        explanation=explain(cause, status),
        detected_at_s=_seconds(first.journal.detected_at),
        ended_at_s=seconds(job.ended_at),
        ended_by=job.ended_by,
        restarts=job.attempt,
        recovered_at_s=_seconds(job.distributed.initialised_at) if job.attempt else None,
        faults=[FaultRow.of(each.fault, _seconds(each.fired_at)) for each in histories],
        attempts=attempts,
        notes=list(_notes(job)),
        ranks=rows,
        message=error.text(first.journal.first_reporter) if error else None,
        reported_by=first.journal.first_reporter if error else None,
        timeout=error.timeout if error else None,
        waits=cause.chain[:_MOST_EVENTS],
        stuck=at_end.chain[:_MOST_EVENTS] if status == "hung" else [],
        timeline=timeline[: _MOST_EVENTS - 10] + timeline[_MOST_EVENTS - 10 :][-10:],
    )


def _at_end(job: Job) -> WaitGraph:
    job.clock.now = max(job.clock.now, job.ended_at)
    return job.wait_graph()


def _attempt(job: Job) -> Attempt:
    cause = job.at_first_error or _at_end(job)
    error = job.journal.first_error
    return Attempt(
        started_at_s=seconds(job.clock.start),
        detected_at_s=_seconds(job.journal.detected_at),
        ended_at_s=seconds(job.ended_at),
        symptom=error.symptom if error else None,
        culprits=list(cause.blame.ranks),
        explanation=explain(cause, "failed"),
        ranks=job.ranks.rows(),
    )


def _restart(job: Job) -> Event:
    origin = "the start"
    if bookmark := job.resumed_after:
        place = ".".join(str(iteration + 1) for iteration in bookmark.iterations)
        origin = bookmark.step.label + (f" of pass {place}" if place else "")
    world = RankSet(range(job.scenario.world_size))
    text = f"was restarted from {origin}"
    return Event(at_s=seconds(job.clock.start), kind="launcher", ranks=world, text=text)


def _notes(job: Job) -> Iterator[str]:
    stack = job.scenario.stack
    yield from map(job.settings.why_unused, job.settings.unused_variables[:3])
    ops = {step.op for _, step in walk(job.scenario.program)}
    if stack.transport == "nccl" and "monitored_barrier" in ops:
        yield "NCCL has no monitored_barrier; a gloo group of the same ranks is assumed."
    if job.attempt:
        yield from restart_warnings(job.settings, job.scenario.cluster.nodes)


def _seconds(time: int | None) -> float | None:
    return None if time is None else seconds(time)
