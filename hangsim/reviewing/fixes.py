"""Changes to offer, as lines to paste. Each is simulated, and dropped if it does not work."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hangsim.diagnosis.reasons import code_of
from hangsim.scenarios import (
    Scenario,
    Settings,
    Step,
    format_duration,
    load,
    parse_size,
    walk,
)
from hangsim.scenarios.pytorch.versions import facts
from hangsim.scenarios.steps import Communication, Loop
from hangsim.scenarios.units import MAX_DURATION_S
from hangsim.simulator.studies.probe import status_after_restarts

from .health import TIGHT_CHANCE, Health
from .lines import RESTART_LINES, as_timedelta, timeout_line
from .probe_table import StepNames, gone_s
from .probes import ProbePoint, Progress, probe_points, strike, struck
from .result import TOO_SHORT_CHANCE, Fix, Probe
from .wording import likelihood

Overrides = dict[str, Any]

_TRAINING = "training"
_MOST_RESTARTS = 3
"""Those that are tried. If so many in a row fail, the rest go the same way."""
_MENDABLE = ("blocking_wait", "errors_unhandled", "building_communicator", "connecting_links")
_RESTART_ENDS = {"completed": "can still go wrong", "failed": "fails", "hung": "hangs"}
ONE_END = Fix(
    title="End all nodes as soon as one rank dies",
    lines=["$ srun --kill-on-bad-exit=1 ..."],
    overrides={"stack.env.SLURM_KILL_BAD_EXIT": 1},
    outcome="",
)
_LEAST_GAIN_S = 60


class Offer(NamedTuple):
    """A fix, and the health of a job that waits as the mended one does, whatever its timeouts."""

    fix: Fix
    health: Health


def new_timeouts(health: Health, shm: Overrides) -> Fix | None:
    """The first fix. `shm` holds what the job needed in order to run at all."""
    overrides = health.overrides("too_short", "tight", "too_long")
    outcome = _healthy(health, load(health.scenario, overrides))
    if not (outcome and (overrides or shm)):
        return None
    lines = [f"$ docker run --shm-size={parse_size(size) // 2**20}m ..." for size in shm.values()]
    title = " and ".join(filter(None, ("more shm" * bool(shm), "new timeouts" * bool(overrides))))
    lines += _timeout_lines(health)
    return Fix(title=title.capitalize(), lines=lines, overrides=shm | overrides, outcome=outcome)


def on_top_of(first: Fix | None, fix: Fix) -> Fix:
    """The later fixes are simulated with the first in place, and say so."""
    if first is None:
        return fix
    lines = [f'# Together with "{first.title}":', *fix.lines]
    return fix.model_copy(update={"lines": lines, "overrides": first.overrides | fix.overrides})


def long_then_short(health: Health, scenario: Scenario) -> Iterator[Offer]:
    """Start-up keeps a long timeout, and the main loop gets a short one.

    `health` is that of the scenario, but for its timeouts.
    """
    main = _main_loop(scenario)
    settings = Settings(scenario.stack, scenario.timeouts)
    start_up_s = settings.process_group.value_s
    is_done = any(step.op == "set_timeout" for _, step in walk(scenario.program))
    if main is None or is_done or _TRAINING in scenario.groups or not scenario.has_real_durations:
        return
    halved = {health.settings.process_group: start_up_s / 2}
    hazards = health.odds.hazards(halved, main) if health.odds else ()
    if sum(hazard.low for when, hazard in hazards if when != "start") > 2 * TIGHT_CHANCE:
        # The loop itself needs a long one.
        return
    program = _program(scenario)
    overrides: Overrides = {"program": program}
    change: dict[str, Any] = {"op": "set_timeout"}
    timeout = settings.changed_timeout(None, MAX_DURATION_S)
    if not settings.can_set_timeout:
        # The timeout of a group that exists stays, so the loop gets a group of its own.
        overrides[f"groups.{_TRAINING}"] = str(scenario.world)
        change = {"op": "new_group", "group": _TRAINING}
        timeout = settings.group_timeout(_TRAINING, MAX_DURATION_S)
        program[main] = _on_group(scenario.program[main], _TRAINING)
    program[main:main] = [{"op": "barrier"}, change | {"timeout": MAX_DURATION_S}]
    trial = Health(load(scenario, overrides))
    later_s = trial.rows[timeout].recommended_s
    if 2 * later_s > start_up_s or trial.longest(trial.settings.process_group).seconds <= later_s:
        return
    program[main + 1]["timeout"] = format_duration(later_s)
    after = load(scenario, overrides)
    hangs = [
        point
        for point in probe_points(trial)
        if point.fault == "hang" and not point.first_iteration and point.stop.path[1] == main + 2
    ]
    probe, outcome = next(iter(strike(after, hangs[:1]).values()), None), _healthy(trial, after)
    if outcome and probe and (noticed_s := probe.noticed_after_s) and noticed_s < start_up_s / 2:
        if settings.can_set_timeout:
            step = f"{{op: set_timeout, timeout: {format_duration(later_s)}}}"
            line = f"{timeout_line(scenario, timeout, later_s)}  # {step}"
        else:
            use = "pass it to DDP, and to the loop's own calls"
            line = f"{_TRAINING} = dist.new_group(timeout={as_timedelta(later_s)})  # {use}"
        noticed = f"A hang in {probe.step} is noticed after {format_duration(noticed_s)}."
        fix = Fix(
            title="A long timeout for start-up, and a short one after",
            lines=["dist.barrier()  # before the main loop: {op: barrier}", line],
            overrides=overrides,
            outcome=f"{outcome} {noticed}",
        )
        yield Offer(fix, trial)


def guards(
    scenario: Scenario, unguarded: dict[ProbePoint, Probe], progress: Progress
) -> Iterator[Offer]:
    """Lets the watchdog see the hangs that it would miss."""
    known, stack = facts(scenario.stack.torch), scenario.stack
    reasons = {code_of(probe.reason) for probe in unguarded.values()}
    env: dict[str, int] = {}
    if "blocking_wait" in reasons:
        env[f"{known.variable_prefix}BLOCKING_WAIT"] = 0
    if "errors_unhandled" in reasons:
        env[f"{known.variable_prefix}ASYNC_ERROR_HANDLING"] = 1
    builds_late = "building_communicator" in reasons and not stack.eager_init
    if known.runtime_connect and (builds_late or "connecting_links" in reasons):
        env["NCCL_RUNTIME_CONNECT"] = 0
    overrides: Overrides = {f"stack.env.{name}": value for name, value in env.items()}
    lines = [f"$ export {name}={value}" for name, value in env.items()]
    init = next((at for at, step in enumerate(scenario.program) if step.op == "init"), 0)
    if builds_late and known.eager_init:
        overrides["stack.eager_init"] = "true"
        first = f"  # before {stack.framework} does, with its timeout" * bool(stack.framework)
        lines.append(
            f'dist.init_process_group(..., device_id=torch.device("cuda", local_rank)){first}'
        )
    elif builds_late:
        overrides["program"] = program = _program(scenario)
        program.insert(init + 1, {"op": "barrier"})
        lines.append("dist.barrier()  # right after init, to build the communicator: {op: barrier}")
    if not overrides:
        return
    changed = Health(load(scenario, overrides))
    outcome = _healthy(changed, changed.scenario)
    stops = {stop.path: stop for stop in changed.itinerary.stops}
    again = {}
    mendable = {p: probe for p, probe in unguarded.items() if code_of(probe.reason) in _MENDABLE}
    for point, probe in mendable.items():
        _, index, *inside = point.stop.path
        index = int(index) + ("program" in overrides and int(index) > init)
        again[replace(point, stop=stops[("program", index, *inside)])] = probe.path
    probes = strike(changed.scenario, list(again), progress)
    still = {path for point, path in again.items() if point not in probes or probes[point].reason}
    still |= {probe.path for point, probe in unguarded.items() if point not in mendable}
    before = {probe.path for probe in unguarded.values()}
    if outcome and still != before:
        fewer = f"The unguarded places in the script fall from {len(before)} to {len(still)}."
        fix = Fix(
            title="Let the watchdog see more",
            lines=lines,
            overrides=overrides,
            outcome=f"{outcome} {fewer}",
        )
        yield Offer(fix, changed)


def sound_restart(
    health: Health, scenario: Scenario, points: Sequence[ProbePoint]
) -> Iterator[Offer]:
    """Has all nodes restart together, on a new store. It is tried on a death in the main loop."""
    settings = Settings(scenario.stack, scenario.timeouts)
    deaths = [
        each
        for each in points
        if each.fault == "kill" and isinstance(each.stop.step, Communication)
    ]
    if not (
        scenario.stack.max_restarts and deaths and settings.restart_hazards(scenario.cluster.nodes)
    ):
        return
    death, cure = max(deaths, key=lambda point: (point.nth, point.rank)), settings.restart_cure
    if status_after_restarts(struck(load(scenario, cure), death)) != "completed":
        return
    few = load(scenario, {"stack.max_restarts": min(scenario.stack.max_restarts, _MOST_RESTARTS)})
    as_it_is = _RESTART_ENDS[status_after_restarts(struck(few, death))]
    where = death.stop.step.label
    trial = f"When rank {death.rank} dies before {where}, the job restarts and completes."
    fix = Fix(
        title="Let a restart work",
        lines=[RESTART_LINES[key] for key in cure],
        overrides=cure,
        outcome=f"{trial} As it is, the restart {as_it_is}.",
    )
    yield Offer(fix, health)


def srun_can_end_all(scenario: Scenario) -> bool:
    """Whether srun starts the job, and has yet to be told to end it when a task fails."""
    launcher = Settings(scenario.stack, scenario.timeouts).launcher
    outermost = launcher.outer or launcher
    return bool(outermost.ends_only_with) and outermost.ends == "nobody"


def one_end(health: Health, scenario: Scenario, probes: dict[ProbePoint, Probe]) -> Iterator[Offer]:
    """Has srun end the job when a rank dies. It is tried on the death that costs most."""
    deaths = {point: gone_s(probe) for point, probe in probes.items() if point.fault == "kill"}
    if not (deaths and srun_can_end_all(scenario)):
        return
    death = max(deaths, key=deaths.__getitem__)
    now, then = (
        strike(load(scenario, each), [death]).get(death) for each in ({}, ONE_END.overrides)
    )
    if now and then and gone_s(then) + _LEAST_GAIN_S < gone_s(now):
        where = StepNames(list(probes.values())).listed([now])
        as_it_is = (
            f"takes {format_duration(now.gone_after_s)}" if now.gone_after_s else "never ends"
        )
        outcome = (
            f"When rank {death.rank} dies before {where}, the job is gone in "
            f"{format_duration(gone_s(then))}. As it is, it {as_it_is}."
        )
        yield Offer(ONE_END.model_copy(update={"outcome": outcome}, deep=True), health)


def _healthy(after: Health, retimed: Scenario) -> str | None:
    """A job's waits do not depend on its timeouts, so `after` may have had others."""
    chance = after.chance(after.values_in(retimed))
    if not after.completes or chance.high >= TOO_SHORT_CHANCE:
        return None
    if after.odds:
        tight = ", which is tight: review again" * (chance.best > TIGHT_CHANCE)
        return f"A healthy run is then killed with {likelihood(chance)}{tight}."
    return f"A healthy run completes in {format_duration(after.run.ended_at_s)}."


def _main_loop(scenario: Scenario) -> int | None:
    for index, step in enumerate(scenario.program):
        inner = (each for _, each in walk(step.body)) if isinstance(step, Loop) else ()
        if any(isinstance(each, Communication) and each.group is None for each in inner):
            return index if step.ranks is None and step.group is None else None
    return None


def _program(scenario: Scenario) -> list[dict[str, Any]]:
    return [step.model_dump(mode="json", exclude_defaults=True) for step in scenario.program]


def _on_group(step: Step, group: str) -> dict[str, Any]:
    """The step, with its calls on the default group moved to another."""
    moved = step.model_dump(mode="json", exclude_defaults=True)
    if isinstance(step, Loop):
        return moved | {"body": [_on_group(inner, group) for inner in step.body]}
    return {"group": group} | moved if isinstance(step, Communication) else moved


def _timeout_lines(health: Health) -> list[str]:
    inherited = health.covered_by(health.settings.process_group)[1:]
    lines = (
        timeout_line(health.scenario, timeout, row.recommended_s)
        for timeout, row in health.rows.items()
        if row.verdict != "ok" and timeout not in inherited
    )
    return list(dict.fromkeys(lines))
