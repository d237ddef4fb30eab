"""Plays a scenario on real processes."""

import dataclasses
import math
import os
from pathlib import Path

from hangsim.diagnosis.reasons import restart_warning
from hangsim.scenarios import (
    LAUNCHER_GRACE_S,
    RankSet,
    Scenario,
    ScenarioError,
    Settings,
    Step,
    Timeout,
    format_duration,
    walk,
)
from hangsim.scenarios.files.loader import Source, load
from hangsim.scenarios.pytorch.launchers import LauncherRules
from hangsim.scenarios.pytorch.restarts import HEAD_START_S
from hangsim.scenarios.steps import Loop, NewGroup, saves_in_background

from . import host
from .agent.effects import EFFECTS
from .errors import JobLostError, UnfitJobError
from .protocol.plan import BackendName, Strike
from .report import ObservedRun
from .report.experiment import Script
from .staging.parts import Parts, cue
from .staging.shrinking import Shrunk, head_starts, meets_late, shrink, timeouts
from .supervisor import backends, observe
from .supervisor.job import JobSpec, known_release
from .supervisor.launchers import ImitatedLauncher, JobLauncher, RankProgram, RealTorchrun
from .supervisor.srun import SrunAroundTorchrun
from .supervisor.strikes import strike_of

#: Unless the time scale is the user's, how long a job without a horizon may wait for its timers.
_LONGEST_WAIT_S = 60.0


