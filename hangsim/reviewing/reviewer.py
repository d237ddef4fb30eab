"""The steps of a review, in order."""

from collections.abc import Iterator
from typing import Any

from hangsim.scenarios import Scenario, format_duration, format_size, load
from hangsim.scenarios.files.loader import Source

from . import caveats, fixes, prices
from .health import Health
from .order import shadowed
from .pace import Pace
from .pricing import appraise
from .probe_table import StepNames
from .probes import ProbePoint, Progress, probe_points, strike, with_work_lost
from .result import Fix, Goodput, Probe, Review, Trade, Trap
from .traps import enough_shm, traps
from .wording import likelihood

_TRADE_POINTS = 25
_HOW_TO_PRICE = (
    "To learn what failures cost a month, and what each fix saves, add your own rate to the "
    "scenario: `failures: {per_1000_node_days: 6.5, mix: llama3, restart: 10m}`."
)


def review(scenario: Source, *, progress: Progress = lambda share: None) -> Review:
    """Reviews the timeouts of a scenario (or what `load` takes), leaving its own faults out.

    `progress` hears what share of the work is done.
    """
    given = scenario if isinstance(scenario, Scenario) else load(scenario)
    job = given.model_copy(update={"faults": (), "horizon": None, "expect": None})
    found, notes = list(traps(job)), []
    base: dict[str, Any] = {}
    if given.faults:
        base["faults"] = []
        notes.append("The scenario's own faults are left out: a review starts from a healthy job.")
    health = Health(job)
    shm: dict[str, Any] = {}
    if health.run.symptom == "shm_exhausted":
        shm["cluster.shm"] = size = enough_shm(job)
        text = f"{format_size(job.cluster.shm or 0)} of /dev/shm is too little. {size} is enough."
        found.append(Trap(kind="shm", text=f"{text} {health.run.explanation}"))
        job = load(job, shm)
        health = Health(job)
    chance = health.chance_as_set
    # Prices take about as long again as all the rest.
    unpriced = _part(progress, 0, 0.5 if job.failures else 1)
    unpriced(0.2)
    goodput: Goodput | None = None
    probes: dict[ProbePoint, Probe] = {}
    offered: list[Fix] = []
    if health.completes:
        longer = health.overrides("too_short")
        points = list(probe_points(health))
        probes = strike(load(job, longer), points, _part(unpriced, 0.2, 0.8))
        unguarded = {point: probe for point, probe in probes.items() if probe.reason}
        first = fixes.new_timeouts(health, shm)
        # A fix that has a price stands alone, if the job can do without the first.
        footing = first if longer or shm or not job.failures else None
        mended = load(job, footing.overrides) if footing else job
        later = [
            *fixes.sound_restart(health, mended, list(probes)),
            *fixes.long_then_short(health, mended),
            *fixes.guards(mended, unguarded, _part(unpriced, 0.8, 1)),
        ]
        if not (job.failures and job.has_real_durations):
            # Otherwise it is offered for its price.
            later += fixes.one_end(health, mended, probes)
        offered = [*filter(None, [first]), *(fixes.on_top_of(footing, fix) for fix, _ in later)]
        found += shadowed(health, probes)
        if job.failures:
            priced = appraise(
                health,
                first,
                later,
                footing=footing,
                starts=not shm,
                progress=_part(progress, 0.5, 1),
            )
            goodput, offered = priced.goodput, priced.fixes
            notes += priced.notes
    else:
        text = f"The job does not complete, whatever its timeouts. {health.run.explanation}"
        found.append(Trap(kind="never_completes", text=text))
    if not job.has_real_durations:
        notes.append(caveats.request(job))
        notes += (each for each in (goodput.doubts if goodput else ()) if each != caveats.NOT_REAL)
    elif not (chance.is_known and all(row.verdict_known for row in health.rows.values())):
        notes.append(
            "Some odds are unknown: these waits can be neither worked out nor sampled closely "
            "enough. The recommended values allow for the worst that the bounds do."
        )
    if health.odds:
        notes.append(
            "Durations are random: a longest wait is the typical run's, a verdict goes by the rare "
            "run, and failures are timed at the medians."
        )
    if health.completes and not job.failures:
        notes.append(_HOW_TO_PRICE)
    progress(1)
    results = with_work_lost(health, probes) if probes else []
    return Review(
        scenario=job.name,
        world_size=job.world_size,
        summary=" ".join(_summary(health, found, results, goodput)),
        timeouts=list(health.rows.values()),
        false_timeout_probability=chance.best,
        false_timeout_error=chance.error,
        false_timeout_known=chance.is_known,
        probes=results,
        unguarded=[probe for probe in results if probe.reason],
        traps=found,
        fixes=[fix.model_copy(update={"overrides": base | fix.overrides}) for fix in offered],
        trade=list(_trade(health)) if health.completes else [],
        notes=notes,
        goodput=goodput,
    )


