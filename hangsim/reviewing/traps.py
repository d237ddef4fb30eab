"""Settings that do not do what their author will have expected."""

from collections.abc import Iterator

from hangsim.diagnosis.reasons import restart_warning, why_watchdog_ends_nothing
from hangsim.scenarios import Scenario, Settings, format_duration, format_size, load, walk
from hangsim.scenarios.steps import NewGroup
from hangsim.simulator.studies.stopwatch import longest_waits

from .result import Trap


def traps(scenario: Scenario) -> Iterator[Trap]:
    settings, stack = Settings(scenario.stack, scenario.timeouts), scenario.stack
    for _, step in walk(scenario.program):
        own = settings.timeout_set_by(step)
        if own and isinstance(step, NewGroup) and step.timeout is None:
            own_s = own.value_s
            if own_s != settings.process_group.value_s:
                text = (
                    f"Group {step.group} has {format_duration(own_s)}, not the default group's "
                    f"{format_duration(settings.process_group.value_s)}: new_group never inherits "
                    "a timeout. Pass it one if it needs the same."
                )
                yield Trap(kind="subgroup_timeout", text=text)
    for name in settings.unused_variables:
        yield Trap(kind="ignored_variable", text=settings.why_unused(name))
    if stack.transport == "nccl" and (reason := why_watchdog_ends_nothing(settings.watchdog)):
        text = f"No timeout ends a collective: {reason}."
        if settings.watchdog.timeout_is_fatal:
            text = f"Only the heartbeat monitor ends a timed-out collective, later: {reason}."
        yield Trap(kind="watchdog_off", text=text)
    if stack.max_restarts and (warning := restart_warning(settings, scenario.cluster.nodes)):
        yield Trap(kind="restart", text=warning)


def enough_shm(scenario: Scenario) -> str:
    """The smallest power of two, from the present size up, in which the communicators fit."""
    size = 1 << max(scenario.cluster.shm or 0, 2**25).bit_length()
    while longest_waits(load(scenario, {"cluster.shm": size}))[0].symptom == "shm_exhausted":
        size *= 2
    return format_size(size)