def run(
    scenario: Source,
    *,
    backend: str | None = None,
    time_scale: float | None = None,
    ranks: int | None = None,
    logs: str | os.PathLike[str] | None = None,
    fast_forward: bool = False,
) -> ObservedRun:
    """Plays a scenario on real processes, and returns what was observed.

    `backend` is `gloo`, `nccl` or `nccl-emulated`: by default the scenario's own, emulated if it is
    NCCL and there is no GPU. Without `ranks` and `time_scale`, the job is shrunk to fit a laptop.
    With `fast_forward` its times are kept, and skipped whenever all ranks wait.
    """
    if time_scale is not None and not 1e-9 <= time_scale <= 1000:
        raise ScenarioError(f"--time-scale {time_scale}: give a factor above 0, such as 0.01 or 1.")
    scenario = scenario if isinstance(scenario, Scenario) else load(scenario)
    _refuse_what_is_only_simulated(scenario)
    chosen = backend_for(scenario, backend)
    played = as_played(scenario, chosen)
    shrunk = shrink(played, chosen, ranks, time_scale, fast_forward=fast_forward)
    parts = Parts(shrunk)
    settings = Settings(played.stack, played.timeouts)
    original_nodes = [rank // played.cluster.ranks_per_node for rank in shrunk.kept]
    nodes = [sorted(set(original_nodes)).index(node) for node in original_nodes]
    shm_bytes = played.cluster.shm
    job = JobSpec(
        name=scenario.name,
        launcher=_launcher(shrunk, settings, nodes),
        backend=chosen,
        faults=played.faults,
        strikes=[_strike(shrunk, parts, nodes, index) for index in range(len(played.faults))],
        env=backends.scenario_variables(chosen, settings, shrunk.time_scale),
        preload=() if chosen == "nccl" else ("torch", "torch.distributed.run"),
        files=parts.files(),
        fast_forward=bool(fast_forward),
        nodes=nodes,
        shm_bytes=[
            None if shm_bytes is None else _share(shm_bytes, played, nodes, node)
            for node in sorted(set(nodes))
        ],
        torch=played.stack.torch,
        profile=backends.scenario_profile(settings, shrunk.time_scale, played.cluster),
        prefixes_keys=settings.restart.prefixes_keys,
        logs=None if logs is None else Path(logs),
        notes=[
            *backends.notes(chosen, played.stack.torch),
            *_notes(scenario, played, settings.launcher),
            *shrunk.notes,
            *_on_the_head_start(shrunk, chosen),
        ],
        script=Script(
            kept=shrunk.kept,
            time_scale=shrunk.time_scale,
            horizon_s=played.horizon,
            patience_s=_patience_s(shrunk, settings, is_patient=bool(time_scale or fast_forward)),
            time_limit_s=played.timeouts.job,
            setters=parts.setters(),
            restart_warning=restart_warning(settings, played.cluster.nodes),
            timeout=lambda name, real_s: _timeout(
                played, settings, name, real_s / shrunk.time_scale
            ),
        ),
    )
    try:
        return observe(job)[0]
    except JobLostError as error:
        if played.stack.env and host.imports_torch():
            raise UnfitJobError(f"{error}\nCheck the variables in stack.env.") from None
        raise


def _refuse_what_is_only_simulated(scenario: Scenario) -> None:
    if scenario.monitors:
        raise UnfitJobError(
            f"{scenario.name}: real processes cannot play monitors: their ranks run no heartbeat "
            "monitor. Simulate it, or leave them out with --set 'monitors=[]'."
        )
    if saves_in_background(scenario.program):
        raise UnfitJobError(
            f"{scenario.name}: real processes cannot play a checkpoint with async: their ranks "
            "write nothing in the background. Simulate it, or leave async out."
        )


def backend_for(scenario: Scenario, asked: str | None) -> BackendName:
    host.require_torch()
    if asked is not None:
        return backends.parse(asked)
    if scenario.stack.transport == "gloo":
        return "gloo"
    return "nccl" if host.nccl() else "nccl-emulated"


def as_played(scenario: Scenario, backend: BackendName) -> Scenario:
    """The scenario on the stack that will really run, with the timeouts of the one it names."""
    transport = "gloo" if backend == "gloo" else "nccl"
    changes = {} if scenario.stack.transport == transport else {"backend": transport}
    if backend != "nccl-emulated":
        changes["torch"] = known_release(host.torch_version())
    stack = scenario.stack.model_copy(update=changes)
    cluster = scenario.cluster
    if backend == "nccl" and host.gpus() < scenario.world_size:
        cluster = cluster.model_copy(update={"intra_node": "socket", "inter_node": "socket"})
    named, real = (Settings(each, scenario.timeouts) for each in (scenario.stack, stack))
    played = scenario.model_copy(update={"stack": stack, "cluster": cluster})
    default_s = named.group_timeout("", None).value_s
    if default_s == real.group_timeout("", None).value_s:
        return played

    def pinned(step: Step) -> Step:
        if isinstance(step, Loop):
            return step.model_copy(update={"body": tuple(map(pinned, step.body))})
        is_default = isinstance(step, NewGroup) and step.timeout is None and not step.backend
        return step.model_copy(update={"timeout": default_s}) if is_default else step

    limits = scenario.timeouts.model_copy(update={"process_group": named.process_group.value_s})
    return played.model_copy(
        update={"timeouts": limits, "program": tuple(map(pinned, scenario.program))}
    )


def _notes(scenario: Scenario, played: Scenario, launcher: LauncherRules) -> list[str]:
    notes = []
    asked, stack = scenario.stack, played.stack
    if (asked.backend, asked.torch) != (stack.backend, stack.torch):
        notes.append(
            f"It ran on {stack.backend} and torch {stack.torch}, with the timeouts of the "
            f"scenario's {asked.backend} and torch {asked.torch}."
        )
    if not launcher.has_agents and launcher != LauncherRules():
        notes.append(f"The launcher {stack.launcher} was imitated by hangsim.")
    if launcher.outer:
        notes.append("The srun around torchrun was imitated by hangsim.")
    if played.timeouts.exit_barrier:
        notes.append("timeouts.exit_barrier was not applied: torchrun has no option for it.")
    return notes


def _on_the_head_start(shrunk: Shrunk, backend: BackendName) -> list[str]:
    needed_s = backends.LEAST_HEAD_START_S / shrunk.time_scale
    if backend == "gloo" or all(each > needed_s for each in head_starts(shrunk.scenario)):
        return []
    return [
        f"At this time scale a restarted first rank needs a head start of "
        f"{format_duration(needed_s)} to replace an old NCCL id, where "
        f"{format_duration(HEAD_START_S)} is really enough. Try --time-scale 1."
    ]


def _launcher(shrunk: Shrunk, settings: Settings, nodes: list[int]) -> JobLauncher:
    stack, program = shrunk.scenario.stack, RankProgram("play")
    if not settings.launcher.has_agents:
        return ImitatedLauncher(program, nodes, settings.launcher, shrunk.time_scale)
    timeout_s = math.ceil(settings.rendezvous.value_s * shrunk.time_scale)
    # Start-up is not scaled, so the rendezvous is too only where it is the scenario's subject.
    timeout_s = timeout_s if meets_late(shrunk.scenario) else max(timeout_s, 60)
    agents = RealTorchrun(program, nodes, stack.max_restarts, stack.rendezvous, timeout_s)
    if outer := settings.launcher.outer:
        srun = ImitatedLauncher(program, nodes, outer, shrunk.time_scale)
        return SrunAroundTorchrun(srun, agents)
    return agents


def _strike(shrunk: Shrunk, parts: Parts, nodes: list[int], index: int) -> Strike:
    scenario, scale = shrunk.scenario, shrunk.time_scale
    fault = scenario.faults[index]
    largest = max(shrunk.sizes, default=1) or 1
    size_scale = (shrunk.sizes.get(largest) or 1) / largest
    strike = strike_of(index, fault, time_scale=scale, size_scale=size_scale)
    ranks = parts.real(fault.ranks or RankSet(shrunk.kept))
    parameters = dict(strike.parameters)
    if EFFECTS[strike.kind].limits_shm:
        parameters["size"] = _share(parameters["size"], scenario, nodes, nodes[ranks[0]])
    is_launchers = fault.at_op == "rendezvous" and meets_late(scenario)
    at = None if fault.at is None else "rendezvous" if is_launchers else cue(index)
    return dataclasses.replace(strike, ranks=ranks, at=at, parameters=parameters)


def _share(shm_bytes: int, scenario: Scenario, nodes: list[int], node: int) -> int:
    """A node that has lost ranks to shrinking loses as much of its /dev/shm."""
    return shm_bytes * nodes.count(node) // scenario.cluster.ranks_per_node


def _patience_s(shrunk: Shrunk, settings: Settings, is_patient: bool) -> float:
    """Time enough for the job to finish, or else for every timer to have its say."""
    scenario, scale = shrunk.scenario, shrunk.time_scale
    timers_s = 3 * max(timeouts(scenario)) + max([f.after or 0 for f in scenario.faults], default=0)
    if scenario.stack.transport == "nccl":
        timers_s += 2 * settings.watchdog.pause_s + 3 * (
            settings.watchdog.heartbeat.value_s if settings.watchdog.heartbeat else 0
        )
    waiting_s = timers_s * scale if is_patient else min(timers_s * scale, _LONGEST_WAIT_S)
    attempt_s = (2 * shrunk.expected_s + waiting_s + 5) / scale + LAUNCHER_GRACE_S
    return attempt_s * (1 + scenario.stack.max_restarts)


def _timeout(scenario: Scenario, settings: Settings, name: str, value_s: float) -> Timeout | None:
    """The scenario's timeout that has this name and, where there are several, this value."""
    single = {
        "store": settings.store,
        "heartbeat": settings.watchdog.heartbeat,
        "rendezvous": settings.rendezvous,
    }
    if name in single:
        return single[name]
    set_by_steps = (settings.timeout_set_by(step) for _, step in walk(scenario.program))
    candidates = [
        each for each in (settings.process_group, *set_by_steps) if each and each.name == name
    ]
    return min(candidates, key=lambda each: abs(each.value_s - value_s), default=None)
