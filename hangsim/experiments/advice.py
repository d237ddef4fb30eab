"""What would and would not help a job. Each change is simulated before anything is said of it."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hangsim.diagnosis import Run
from hangsim.diagnosis.reasons import code_of
from hangsim.scenarios import (
    Scenario,
    ScenarioError,
    Settings,
    Step,
    Timeout,
    format_duration,
    format_size,
    load,
    walk,
)
from hangsim.scenarios.errors import Path, dotted
from hangsim.scenarios.pytorch.launchers import LAUNCHERS
from hangsim.scenarios.steps import Checkpoint, Spread, Work
from hangsim.scenarios.units import MAX_DURATION_S
from hangsim.simulator import simulate

Overrides = dict[str, Any]

MOST_TRIALS = 5
_ROUND_MINUTES = (1, 2, 5, 10, 20, 30, 60, 120, 240, 480, 720)


@dataclass(frozen=True)
class Advice:
    """A change to the job, and what it was seen to do."""

    helps: bool | None
    """None if there was no time to try it."""
    change: str
    outcome: str


def advise(scenario: Scenario, run: Run, trials: int = MOST_TRIALS) -> list[Advice]:
    """The changes that suit this Run, the likeliest first. The first `trials` are simulated."""
    if run.status == "completed" or (run.ended_by == "horizon" and not run.culprits):
        return []
    advice: dict[str, Advice] = {}
    for overrides in _candidates(scenario, run):
        change = as_flags(overrides)
        if change in advice or len(advice) == MOST_TRIALS:
            continue
        try:
            changed = load(scenario, overrides)
            if len(advice) >= trials:
                advice[change] = Advice(None, change, "")
            elif changed != scenario.model_copy(update={"expect": None}):
                advice[change] = _judge(change, run, simulate(changed))
        except ScenarioError:
            continue
    return list(advice.values())


def as_flags(overrides: Overrides) -> str:
    return " ".join("--set " + shlex.quote(f"{key}={value}") for key, value in overrides.items())


def round_up(seconds: float) -> float:
    """A timeout that a person would choose."""
    choices = (5.0, 10.0, 20.0, 30.0, *(60.0 * minutes for minutes in _ROUND_MINUTES))
    whole_days = min(-(-seconds // 86400) * 86400, MAX_DURATION_S)
    return next((choice for choice in choices if choice >= seconds), whole_days)


def timeout_keys(scenario: Scenario, timeout: Timeout) -> list[str]:
    """What to `--set` in order to change a timeout."""
    settings = Settings(scenario.stack, scenario.timeouts)
    keys = [
        f"{_address(scenario, path, step)}.timeout"
        for path, step in walk(scenario.program)
        if settings.timeout_set_by(step) == timeout
    ]
    if keys:
        return keys
    if timeout in scenario.monitor_timeouts:
        return [timeout.source]
    if timeout == settings.store and scenario.timeouts.store is None:
        return ["timeouts.process_group"]
    if timeout == settings.nccl.nonblocking:
        return []
    return [f"timeouts.{timeout.name}"]


def _address(scenario: Scenario, path: Path, step: Step) -> str:
    """A step's name, if that is plain and its own; else its place."""
    names = [each.name for _, each in walk(scenario.program)]
    is_plain = step.name and step.name.isidentifier() and step.name not in Scenario.model_fields
    return step.label if is_plain and names.count(step.name) == 1 else dotted(path)


