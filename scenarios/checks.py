"""Mistakes that only show when one part of a scenario is set against another."""

import math
from collections.abc import Iterator

from .errors import Mistake, Path, quoted, way_out
from .faults import Fault, Signal, StorageFault
from .groups import Family
from .pytorch.launchers import LAUNCHERS
from .pytorch.versions import facts
from .ranks import MAX_RANKS, RankSet
from .scenario import Scenario, Timeouts
from .settings import Settings
from .steps import Collective, NewGroup, Pipeline, Rooted, Step, Transfer, triggers, walk

_NEEDS_NO_INIT = ("init", "work", "checkpoint", "loop", "sync")
_ONCE = ("init", "new_group", "destroy")


def mistakes(scenario: Scenario) -> list[Mistake]:
    """Those of the first part that has any: a later part is only sound on top of the earlier."""
    checks = (_cluster_and_stack, _parallel, _groups, _program, _faults, _resilience, _expectation)
    for check in checks:
        if found := list(check(scenario)):
            return found
    return []


def matches(fault: Fault, step: Step) -> bool:
    """Whether a step counts towards the fault's `nth`."""
    named = fault.at_op == step.op or (step.name is not None and fault.at == step.name)
    return named and fault.group in (None, step.group)


def strikes_teardown(fault: Fault, scenario: Scenario) -> bool:
    """Whether it also holds a rank that has raised, in the destroy of its exit handler."""
    last = (step for step in scenario.program if step.op == "destroy" and step.group is None)
    stalls = fault.fault in ("hang", "delay") and fault.nth == 1
    return stalls and any(matches(fault, step) for step in last)


def _cluster_and_stack(scenario: Scenario) -> Iterator[Mistake]:
    stack = scenario.stack
    if scenario.world_size > MAX_RANKS:
        problem = f"{scenario.world_size:,} ranks are too many. The limit is {MAX_RANKS:,}."
        yield Mistake(("cluster", "nodes"), problem)
    if stack.eager_init and stack.transport == "nccl" and not facts(stack.torch).eager_init:
        problem = f"torch {stack.torch} has no device_id. Use torch 2.3 or later, or leave it out."
        yield Mistake(("stack", "eager_init"), problem)
    if stack.max_restarts and not LAUNCHERS[stack.launcher].has_agents:
        problem = f"the launcher {quoted(stack.launcher)} restarts nothing. Use torchrun."
        yield Mistake(("stack", "max_restarts"), problem)
    try:
        Settings(stack, scenario.timeouts)
    except Mistake as mistake:
        yield mistake


def _parallel(scenario: Scenario) -> Iterator[Mistake]:
    parallel, world = scenario.parallel, scenario.world_size
    sizes = [size for size in parallel.values() if size != "auto"]
    product = f"the sizes multiply to {math.prod(sizes):,}"
    if len(parallel) - len(sizes) > 1:
        yield Mistake(("parallel",), "only one size can be auto. Give the others.")
    elif world % math.prod(sizes):
        problem = f"{product}, which does not divide {world:,} ranks. Change them, or the cluster."
        yield Mistake(("parallel",), problem)
    elif sizes and len(sizes) == len(parallel) and math.prod(sizes) != world:
        problem = f"{product}, and the cluster has {world:,} ranks. Make one of them auto."
        yield Mistake(("parallel",), problem)
    for name in parallel:
        if name in scenario.groups:
            yield Mistake(("groups", name), f"parallel has {quoted(name)} too. Keep one.")


def _groups(scenario: Scenario) -> Iterator[Mistake]:
    for name, spec in scenario.groups.items():
        if not isinstance(spec, Family):
            yield from _in_range(scenario, spec, ("groups", name))
        elif scenario.world_size % (block := (spec.size or 1) * spec.stride):
            yield Mistake(
                ("groups", name),
                f"size times stride is {block}, which does not divide {scenario.world_size} ranks. "
                "Change them, or the cluster.",
            )


def _program(scenario: Scenario) -> Iterator[Mistake]:
    initialised = False
    made: set[str | None] = {None}
    for path, step in walk(scenario.program):
        yield from _in_range(scenario, step.ranks, (*path, "ranks"))
        if step.op in _ONCE and len(path) > 2:
            yield Mistake((*path, "op"), f"{step.op} cannot repeat. Move it out of the loop.")
        if step.op == "init":
            if initialised or step.group:
                yield Mistake(path, "init makes the default group, once. Use new_group for others.")
            initialised = True
        elif not initialised and step.op not in _NEEDS_NO_INIT:
            yield Mistake(path, f"{step.op} comes before init. Put {{op: init}} first.")
            initialised = True
        if step.group is not None and step.group not in scenario.all_groups:
            yield _unknown_group(scenario, step.group, (*path, "group"))
        elif isinstance(step, NewGroup):
            if step.ranks is not None:
                yield Mistake((*path, "ranks"), "new_group runs on every rank. Leave ranks out.")
            if step.backend == "nccl" and scenario.stack.transport == "gloo":
                problem = 'a job on gloo has no GPUs. Set stack.backend to "cuda:nccl,cpu:gloo".'
                yield Mistake((*path, "backend"), problem)
            if step.group in made:
                yield Mistake((*path, "group"), f"{quoted(step.group)} is made twice. Keep one.")
            made.add(step.group)
        elif step.group not in made and step.op not in _NEEDS_NO_INIT:
            yield Mistake(
                (*path, "group"),
                f"{quoted(step.group)} is used before it is made. "
                f"Put {{op: new_group, group: {step.group}}} before this step.",
            )
            made.add(step.group)
        else:
            yield from _roles(scenario, step, path)


