"""Plays a scenario, attempt after attempt, and reports it as a Run."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from hangsim.diagnosis import (
    Attempt,
    EndedBy,
    Event,
    FaultRow,
    RankRow,
    Run,
    Wait,
    WaitGraph,
    awaited,
    explain,
    fold,
    status_of,
)
from hangsim.diagnosis.reasons import reason, restart_warning
from hangsim.scenarios import Scenario, walk

from .job import Job, Start
from .program.triggers import FaultHistory
from .program.watcher import Watcher
from .reporting import logs as log_files
from .time.arrays import Mask, set_of, split
from .time.clock import NEVER, seconds

_MOST_EVENTS = 40
_KINDS = ("step", "fault", "wait", "error", "launcher", "end")


@dataclass
class _Ending:
    """How the job ends. A node that is not restarted ends as its own last attempt left it."""

    rows: list[RankRow] = field(default_factory=list)
    stuck: list[Wait] = field(default_factory=list)
    at: int = 0
    by: EndedBy = "exit"

    def add(self, job: Job, for_good: Mask) -> None:
        self.rows += job.ranks.rows(for_good)
        self.at = max(self.at, job.ended_at)
        if job.ended_by != "exit":
            self.by = job.ended_by if self.by != "horizon" else self.by
            self.stuck += job.at_end.chain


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
    ending = _Ending()
    job = first = Job(scenario, histories, Start.first(scenario), watcher, shortcuts=shortcuts)
    while True:
        job.run()
        played += [job.ranks] if logs is not None else []
        timeline += job.journal.timeline()
        if (start := job.next_start()) is None:
            break
        ending.add(job, job.ranks.launched & (start.launch.starts == NEVER)[job.network.node])
        attempts.append(_attempt(job))
        if watcher.progress:
            watcher.progress(len(attempts) / (max(len(attempts), scenario.stack.max_restarts) + 1))
        job = Job(scenario, histories, start, watcher, shortcuts=shortcuts)
        timeline += _restarts(job)
    ending.add(job, job.ranks.launched)
    if logs is not None:
        log_files.write(played, job.network, logs)

    rows = fold(ending.rows)
    status = status_of(rows)
    is_quiet = status == "completed" and first is job
    cause = first.at_first_error or (WaitGraph(seconds(ending.at)) if is_quiet else first.at_end)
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
        ended_at_s=seconds(ending.at),
        ended_by=ending.by,
        restarts=len(attempts),
        recovered_at_s=_recovered_at_s(job),
        faults=[FaultRow.of(each.fault, _seconds(each.fired_at)) for each in histories],
        attempts=attempts,
        notes=list(_notes(first, is_restarted=bool(attempts) and not job.start.restarts_in_vain)),
        ranks=rows,
        message=error.text(first.journal.first_reporter) if error else None,
        reported_by=first.journal.first_reporter if error else None,
        timeout=error.timeout if error else None,
        waits=cause.chain[:_MOST_EVENTS],
        stuck=ending.stuck[:_MOST_EVENTS],
        timeline=timeline[: _MOST_EVENTS - 10] + timeline[_MOST_EVENTS - 10 :][-10:],
    )


def _attempt(job: Job) -> Attempt:
    cause = job.at_first_error or job.at_end
    error = job.journal.first_error
    return Attempt(
        started_at_s=seconds(job.clock.start),
        detected_at_s=_seconds(job.journal.detected_at),
        ended_at_s=seconds(job.ended_at),
        symptom=error.symptom if error else None,
        culprits=list(cause.blame.ranks),
        explanation=explain(cause, "failed"),
        ranks=job.ranks.rows(job.ranks.launched),
    )


def _restarts(job: Job) -> list[Event]:
    origin = "the start"
    if bookmark := job.start.checkpoint:
        place = ".".join(str(iteration + 1) for iteration in bookmark.iterations)
        origin = bookmark.step.label + (f" of pass {place}" if place else "")
    starts = job.start.launch.starts[job.network.node]
    text = reason("restarted", origin=origin)
    events = [
        Event(at_s=seconds(at), kind="launcher", ranks=set_of(ranks), text=text)
        for at, ranks in split(job.ranks.all, starts)
        if at < NEVER
    ]
    return events[:_MOST_EVENTS]


def _recovered_at_s(job: Job) -> float | None:
    """A lazy NCCL init is no recovery if the first call then goes by an old id."""
    is_recovery = job.start.launch.number and not job.distributed.store.has_misled
    return _seconds(job.distributed.initialised_at) if is_recovery else None


def _notes(job: Job, *, is_restarted: bool) -> Iterator[str]:
    settings = job.settings
    yield from map(settings.why_unused, settings.unused_variables[:3])
    ops = {step.op for _, step in walk(job.scenario.program)}
    monitored = (step for _, step in walk(job.scenario.program) if step.op == "monitored_barrier")
    on_nccl = any(job.scenario.stack_of(step.group).transport == "nccl" for step in monitored)
    if on_nccl and not settings.gloo_beside_nccl:
        yield "NCCL has no monitored_barrier; a gloo group of the same ranks is assumed."
    if "set_timeout" in ops and not settings.can_set_timeout:
        yield settings.why_set_timeout_fails
    struck = {fault.fault for fault in job.scenario.faults}
    if "nan" in struck:
        yield "A scenario's tensors have no values, so nan changes nothing. Use it with inject."
    if "torn_write" in struck and is_restarted:
        yield "The restart is assumed to pass over the torn checkpoint. inject shows if yours does."
    if is_restarted and (warning := restart_warning(settings, job.scenario.cluster.nodes)):
        yield warning
    if job.distributed.watchdog.came_just_too_late:
        yield (
            "A close call: a rank came less than 20s after its peers had aborted. On a busy "
            "machine they take that much longer, and it then finishes its call."
        )


def _seconds(time: int | None) -> float | None:
    return None if time is None else seconds(time)
