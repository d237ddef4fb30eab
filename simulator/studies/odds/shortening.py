"""Cuts a program's long loops down to a few iterations, of which the last stands for the rest."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hangsim.scenarios import Scenario, Settings, Step, walk
from hangsim.scenarios.steps import (
    Collective,
    Communication,
    Loop,
    MonitoredBarrier,
    Pipeline,
    Rooted,
    Transfer,
    Work,
)

from ...c10d.nccl.communicator import slots_for
from ...cluster.seating import member_table
from .rehearsal import drains

_FEWEST_ITERATIONS = 3
"""The first builds communicators, and the second may still start from what the first left."""
_ITERATIONS_WITH_BUFFERS = 100


@dataclass(frozen=True)
class CutLoop:
    """A loop that was cut short."""

    kept: int
    times: int
    lead: float
    """How many iterations a rank may yet get ahead of another. 0 if the last kept is typical."""

    @property
    def stands_for(self) -> int:
        return self.times - self.kept + 1


class Shortened:
    """A scenario in which a loop whose ranks can drift apart keeps up to `most_steps` steps."""

    def __init__(self, scenario: Scenario, most_steps: int) -> None:
        self._whole = scenario
        self._most_steps = most_steps
        self._settings = Settings(scenario.stack, scenario.timeouts)
        self._cuts: dict[int, CutLoop] = {}
        self.scenario = scenario.model_copy(update={"program": self._cut(scenario.program, 1)})
        steps = enumerate(step for _, step in walk(self.scenario.program))
        self.cuts = {n: self._cuts[id(step)] for n, step in steps if id(step) in self._cuts}
        """By the loop's place in `walk`."""

    def _cut(self, steps: Sequence[Step], repeats: int) -> tuple[Step, ...]:
        # Steps are told apart by identity, and a script may use one object twice.
        return tuple(
            self._loop(step, repeats) if isinstance(step, Loop) else step.model_copy()
            for step in _without_pipelines(steps)
        )

    def _loop(self, loop: Loop, repeats: int) -> Loop:
        loop = loop.model_copy(update={"body": tuple(_without_pipelines(loop.body))})
        all_at_once = tuple(
            step.model_copy(update={"takes": step.takes * loop.times})
            for step in loop.body
            if isinstance(step, Work) and isinstance(step.takes, float)
        )
        if len(all_at_once) == len(loop.body):
            return loop.model_copy(update={"times": 1, "body": all_at_once})
        affordable = max(_FEWEST_ITERATIONS, self._most_steps // repeats // len(loop.body))
        calls = self._calls_that_hold(loop)
        to_settle, lead = self._iterations_to_settle(calls), self._greatest_lead(calls)
        if loop.times > affordable and math.isfinite(lead):
            affordable = min(affordable, max(to_settle or 0, _ITERATIONS_WITH_BUFFERS))
        kept = min(loop.times, affordable, to_settle or affordable)
        body = self._cut(loop.body, repeats * max(1, kept))
        short = loop.model_copy(update={"times": kept, "body": body})
        if kept < loop.times:
            self._cuts[id(short)] = CutLoop(kept, loop.times, 0 if kept == to_settle else lead)
        return short

    def _calls_that_hold(self, loop: Loop) -> list[Step]:
        """Those that all ranks make and wait for. None do if calls can pile up in a queue."""
        if loop.ranks is not None or loop.group is not None:
            return []
        steps = list(_run_by_all(loop.body))
        calls: list[Step] = [s for s in steps if isinstance(s, Communication | MonitoredBarrier)]
        if not any(drains(step, self._settings) for step in steps):
            queued = [call for call in calls if isinstance(call, Communication) and not call.wait]
            # On gloo, a call that is waited for follows those queued before it in its group.
            in_order = {call.group for call in calls if call not in queued}
            if any(self._settings.uses_nccl or call.group not in in_order for call in queued):
                return []
        return [c for c in calls if not (isinstance(c, Transfer) and isinstance(c.peer, int))]

    def _iterations_to_settle(self, calls: list[Step]) -> int | None:
        firm = {call.group for call in calls if isinstance(call, Collective | MonitoredBarrier)}
        if self._connects_all(firm):
            return _FEWEST_ITERATIONS
        # A delay spreads through these from neighbour to neighbour.
        loose = {c.group for c in calls if not self._slots(c) or _is_answered(c, calls)} - firm
        if self._connects_all(firm | loose):
            return 4 + 3 * sum(self._whole.layout(name).size for name in loose)
        return None

    def _greatest_lead(self, calls: list[Step]) -> float:
        groups = {call.group for call in calls}
        if not self._connects_all(groups):
            return math.inf
        hops = sum(self._whole.layout(name).size for name in groups)
        return hops * (1 + max(map(self._slots, calls)))

    def _slots(self, call: Step) -> int:
        on_nccl = self._settings.uses_nccl
        return slots_for(call) if on_nccl and isinstance(call, Rooted | Transfer) else 0

    def _connects_all(self, groups: set[str | None]) -> bool:
        size = self._whole.world_size
        tables = [member_table(self._whole.layout(name), size) for name in groups]
        lowest = np.arange(size)
        for members in tables * (len(tables) + 1):
            lowest[members] = lowest[members].min(axis=1, keepdims=True)
        return bool(tables) and not lowest.any()


def _without_pipelines(steps: Sequence[Step]) -> Iterator[Step]:
    """One microbatch stands for a pipeline's waits, and work for the time that the rest take."""
    for step in steps:
        if not isinstance(step, Pipeline):
            yield step
            continue
        forward, backward = step.passes()
        for each in (*forward, *backward):
            yield each.model_copy(update={"wait": True} if isinstance(each, Transfer) else {})
        rest_s = (step.microbatches - 1) * (step.forward + step.backward)
        yield backward.work.model_copy(update={"takes": rest_s})


def _run_by_all(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        if step.ranks is None and not isinstance(step, Loop):
            yield step
        elif step.ranks is None and isinstance(step, Loop) and step.times and not step.group:
            yield from _run_by_all(step.body)


def _is_answered(call: Step, calls: Sequence[Step]) -> bool:
    """Whether it is a transfer in a group whose members receive from both sides."""
    receives = (step for step in calls if isinstance(step, Transfer) and step.op == "recv")
    peers = {step.peer for step in receives if step.group == call.group}
    return isinstance(call, Transfer) and peers >= {"next", "previous"}
