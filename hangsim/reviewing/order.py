"""Timers that can never fire, because another always comes first."""

from collections.abc import Iterator, Sequence

from hangsim.scenarios import Timeout, format_duration, walk
from hangsim.scenarios.steps import Communication

from .health import Health
from .probes import ProbePoint
from .result import Probe, Trap

_OUTSIDE_THE_SCRIPT = ("rendezvous", "exit_barrier", "job")


def shadowed(health: Health, probes: dict[ProbePoint, Probe]) -> Iterator[Trap]:
    texts = (*_by_the_limit(health), *_by_a_monitor(health), *_idle_monitors(health, probes))
    return (Trap(kind="timer_order", text=text) for text in texts)


def _by_the_limit(health: Health) -> Iterator[str]:
    if limit := health.settings.job:
        late = [each for each in health.timeouts if each != limit and each.value_s >= limit.value_s]
        if late:
            yield (
                f"{_listed(late)} can never fire first: the scheduler's limit of "
                f"{format_duration(limit.value_s)} ends the job sooner."
            )


def _by_a_monitor(health: Health) -> Iterator[str]:
    """A wait begins after the last heartbeat, so a monitor that is no longer expires before it."""
    monitors = health.scenario.monitor_timeouts
    for timeout, monitor in monitors.items():
        sooner = (
            other
            for other, its in monitors.items()
            if other.value_s < timeout.value_s and its.scope in ("rank", monitor.scope)
        )
        if first := min(sooner, key=lambda each: each.value_s, default=None):
            yield f"{_listed([timeout])} can never fire first: {_listed([first])} always does."
    steps = (step for _, step in walk(health.scenario.program))
    if not monitors or any(isinstance(step, Communication) and not step.wait for step in steps):
        # A call that is only queued can wait while its rank goes on sending heartbeats.
        return
    first = min(monitors, key=lambda each: each.value_s)
    # The watchdog's own heartbeat can fail while the script goes on.
    waits = (t for t in health.timeouts if t.name not in (*_OUTSIDE_THE_SCRIPT, "heartbeat"))
    if late := [each for each in waits if each not in monitors and each.value_s >= first.value_s]:
        yield (
            f"{_listed(late)} can never fire first: {_listed([first])} always does. So no log "
            "names the call that hung, and no Flight Recorder dump is written on a timeout."
        )


def _idle_monitors(health: Health, probes: dict[ProbePoint, Probe]) -> Iterator[str]:
    """Those that another timeout beats at every step of training."""
    monitors = health.scenario.monitor_timeouts
    hangs = {point: probe for point, probe in probes.items() if point.fault == "hang"}
    in_training = {probe.timeout for point, probe in hangs.items() if point.nth > 1}
    first = [each for each in health.timeouts if each.name in in_training]
    if not first or any(each in monitors for each in first):
        return
    shortest = min(monitors, key=lambda each: each.value_s, default=None)
    if shortest:
        steps = len({probe.path for probe in hangs.values() if probe.timeout == shortest.name})
        use = f" It only ends hangs at {steps} step{'s' * (steps > 1)} outside it." * bool(steps)
        yield (
            f"{_listed([shortest])} can never fire first in steady training: {_listed(first)} "
            f"notice{'s' * (len(first) == 1)} a hang sooner.{use}"
        )


def _listed(timeouts: Sequence[Timeout]) -> str:
    *others, last = (f"{each.name} ({format_duration(each.value_s)})" for each in timeouts)
    return f"{', '.join(others)} and {last}" if others else last
