"""Makes one rank hang, or die, before each step, and times what follows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from hangsim.scenarios import Fault, Scenario, Step
from hangsim.scenarios.errors import Path, dotted
from hangsim.scenarios.faults import Hang, Kill
from hangsim.scenarios.steps import Communication, Loop
from hangsim.simulator.studies.itinerary import Stop
from hangsim.simulator.studies.probe import Outcome, Trial, probe

from .health import Health
from .pace import Pace
from .result import Probe

_PROBED = "<probed>"

Progress = Callable[[float], None]


@dataclass(frozen=True)
class ProbePoint:
    """Where a probe strikes: one rank, just before the `nth` time that it comes to one step."""

    stop: Stop
    rank: int
    fault: Literal["hang", "kill"]
    nth: int
    first_iteration: bool = False

    @property
    def as_fault(self) -> Fault:
        return (Hang if self.fault == "hang" else Kill)(ranks=self.rank, at=_PROBED, nth=self.nth)

    @property
    def trial(self) -> Trial:
        *earlier, time = self.stop.arrivals[self.rank][: self.nth]
        return Trial(self.as_fault, time, self.stop.path, earlier.count(time))


def probe_points(health: Health) -> Iterator[ProbePoint]:
    for stop in health.itinerary.stops:
        for rank in stop.ends:
            if stop.visits > 1 and isinstance(stop.step, Communication):
                # A first call builds and connects, which other timers cover than later calls.
                yield ProbePoint(stop, rank, "hang", 1, first_iteration=True)
            yield ProbePoint(stop, rank, "hang", min(stop.visits, 2))
            yield ProbePoint(stop, rank, "kill", min(stop.visits, 2))


def struck(scenario: Scenario, point: ProbePoint) -> Scenario:
    """With the probe as its one fault."""
    program = _marked(scenario.program, point.stop.path[1::2])
    return scenario.model_copy(update={"program": program, "faults": (point.as_fault,)})


def strike(
    scenario: Scenario, points: Sequence[ProbePoint], progress: Progress = lambda share: None
) -> dict[ProbePoint, Probe]:
    """The points are those of this scenario, or of one that differs only in its timeouts."""
    points = [each for each in points if len(each.stop.arrivals.get(each.rank, ())) >= each.nth]
    found = {}
    for index, outcome in probe(scenario, [point.trial for point in points]):
        found[index] = _row(scenario, points[index], outcome)
        progress(len(found) / len(points))
    return {points[index]: found[index] for index in sorted(found)}


def with_work_lost(health: Health, probes: dict[ProbePoint, Probe]) -> list[Probe]:
    pace, rows = Pace(health, in_the_mean=False), []
    for point, row in probes.items():
        lost_s = 0.0 if point.first_iteration else pace.work_lost_s(point.stop)
        redone = lost_s * health.scenario.world_size / 3600
        rows.append(row.model_copy(update={"work_lost_s": lost_s, "gpu_hours_redone": redone}))
    return rows


def _row(scenario: Scenario, point: ProbePoint, outcome: Outcome) -> Probe:
    step, gone_s = point.stop.step, outcome.gone_after_s
    return Probe(
        step=step.label,
        group=None if step.name else step.group,
        path=dotted(point.stop.path),
        first_pass=point.first_iteration,
        fault=point.fault,
        rank=point.rank,
        noticed_after_s=outcome.noticed_after_s,
        gone_after_s=gone_s,
        gpu_hours_lost=None if gone_s is None else gone_s * scenario.world_size / 3600,
        symptom=outcome.symptom,
        timeout=outcome.timeout.name if outcome.timeout else None,
        reason=outcome.unguarded,
    )


def _marked(steps: Sequence[Step], indices: Path) -> tuple[Step, ...]:
    index = int(indices[0])
    step = steps[index]
    change = {"body": _marked(step.body, indices[1:])} if isinstance(step, Loop) else None
    marked = step.model_copy(update=change or {"name": _PROBED})
    return (*steps[:index], marked, *steps[index + 1 :])
