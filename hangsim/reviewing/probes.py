"""Makes one rank hang, or die, before each step, and times what follows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from hangsim.scenarios import RankSet, Scenario, Step
from hangsim.scenarios.errors import Path, dotted
from hangsim.scenarios.faults import Hang, Kill
from hangsim.scenarios.steps import Communication, Loop, Transfer
from hangsim.simulator.studies.probe import probe

from .result import Probe

_PROBED = "<probed>"


@dataclass(frozen=True)
class ProbePoint:
    """Where a probe strikes: one rank, just before the `nth` time that it comes to one step."""

    path: Path
    step: Step
    rank: int
    fault: Literal["hang", "kill"]
    nth: int
    first_iteration: bool = False


def probe_points(scenario: Scenario) -> list[ProbePoint]:
    return list(_probe_points(scenario, scenario.program, ("program",), scenario.world, 1))


def struck(scenario: Scenario, point: ProbePoint) -> Scenario:
    fault = (Hang if point.fault == "hang" else Kill)(ranks=point.rank, at=_PROBED, nth=point.nth)
    program = _marked(scenario.program, point.path[1::2])
    return scenario.model_copy(update={"program": program, "faults": (fault,)})


def strike(scenario: Scenario, point: ProbePoint) -> Probe | None:
    outcome = probe(struck(scenario, point))
    if outcome is None:
        return None
    gone_s = outcome.gone_after_s
    return Probe(
        step=point.step.label,
        group=None if point.step.name else point.step.group,
        path=dotted(point.path),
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


def _probe_points(
    scenario: Scenario, steps: Sequence[Step], path: Path, reaching: RankSet, iterations: int
) -> Iterator[ProbePoint]:
    for index, step in enumerate(steps):
        here, runners = (*path, index), reaching & scenario.ranks_of(step)
        if isinstance(step, Loop):
            yield from _probe_points(
                scenario, step.body, (*here, "body"), runners, iterations * step.times
            )
            continue
        for rank in _ends(scenario, step, runners) if iterations else ():
            if iterations > 1 and isinstance(step, Communication):
                # A first call builds and connects, which other timers cover than later calls.
                yield ProbePoint(here, step, rank, "hang", 1, first_iteration=True)
            yield ProbePoint(here, step, rank, "hang", min(iterations, 2))
            yield ProbePoint(here, step, rank, "kill", min(iterations, 2))


def _ends(scenario: Scenario, step: Step, runners: RankSet) -> list[int]:
    """The lowest and the highest rank that run a step."""
    layout = scenario.layout(step.group)

    def runs(rank: int) -> bool:
        if not isinstance(step, Transfer) or isinstance(step.peer, int):
            return True
        place = rank // layout.stride % layout.size if layout.is_family else layout.index(rank)
        return place != (layout.size - 1 if step.peer == "next" else 0)

    backwards = (rank for start, stop in runners.runs[::-1] for rank in range(start, stop)[::-1])
    ends = (next(filter(runs, ranks), None) for ranks in (runners, backwards))
    return sorted({rank for rank in ends if rank is not None})


def _marked(steps: Sequence[Step], indices: Path) -> tuple[Step, ...]:
    index = int(indices[0])
    step = steps[index]
    change = {"body": _marked(step.body, indices[1:])} if isinstance(step, Loop) else None
    marked = step.model_copy(update=change or {"name": _PROBED})
    return (*steps[:index], marked, *steps[index + 1 :])