def _roles(scenario: Scenario, step: Step, path: Path) -> Iterator[Mistake]:
    layout = scenario.layout(step.group)
    runners = scenario.ranks_of(step)
    if step.ranks and not runners and step.ranks.last < scenario.world_size:
        problem = f"no member of {quoted(step.group)} is among {step.ranks.label}."
        yield Mistake((*path, "ranks"), f"{problem} Name some of {layout.ranks.label}.")
    if (
        isinstance(step, Collective)
        and step.algorithm == "tree"
        and step.op not in ("all_reduce", "barrier")
    ):
        yield Mistake((*path, "algorithm"), f'NCCL has no "tree" for {step.op}. Use ring.')
    if isinstance(step, Collective) and step.uneven and step.op != "all_to_all":
        yield Mistake((*path, "uneven"), f"only all_to_all can be uneven, not {step.op}.")
    if isinstance(step, Pipeline) and not step.wait:
        yield Mistake((*path, "wait"), "a pipeline cannot be queued. Leave wait out.")
    if not isinstance(step, Rooted | Transfer):
        return
    key, other = ("root", step.root) if isinstance(step, Rooted) else ("peer", step.peer)
    if not isinstance(other, int):
        return
    if layout.is_family and other >= layout.size:
        problem = f"{other} is out of range: in a family {key} counts within the group."
        yield Mistake((*path, key), f"{problem} Use 0 to {layout.size - 1}.")
    elif not layout.is_family and other not in layout.ranks:
        problem = f"rank {other} is out of range. Use one of {layout.ranks.label}."
        yield Mistake((*path, key), problem)
    elif key == "peer":
        places = (r for r in runners if r // layout.stride % layout.size == other)
        itself = next(places, None) if layout.is_family else other
        if itself is not None and itself in runners:
            problem = (
                f"rank {itself} would be its own peer. Say with ranks who runs this {step.op}."
            )
            yield Mistake((*path, key), problem)


def _faults(scenario: Scenario) -> Iterator[Mistake]:
    steps = list(triggers(scenario.program))
    for index, fault in enumerate(scenario.faults):
        path = ("faults", index)
        yield from _in_range(scenario, fault.ranks, (*path, "ranks"))
        if fault.attempt is not None:
            yield Mistake((*path, "attempt"), "attempt is only for a script. Use nth or repeat.")
        if fault.needs_nccl and scenario.stack.transport != "nccl":
            problem = f"gloo has no kernels and no watchdog, so no {fault.fault}. Use hang."
            yield Mistake((*path, "fault"), problem)
        if (
            isinstance(fault, Signal)
            and fault.to == "launcher"
            and scenario.stack.launcher == "none"
        ):
            yield Mistake((*path, "to"), 'the launcher is "none". Use to=all, or name a launcher.')
        if isinstance(fault, StorageFault) and (missed := _misses_writes(fault, steps)):
            yield Mistake((*path, "at" if fault.at else "fault"), missed)
        elif fault.optimizer_step is not None:
            problem = "a scenario has no optimizer. Use at with the name of a step, and nth."
            yield Mistake((*path, "optimizer_step"), problem)
        elif fault.group is not None and fault.group not in scenario.all_groups:
            yield _unknown_group(scenario, fault.group, (*path, "group"))
        elif fault.at is None or fault.at_op == "rendezvous":
            continue
        elif not any(matches(fault, step) for step in steps):
            within = [step for step in steps if fault.group in (None, step.group)]
            words = [word for step in within for word in (step.name, step.op) if word]
            scope = f" in group {quoted(fault.group)}" if fault.group else ""
            hint = way_out(fault.at, [*words, "rendezvous"])
            yield Mistake((*path, "at"), f"{quoted(fault.at)} matches no step{scope}. {hint}")


def _resilience(scenario: Scenario) -> Iterator[Mistake]:
    taken = {*Timeouts.model_fields, *scenario.all_groups, "monitored_barrier", "nonblocking"}
    for index, monitor in enumerate(scenario.monitors):
        if monitor.name in taken:
            problem = f"another timeout or a group is called {quoted(monitor.name)}. Rename this."
            yield Mistake(("monitors", index, "name"), problem)
        taken.add(monitor.name)
    has_kernels = scenario.stack.transport == "nccl"
    if scenario.failures and "kernel_hang" in scenario.failures.shares and not has_kernels:
        problem = "gloo has no kernels, so no kernel_hang. Write out a mix without it."
        yield Mistake(("failures", "mix"), problem)


def _misses_writes(fault: StorageFault, steps: list[Step]) -> str | None:
    if not any(step.op == "checkpoint" for step in steps):
        return f"{fault.fault} strikes a checkpoint, and the program has none. Add one."
    struck = {step.op for step in steps if matches(fault, step)}
    if fault.at_op == "rendezvous" or struck - {"checkpoint"}:
        return f"{fault.fault} strikes a checkpoint. Use at=checkpoint, or the name of one."
    return None


def _expectation(scenario: Scenario) -> Iterator[Mistake]:
    if scenario.expect:
        yield from _in_range(scenario, scenario.expect.culprits, ("expect", "culprits"))


def _in_range(scenario: Scenario, ranks: RankSet | None, path: Path) -> Iterator[Mistake]:
    if ranks and ranks.last >= scenario.world_size:
        problem = f"rank {ranks.last} is out of range. The cluster has {scenario.world.label}."
        yield Mistake(path, problem)


def _unknown_group(scenario: Scenario, name: str, path: Path) -> Mistake:
    known = scenario.all_groups
    hint = way_out(name, known) if known else "Declare it under groups."
    return Mistake(path, f"unknown group {quoted(name)}. {hint}")
