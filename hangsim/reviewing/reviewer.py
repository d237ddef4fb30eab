"""The steps of a review, in order."""

from collections.abc import Callable, Iterator
from typing import Any

from hangsim.scenarios import Scenario, format_duration, format_size, load
from hangsim.scenarios.files.loader import Source

from . import fixes
from .health import Health
from .probes import ProbePoint, probe_points, strike
from .result import Fix, Probe, Review, Trade, Trap
from .traps import enough_shm, traps
from .wording import likelihood

_TRADE_POINTS = 25


def review(scenario: Source, *, progress: Callable[[float], None] = lambda share: None) -> Review:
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
    progress(0.2)
    probes: dict[ProbePoint, Probe] = {}
    offered: list[Fix] = []
    if health.completes:
        longer = health.overrides("too_short")
        probed = load(job, longer)
        points = probe_points(probed)
        for done, point in enumerate(points):
            if probe := strike(probed, point):
                probes[point] = probe
            progress(0.2 + 0.6 * done / len(points))
        unguarded = {point: probe for point, probe in probes.items() if probe.reason}
        first = fixes.new_timeouts(health, shm)
        mended = load(job, first.overrides) if first else job
        shares = iter(0.8 + 0.2 * done / len(unguarded) for done in range(len(unguarded)))
        later = [
            *fixes.sound_restart(mended, list(probes)),
            *fixes.long_then_short(mended),
            *fixes.guards(mended, unguarded, lambda: progress(next(shares))),
        ]
        offered = [*filter(None, [first]), *(fixes.on_top_of(first, fix) for fix in later)]
    else:
        text = f"The job does not complete, whatever its timeouts. {health.run.explanation}"
        found.append(Trap(kind="never_completes", text=text))
    if not (chance.is_known and all(row.verdict_known for row in health.rows.values())):
        notes.append(
            "Some odds are unknown: these waits can be neither worked out nor sampled closely "
            "enough. The recommended values allow for the worst that the bounds do."
        )
    if health.odds:
        notes.append(
            "Durations are random: a longest wait is the typical run's, a verdict goes by the rare "
            "run, and failures are timed at the medians."
        )
    progress(1)
    results = list(probes.values())
    return Review(
        scenario=job.name,
        world_size=job.world_size,
        summary=" ".join(_summary(health, found, results)),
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
    )


def _summary(health: Health, found: list[Trap], probes: list[Probe]) -> Iterator[str]:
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
    elif health.completes:
        yield "No timeout kills a healthy run."
    lost = [probe for probe in probes if probe.gone_after_s is not None and not probe.reason]
    if worst := max(lost, key=lambda probe: probe.gone_after_s or 0, default=None):
        cost = f"{format_duration(worst.gone_after_s or 0)} ({worst.gpu_hours_lost:,.1f} GPU-hours)"
        yield f"A failure that ends the job costs up to {cost}."
    if any(probe.gone_after_s is None and not probe.reason for probe in probes):
        yield "Other failures are noticed, yet leave ranks waiting for ever."
    if blind := {probe.path for probe in probes if probe.reason}:
        yield f"At {len(blind)} step{'s' * (len(blind) > 1)} a hang can go unnoticed for ever."


def _trade(health: Health) -> Iterator[Trade]:
    """For the group timeout that is nearest to its longest wait."""
    groups = [t for t in health.timeouts if t.name in ("process_group", *health.scenario.groups)]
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
