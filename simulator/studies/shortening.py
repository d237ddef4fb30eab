"""Cuts a program's long loops down to a few iterations, of which the last stands for the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hangsim.scenarios import Scenario, Settings, Step, walk
from hangsim.scenarios.steps import (
    Collective,
    Communication,
    Loop,
    MonitoredBarrier,
    Transfer,
    Work,
)

from ..c10d.group import member_table
from ..c10d.nccl.communicator import slots_for
from .rehearsal import drains

_FEWEST_ITERATIONS = 3
"""The first builds communicators, and the second may still start from what the first left."""


@dataclass(frozen=True)
class CutLoop:
    """A loop that was cut short."""

    kept: int
    times: int
    settles: bool
    """Whether its ranks hold each other back, so that later iterations are like the last kept."""

    @property
    def stands_for(self) -> int:
        return self.times - self.kept + 1


class Shortened:
    """A scenario in which a loop whose ranks can drift apart keeps up to `most_steps` steps."""

    def __init__(self, scenario: Scenario, most_steps: int) -> None:
        self._whole = scenario
        self._most_steps = most_steps
        self._cuts: dict[int, CutLoop] = {}
        self.scenario = scenario.model_copy(update={"program": self._cut(scenario.program, 1)})
        steps = enumerate(step for _, step in walk(self.scenario.program))
        self.cuts = {n: self._cuts[id(step)] for n, step in steps if id(step) in self._cuts}
        """By the loop's place in `walk`."""

    def _cut(self, steps: Sequence[Step], repeats: int) -> tuple[Step, ...]:
        # Steps are told apart by identity, and a script may use one object twice.
        return tuple(
            self._loop(step, repeats) if isinstance(step, Loop) else step.model_copy()
            for step in steps
        )

    def _loop(self, loop: Loop, repeats: int) -> Loop:
        all_at_once = tuple(
            step.model_copy(update={"takes": step.takes * loop.times})
            for step in loop.body
            if isinstance(step, Work) and isinstance(step.takes, float)
        )
        if len(all_at_once) == len(loop.body):
            return loop.model_copy(update={"times": 1, "body": all_at_once})
        affordable = max(_FEWEST_ITERATIONS, self._most_steps // repeats // len(loop.body))
        to_settle = self._iterations_to_settle(loop)
        kept = min(loop.times, affordable, to_settle or affordable)
        body = self._cut(loop.body, repeats * max(1, kept))
        short = loop.model_copy(update={"times": kept, "body": body})
        if kept < loop.times:
            self._cuts[id(short)] = CutLoop(kept, loop.times, settles=kept == to_settle)
        return short

    def _iterations_to_settle(self, loop: Loop) -> int | None:
        if loop.ranks is not None or loop.group is not None:
            return None
        steps = list(_run_by_all(loop.body))
        calls = [step for step in steps if isinstance(step, Communication | MonitoredBarrier)]
        waited = [call for call in calls if not isinstance(call, Communication) or call.wait]
        settings = Settings(self._whole.stack, self._whole.timeouts)
        on_nccl = settings.uses_nccl
        if any(drains(step, settings) for step in steps):
            waited = calls
        # On gloo, a call that is waited for follows those queued before it in its group.
        in_order = set() if on_nccl else {call.group for call in waited}
        if any(call not in waited and call.group not in in_order for call in calls):
            return None
        firm = {call.group for call in waited if isinstance(call, Collective | MonitoredBarrier)}
        if self._connects_all(firm):
            return _FEWEST_ITERATIONS
        # A delay spreads through these from neighbour to neighbour.
        loose = {
            call.group
            for call in waited
            if isinstance(call, Communication)
            and not (isinstance(call, Transfer) and isinstance(call.peer, int))
            and (not on_nccl or not slots_for(call) or _is_answered(call, waited))
        } - firm
        if self._connects_all(firm | loose):
            return 4 + 3 * sum(self._whole.layout(name).size for name in loose)
        return None

    def _connects_all(self, groups: set[str | None]) -> bool:
        size = self._whole.world_size
        tables = [member_table(self._whole.layout(name), size) for name in groups]
        lowest = np.arange(size)
        for members in tables * (len(tables) + 1):
            lowest[members] = lowest[members].min(axis=1, keepdims=True)
        return bool(tables) and not lowest.any()


def _run_by_all(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        if step.ranks is None and not isinstance(step, Loop):
            yield step
        elif step.ranks is None and isinstance(step, Loop) and step.times and not step.group:
            yield from _run_by_all(step.body)


def _is_answered(call: Communication, calls: Sequence[Step]) -> bool:
    """Whether it is a transfer in a group whose members receive from both sides."""
    receives = (step for step in calls if isinstance(step, Transfer) and step.op == "recv")
    peers = {step.peer for step in receives if step.group == call.group}
    return isinstance(call, Transfer) and peers >= {"next", "previous"}
