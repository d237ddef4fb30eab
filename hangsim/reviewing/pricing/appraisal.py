"""A job's goodput, and the fixes in the order of what they save."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from hangsim.scenarios import Scenario, Settings, format_duration, load
from hangsim.simulator.studies.odds import CERTAIN

from ..caveats import NOT_REAL
from ..fixes import ONE_END, Offer, on_top_of, srun_can_end_all
from ..health import Health
from ..lines import RESTART_LINES
from ..probes import Progress
from ..result import Fix, Goodput, MonitorWorth
from .checkpoints import Intervals
from .downtime import ASSUMED_LIMIT_S
from .pricer import HOURS_A_MONTH, Estimate, Pricer
from .renewal import FalseKills
from .timeouts import GroupTimeouts, new_monitor

_LEAST_SAVING = 5e-4
"""Of all the GPU-hours. A change that is offered only for its price has to save this much."""
_NO_PROGRESS = 0.99


@dataclass(frozen=True)
class Appraisal:
    """What `failures` adds to a review."""

    goodput: Goodput
    fixes: list[Fix]
    notes: list[str]


def appraise(
    health: Health,
    first: Fix | None,
    later: list[Offer],
    *,
    footing: Fix | None,
    starts: bool,
    progress: Progress,
) -> Appraisal:
    """The `later` fixes build on `footing`. Without `starts`, only `first` lets the job run."""
    job, pricer = health.scenario, Pricer(health)
    as_it_is = pricer.retimed(job)
    if not starts:
        as_it_is = as_it_is.changed(false_kills=FalseKills(per_start=CERTAIN, wait_s=1.0))
    progress(0.2)
    mended = load(job, first.overrides) if first else job
    with_first = pricer.retimed(mended)
    fixes = [_with_trade(health, _priced(first, as_it_is, with_first))] if first else []
    for fix, its_health in later:
        changed = load(mended if footing else job, fix.overrides)
        after = (pricer if its_health is health else Pricer(its_health)).retimed(changed)
        # What its footing saves is not this fix's doing, but what that costs comes with it.
        before = min(as_it_is, with_first, key=lambda e: e.gpu_hours) if footing else as_it_is
        fixes.append(on_top_of(footing, _priced(fix, before, after)))
    progress(0.5)

    # Nothing else is worth a thing to a job that never trains.
    needed = first if as_it_is.losses.total > _NO_PROGRESS else None
    base, before = (mended, with_first) if needed else (job, as_it_is)
    timeouts, intervals = GroupTimeouts(pricer, base), Intervals(base, pricer.pace, before)
    is_real = job.has_real_durations
    for lever in (
        (intervals.fixes(), timeouts.fixes(), new_monitor(pricer, base), _one_end(pricer, base))
        if is_real
        else ()
    ):
        for fix, after in lever:
            is_new = not first or load(base, fix.overrides) != mended
            if is_new and before.losses.total - after.losses.total >= _LEAST_SAVING:
                fixes.append(on_top_of(needed, _priced(fix, before, after)))
    progress(0.9)

    doubts = list(_doubts(pricer, job, as_it_is))
    least, most = as_it_is.bounds
    goodput = Goodput(
        ettr=max(0.0, 1 - as_it_is.losses.total),
        failures_per_month=as_it_is.likeliest.rate * HOURS_A_MONTH * 3600,
        gpu_hours_lost_per_month=as_it_is.gpu_hours,
        best_checkpoint_interval_s=intervals.best_s if is_real else None,
        lost_to=as_it_is.losses,
        known=not doubts,
        doubts=doubts,
        ettr_at_least=max(0.0, 1 - most),
        ettr_at_most=max(0.0, 1 - least),
        downtime_s=as_it_is.likeliest.downtime_s,
        checkpoint_interval_s=pricer.pace.interval_s if pricer.pace.saves else None,
        timeout_s=timeouts.now_s,
        best_timeout_s=timeouts.best_s if is_real else None,
        by_timeout=timeouts.curve() if is_real else [],
        by_interval=intervals.curve() if is_real else [],
        monitors=list(_monitors(pricer, base, before)),
        best_timeout_risk=timeouts.best_risk if is_real else None,
        safe_timeout_s=timeouts.safe_s if is_real else None,
    )
    fixes.sort(key=lambda fix: -(fix.gpu_hours_saved_per_month or 0))
    return Appraisal(goodput, fixes, list(_notes(pricer, job, needed)))


def _priced(fix: Fix, before: Estimate, after: Estimate) -> Fix:
    saved = before.gpu_hours - after.gpu_hours
    is_known = before.is_known and after.is_known
    return fix.model_copy(update={"gpu_hours_saved_per_month": saved, "saving_known": is_known})


def _with_trade(health: Health, fix: Fix) -> Fix:
    """Longer timeouts can cost more than the false kills that they prevent."""
    verdicts = {row.verdict for row in health.rows.values()}
    if (fix.gpu_hours_saved_per_month or 0) > -0.05 or not verdicts & {"tight", "too_short"}:
        return fix
    trade = (
        "This buys safety with GPU-hours: every hang is noticed later, while the prices count a "
        "false kill as only one more restart."
    )
    return fix.model_copy(update={"outcome": f"{fix.outcome} {trade}"})


def _one_end(pricer: Pricer, scenario: Scenario) -> Iterator[tuple[Fix, Estimate]]:
    """Has the launcher end all nodes when a rank dies, so that they need not wait to find out."""
    settings = Settings(scenario.stack, scenario.timeouts)
    overrides: dict[str, Any]
    if srun_can_end_all(scenario):
        overrides, lines = ONE_END.overrides, ONE_END.lines
    elif settings.launcher.has_agents and scenario.cluster.nodes > 1:
        if scenario.stack.max_restarts:
            return
        elastic = load(scenario, {"stack.rendezvous": "c10d"})
        cure = settings.restart_cure | Settings(elastic.stack, elastic.timeouts).restart_cure
        overrides = {"stack.max_restarts": 1000, **cure}
        lines = ["$ torchrun --max-restarts=1000 ...", *(RESTART_LINES[key] for key in cure)]
    else:
        return
    now_s, then_s = (pricer.downtime(load(scenario, each)).mean_s() for each in ({}, overrides))
    fix = Fix(
        title=ONE_END.title,
        lines=lines,
        overrides=overrides,
        outcome=(
            f"A failure ends the job in {format_duration(then_s)} on average, "
            f"not {format_duration(now_s)}."
        ),
    )
    yield fix, pricer.estimate(pricer.health.values_in(scenario), then_s)


def _monitors(pricer: Pricer, scenario: Scenario, with_all: Estimate) -> Iterator[MonitorWorth]:
    values_s = pricer.health.values_in(scenario)
    for monitor in scenario.monitors:
        others = tuple(each for each in scenario.monitors if each is not monitor)
        downtime_s = pricer.downtime(scenario.model_copy(update={"monitors": others})).mean_s()
        rest = {t: value_s for t, value_s in values_s.items() if t.name != monitor.name}
        saved = pricer.estimate(rest, downtime_s).gpu_hours - with_all.gpu_hours
        yield MonitorWorth(name=monitor.name, gpu_hours_saved_per_month=saved)


def _doubts(pricer: Pricer, job: Scenario, estimate: Estimate) -> Iterator[str]:
    """What may make the figures wrong by more than a point."""
    if not job.has_real_durations:
        yield NOT_REAL
    if not estimate.is_known:
        least, most = estimate.bounds
        yield (
            "How often a timeout kills a healthy run is unknown, so the job trains between "
            f"{1 - most:.0%} and {1 - least:.0%} of the time. The figures are the middle of that."
        )
    for timeout in pricer.killing_after_training(pricer.health.values_in(job)):
        yield f"{timeout.name} kills the job once it has trained. The figures leave that out."
    downtime = pricer.downtime(job)
    at_once = replace(downtime, outcomes=[e for e in downtime.outcomes if e[1] < float("inf")])
    cost = estimate.losses.total - estimate.changed(downtime_s=at_once.mean_s()).losses.total
    if job.timeouts.job is None and cost > 0.005:
        yield (
            f"Nothing in the job ends {downtime.endless_share:.1%} of its failures. They are "
            f"priced under a scheduler's limit of {format_duration(ASSUMED_LIMIT_S)}: give yours "
            "as timeouts.job."
        )


def _notes(pricer: Pricer, job: Scenario, needed: Fix | None) -> Iterator[str]:
    restart = format_duration(pricer.failures.restart)
    yield (
        f"The prices assume that a failed job trains again {restart} after it has ended. Each fix "
        "is priced by itself, so savings do not add up."
    )
    if pricer.pace.start_up_s > pricer.failures.restart:
        start_up = pricer.pace.start_up
        yield f"Start-up alone takes {start_up}, so failures.restart should be at least that."
    if limit := pricer.health.planned_end:
        yield (
            f"The job outlasts the scheduler's limit of {format_duration(limit.value_s)}. It is "
            "assumed to save a checkpoint just before, and those planned restarts are not priced."
        )
    if not pricer.pace.saves:
        yield (
            "The job saves no checkpoint, so a failure loses all its work. Add a checkpoint step "
            "to learn the best interval."
        )
    if not needed and any(row.verdict == "too_short" for row in pricer.health.rows.values()):
        yield (
            "A verdict asks whether a timeout ever kills a healthy run. A price counts that as one "
            "more restart, so the timeout that costs least can be one that is too short."
        )
    if needed:
        yield f'The best interval and the best timeout are those of the job with "{needed.title}".'
