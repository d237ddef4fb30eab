"""Changes to offer, as lines to paste. Each is simulated, and dropped if it does not work."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hangsim.diagnosis.reasons import code_of
from hangsim.scenarios import (
    Scenario,
    Settings,
    Step,
    Timeout,
    format_duration,
    load,
    parse_size,
    walk,
)
from hangsim.scenarios.pytorch.restarts import OWN_STORE
from hangsim.scenarios.pytorch.versions import facts
from hangsim.scenarios.steps import Communication, Loop
from hangsim.scenarios.units import MAX_DURATION_S
from hangsim.simulator.studies.probe import status_after_restarts

from .health import TIGHT_CHANCE, Health
from .probes import ProbePoint, probe_points, strike, struck
from .result import TOO_SHORT_CHANCE, Fix, Probe
from .wording import likelihood

Overrides = dict[str, Any]

_TRAINING = "training"
_RESTART_ENDS = {"completed": "can still go wrong", "failed": "fails", "hung": "hangs"}
_RESTART_LINES = {
    "stack.rendezvous": "$ torchrun --rdzv-backend=c10d --rdzv-endpoint=$MASTER_ADDR:29400 ...",
    f"stack.env.{OWN_STORE}": f"$ export {OWN_STORE}=1",
    "stack.keys_per_attempt": "dist.init_process_group(...)  # with no PrefixStore of your own",
}


def new_timeouts(health: Health, shm: Overrides) -> Fix | None:
    """The first fix. `shm` holds what the job needed in order to run at all."""
    overrides = health.overrides("too_short", "tight", "too_long")
    after = Health(load(health.scenario, overrides)) if overrides else health
    outcome = _healthy(after)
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


def long_then_short(scenario: Scenario) -> Iterator[Fix]:
    """Start-up keeps a long timeout, and the main loop gets a short one."""
    main = _main_loop(scenario)
    settings = Settings(scenario.stack, scenario.timeouts)
    start_up_s = settings.process_group.value_s
    is_done = any(step.op == "set_timeout" for _, step in walk(scenario.program))
    if main is None or is_done or _TRAINING in scenario.groups:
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
    after = Health(load(scenario, overrides))
    hangs = (
        point
        for point in probe_points(after.scenario)
        if point.fault == "hang" and not point.first_iteration
    )
    hang = next((point for point in hangs if point.path[1] == main + 2), None)
    probe, outcome = strike(after.scenario, hang) if hang else None, _healthy(after)
    if outcome and probe and (noticed_s := probe.noticed_after_s) and noticed_s < start_up_s / 2:
        if settings.can_set_timeout:
            step = f"{{op: set_timeout, timeout: {format_duration(later_s)}}}"
            line = f"{_set_timeout(scenario)}({_timedelta(later_s)})  # {step}"
        else:
            use = "pass it to DDP, and to the loop's own calls"
            line = f"{_TRAINING} = dist.new_group(timeout={_timedelta(later_s)})  # {use}"
        noticed = f"A hang in {probe.step} is noticed after {format_duration(noticed_s)}."
        yield Fix(
            title="A long timeout for start-up, and a short one after",
            lines=["dist.barrier()  # before the main loop: {op: barrier}", line],
            overrides=overrides,
            outcome=f"{outcome} {noticed}",
        )


def guards(
    scenario: Scenario, unguarded: dict[ProbePoint, Probe], tick: Callable[[], None]
) -> Iterator[Fix]:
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
        lines.append('dist.init_process_group(..., device_id=torch.device("cuda", local_rank))')
    elif builds_late:
        overrides["program"] = program = _program(scenario)
        program.insert(init + 1, {"op": "barrier"})
        lines.append("dist.barrier()  # right after init, to build the communicator: {op: barrier}")
    if not overrides:
        return
    changed = load(scenario, overrides)
    outcome = _healthy(Health(changed))
    still: set[str] = set()
    for point in unguarded:
        index = int(point.path[1])
        index += "program" in overrides and index > init
        probe = strike(changed, replace(point, path=("program", index, *point.path[2:])))
        if probe is None or probe.reason:
            still.add(unguarded[point].path)
        tick()
    before = {probe.path for probe in unguarded.values()}
    if outcome and still != before:
        fewer = f"Unguarded steps fall from {len(before)} to {len(still)}."
        yield Fix(
            title="Let the watchdog see more",
            lines=lines,
            overrides=overrides,
            outcome=f"{outcome} {fewer}",
        )


def sound_restart(scenario: Scenario, points: Sequence[ProbePoint]) -> Iterator[Fix]:
    """Has all nodes restart together, on a new store. It is tried on a death in the main loop."""
    settings = Settings(scenario.stack, scenario.timeouts)
    deaths = [
        each for each in points if each.fault == "kill" and isinstance(each.step, Communication)
    ]
    if not (
        scenario.stack.max_restarts and deaths and settings.restart_hazards(scenario.cluster.nodes)
    ):
        return
    death, cure = max(deaths, key=lambda point: (point.nth, point.rank)), settings.restart_cure
    if status_after_restarts(struck(load(scenario, cure), death)) != "completed":
        return
    as_it_is = _RESTART_ENDS[status_after_restarts(struck(scenario, death))]
    trial = (
        f"When rank {death.rank} dies before {death.step.label}, the job restarts and completes."
    )
    yield Fix(
        title="Let a restart work",
        lines=[_RESTART_LINES[key] for key in cure],
        overrides=cure,
        outcome=f"{trial} As it is, the restart {as_it_is}.",
    )


def _healthy(after: Health) -> str | None:
    chance = after.chance_as_set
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
        _timeout_line(health.scenario, timeout, row.recommended_s)
        for timeout, row in health.rows.items()
        if row.verdict != "ok" and timeout not in inherited
    )
    return list(dict.fromkeys(lines))


def _timeout_line(scenario: Scenario, timeout: Timeout, value_s: float) -> str:
    argument, whole = f"timeout={_timedelta(value_s)}", round(value_s)
    if timeout.is_changed:
        group = "" if timeout.name == "process_group" else f", {timeout.name}"
        return f"{_set_timeout(scenario)}({_timedelta(value_s)}{group})"
    if timeout in _of_new_groups(scenario):
        return f"{timeout.name} = dist.new_group(ranks, {argument})"
    backend = "" if scenario.stack.backend == "undefined" else f'"{scenario.stack.backend}", '
    rendezvous = "timeout" if scenario.stack.rendezvous == "static" else "join_timeout"
    return {
        "process_group": f"dist.init_process_group({backend}{argument})",
        "store": f"store = dist.TCPStore(..., {argument})",
        "monitored_barrier": f"dist.monitored_barrier({argument})",
        "heartbeat": f"$ export TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC={whole}",
        "nonblocking": f"$ export TORCH_NCCL_NONBLOCKING_TIMEOUT={whole}",
        "rendezvous": f"$ torchrun --rdzv-conf {rendezvous}={whole} ...",
        "exit_barrier": f"LocalElasticAgent(..., exit_barrier_timeout={whole})  # no flag",
        "job": f"$ sbatch --time={-(-whole // 60)} ...",
    }[timeout.name]


def _of_new_groups(scenario: Scenario) -> list[Timeout | None]:
    settings = Settings(scenario.stack, scenario.timeouts)
    steps = (step for _, step in walk(scenario.program) if step.op == "new_group")
    return [settings.timeout_set_by(step) for step in steps]


def _set_timeout(scenario: Scenario) -> str:
    return f"dist.{facts(scenario.stack.torch).set_timeout_function}"


def _timedelta(value_s: float) -> str:
    for unit, length_s in (("hours", 3600), ("minutes", 60)):
        if value_s % length_s == 0:
            return f"timedelta({unit}={value_s / length_s:.0f})"
    return f"timedelta(seconds={value_s:g})"