def _part(progress: Progress, start: float, end: float) -> Progress:
    return lambda share: progress(start + (end - start) * share)


def _summary(
    health: Health, found: list[Trap], probes: list[Probe], goodput: Goodput | None
) -> Iterator[str]:
    if goodput and health.scenario.has_real_durations:
        yield prices.headline(goodput)
        yield from goodput.doubts
    short = [row for row in health.rows.values() if row.verdict == "too_short"]
    if not health.completes:
        yield "The job never completes."
    elif any(trap.kind == "shm" for trap in found):
        yield "A healthy run fails for want of /dev/shm."
    if health.odds:
        yield f"A timeout kills a healthy run with {likelihood(health.chance_as_set)}."
    elif short:
        row = short[0]
        wait, value = format_duration(row.longest_wait_s), format_duration(row.value_s)
        yield f"A healthy run is killed: it waits {wait} in {row.step}, and {row.name} is {value}."
    elif health.completes and health.scenario.has_real_durations:
        yield "No timeout kills a healthy run."
    if not health.scenario.has_real_durations:
        yield caveats.caveat(health.scenario)
    lost = [probe for probe in probes if probe.gone_after_s is not None and not probe.reason]
    if worst := max(lost, key=lambda probe: probe.gone_after_s or 0, default=None):
        cost = f"{format_duration(worst.gone_after_s or 0)} ({worst.gpu_hours_lost:,.1f} GPU-hours)"
        yield f"A failure that ends the job costs up to {cost}."
    if probes and not goodput:
        yield from _lost_work(health)
    if any(probe.gone_after_s is None and not probe.reason for probe in probes):
        yield "Other failures are noticed, yet leave ranks waiting for ever."
    if blind := [probe for probe in probes if probe.reason]:
        where = StepNames(probes).listed(blind)
        yield f"A rank can hang unnoticed for ever just before these parts of the script: {where}."


def _lost_work(health: Health) -> Iterator[str]:
    pace = Pace(health, in_the_mean=False)
    if (lost_s := pace.interval_s / 2 + pace.write_s) >= 1:
        gpu_hours = lost_s * health.scenario.world_size / 3600
        since = "since the last checkpoint" if pace.saves else "for want of a checkpoint"
        mean = Pace(health, in_the_mean=True)
        again = f", and start-up takes {mean.start_up}" * (mean.start_up_s >= 1)
        yield (
            f"On average it also loses {format_duration(lost_s)} of work {since} "
            f"({gpu_hours:,.1f} GPU-hours){again}."
        )


def _trade(health: Health) -> Iterator[Trade]:
    """For the group timeout that is nearest to its longest wait."""
    groups = [
        t for t in health.timeouts if t.name in ("process_group", *health.scenario.all_groups)
    ]
    timeout = max(groups, key=lambda t: health.rows[t].longest_wait_s / t.value_s)
    row, covered = health.rows[timeout], health.covered_by(timeout)
    low = min(row.value_s, max(1.0, row.longest_wait_s)) / 2
    high = 2 * max(row.value_s, row.recommended_s)
    pause_s = health.settings.watchdog.pause_s * (health.scenario.stack.transport == "nccl")
    spread = (low * (high / low) ** (n / (_TRADE_POINTS - 1)) for n in range(_TRADE_POINTS))
    edge = () if health.odds else (0.999 * row.longest_wait_s, 1.001 * row.longest_wait_s)
    for value_s in sorted({*spread, row.value_s, row.recommended_s, *(s for s in edge if s > low)}):
        chance = health.chance(dict.fromkeys(covered, value_s))
        yield Trade(
            timeout=row.name,
            value_s=value_s,
            false_timeout_probability=chance.best,
            false_timeout_known=chance.is_known,
            false_timeout_error=chance.error,
            gpu_hours_lost=(value_s + pause_s) * health.scenario.world_size / 3600,
        )