def _candidates(scenario: Scenario, run: Run) -> Iterator[Overrides]:
    if scenario.cure and "faults" not in scenario.cure:
        yield scenario.cure
    settings = Settings(scenario.stack, scenario.timeouts)
    restart_cure = settings.restart_cure if settings.restart_hazards(scenario.cluster.nodes) else {}
    if run.restarts and restart_cure:
        yield restart_cure
    if run.timeout:
        yield from _outlast(scenario, run, run.timeout)
    if any(code_of(event.text) == "exit_barrier_expired" for event in run.timeline):
        yield {"timeouts.exit_barrier": format_duration(round_up(4 * run.ended_at_s))}
    if run.symptom == "shm_exhausted":
        yield _more_shm(scenario)
    if code_of(run.explanation) == "calls_differ" and run.symptom != "mismatch":
        yield {"stack.env.TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
    if run.status == "hung":
        yield from _end_the_hang(scenario, run)
    elif run.culprits and LAUNCHERS[scenario.stack.launcher].has_agents and scenario.faults:
        yield {"stack.max_restarts": scenario.stack.max_restarts + 1} | restart_cure
    if scenario.stack.transport == "nccl" and run.symptom in (None, "store_timeout"):
        # It is passed around as a cure for any hang, so say what it does to this one.
        yield {"stack.env.NCCL_ASYNC_ERROR_HANDLING": 1}


def _outlast(scenario: Scenario, run: Run, timeout: Timeout) -> Iterator[Overrides]:
    """A longer timeout, or a shorter step."""
    lengths = {
        _address(scenario, path, step): step.takes.p99
        if isinstance(step.takes, Spread)
        else step.takes
        for path, step in walk(scenario.program)
        if isinstance(step, Work | Checkpoint)
    }
    pauses = (getattr(fault, "duration", None) or 0 for fault in scenario.faults)
    longer = format_duration(round_up(2 * max(timeout.value_s, *lengths.values(), *pauses, 0)))
    keys = timeout_keys(scenario, timeout)
    if keys and keys[0] not in scenario.cure:
        yield dict.fromkeys(keys, longer)
    if slow := [address for address, length_s in lengths.items() if length_s > timeout.value_s]:
        yield {f"{address}.takes": format_duration(timeout.value_s / 2) for address in slow[:3]}


def _more_shm(scenario: Scenario) -> Overrides:
    pool = Settings(scenario.stack, scenario.timeouts).facts.shm_pool_bytes
    needed = 4 * pool * scenario.cluster.ranks_per_node * (1 + len(scenario.all_groups))
    size = format_size(max(2**30, 1 << needed.bit_length()))
    quotas = [index for index, fault in enumerate(scenario.faults) if fault.fault == "shm_quota"]
    return {f"faults[{index}].size": size for index in quotas} or {"cluster.shm": size}


def _end_the_hang(scenario: Scenario, run: Run) -> Iterator[Overrides]:
    reasons = {code_of(wait.unguarded) for wait in run.stuck}
    prefix = f"stack.env.{Settings(scenario.stack, scenario.timeouts).facts.variable_prefix}"
    if "blocking_wait" in reasons:
        yield {f"{prefix}BLOCKING_WAIT": 0}
    if "errors_unhandled" in reasons:
        yield {f"{prefix}ASYNC_ERROR_HANDLING": 1}
    if "connecting_links" in reasons:
        yield {"stack.env.NCCL_RUNTIME_CONNECT": 0}
    if "building_communicator" in reasons:
        yield {"stack.eager_init": "true", "stack.env.NCCL_RUNTIME_CONNECT": 0}
    if run.symptom and not LAUNCHERS[scenario.stack.launcher].has_agents:
        yield {"stack.launcher": "torchrun"}
    if not run.symptom:
        in_force_s = Settings(scenario.stack, scenario.timeouts).process_group.value_s
        yield {"timeouts.process_group": format_duration(in_force_s / 2)}
    if run.ended_by == "deadlock":
        yield {"timeouts.job": format_duration(round_up(max(3600, 2 * run.ended_at_s)))}


def _judge(change: str, before: Run, after: Run) -> Advice:
    ended = format_duration(after.ended_at_s)
    if after.status == "completed":
        return Advice(True, change, f"completes in {ended}")
    if before.status == "hung" and after.status == "failed":
        return Advice(True, change, f"ends at {ended} with {after.symptom or 'no error'}")
    if after.detected_at_s is None:
        return Advice(False, change, "still hangs" if after.status == "hung" else "still fails")
    outcome = f"{after.symptom} at {format_duration(after.detected_at_s)}"
    if before.detected_at_s is None or after.detected_at_s < before.detected_at_s - 1:
        return Advice(True, change, f"reports {outcome}")
    return Advice(False, change, f"still {outcome}")
