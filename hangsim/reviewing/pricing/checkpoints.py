"""The checkpoint interval that costs least, and what writing in the background would save."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from hangsim.scenarios import Scenario, Step, format_duration, walk
from hangsim.scenarios.errors import Path, dotted
from hangsim.scenarios.steps import Checkpoint, Loop

from ..lines import background_lines, interval_line
from ..pace import Pace
from ..prices import about
from ..result import Fix, Price
from .pricer import Estimate

_CURVE_POINTS = 41
_WORTH_CHANGING = 1.1


class Intervals:
    """A job's checkpoints, at other intervals."""

    def __init__(self, scenario: Scenario, pace: Pace, estimate: Estimate) -> None:
        self._scenario = scenario
        self._pace = pace
        self._estimate = estimate
        self._steps = dict(walk(scenario.program))
        looped = [stop for stop in pace.saves if stop.visits > 1]
        self._save = looped[0] if len(looped) == 1 else None
        """The one checkpoint in a loop. With several, it is not clear which to move."""

    @cached_property
    def best_s(self) -> float | None:
        """None if there is no checkpoint, whose cost it depends on."""
        if not self._pace.saves:
            return None
        shortest_s = self._pace.training_s / self._passes
        return self._estimate.likeliest.best_interval_s(shortest_s, self._pace.training_s)

    def curve(self) -> list[Price]:
        if self.best_s is None:
            return []
        marked = (self._pace.interval_s, self.best_s)
        values_s = np.geomspace(min(marked) / 4, max(marked) * 4, _CURVE_POINTS).tolist()
        return [self._estimate.changed(interval_s=s).at(s) for s in sorted({*values_s, *marked})]

    def fixes(self) -> Iterator[tuple[Fix, Estimate]]:
        yield from self._best_interval()
        yield from self._in_background()

    @cached_property
    def _passes(self) -> int:
        """Of the loop whose pass is the finest step at which the job could save."""
        if self._save is None:
            return max(1, *(stop.visits for stop in self._pace.saves))
        return self._save.visits * (self._inner[1].times if self._inner else 1)

    @cached_property
    def _inner(self) -> tuple[Path, Loop] | None:
        """The loop beside the checkpoint that takes most of the time between two."""
        assert self._save
        body, pace = self._save.path[:-1], self._pace

        def spent_s(path: Path) -> float:
            return sum(pace.spent_s(stop) for stop in pace.steps if stop.path[: len(path)] == path)

        beside = ((path, step) for path, step in self._steps.items() if path[:-1] == body)
        loops = ((path, step) for path, step in beside if isinstance(step, Loop))
        return next((each for each in loops if 2 * spent_s(each[0]) > spent_s(body)), None)

    def _best_interval(self) -> Iterator[tuple[Fix, Estimate]]:
        if self._save is None or self.best_s is None:
            return
        now_s, outer_path = self._pace.interval_s, self._save.path[:-2]
        outer = self._steps[outer_path]
        assert isinstance(outer, Loop)
        now = self._inner[1].times if self._inner else 1
        two_figures = float(f"{now * self.best_s / now_s:.2g}")
        steps = min(max(1, round(two_figures)), now * outer.times)
        if max(steps, now) < _WORTH_CHANGING * min(steps, now):
            return
        overrides: dict[str, Any] = {
            f"{dotted(outer_path)}.times": round(now * outer.times / steps)
        }
        if self._inner:
            overrides[f"{dotted(self._inner[0])}.times"] = steps
        else:
            rest = [_plain(step) for step in outer.body if step is not self._save.step]
            inner = {"op": "loop", "times": steps, "body": rest}
            overrides[f"{dotted(outer_path)}.body"] = [inner, _plain(self._save.step)]
        then_s = now_s * steps / now
        after = self._estimate.changed(interval_s=then_s)
        lost = [
            f"{e.redone_work + e.checkpoints:.1%}" for e in (after.losses, self._estimate.losses)
        ]
        fix = Fix(
            title=f"Checkpoint every {about(then_s)}, not {about(now_s)}",
            lines=[interval_line(self._scenario, steps, now)],
            overrides=overrides,
            outcome=f"Checkpoints and work done again take {lost[0]} of the time, not {lost[1]}.",
            simulated=False,
        )
        yield fix, after

    def _in_background(self) -> Iterator[tuple[Fix, Estimate]]:
        pace, save = self._pace, self._save
        if not (save and isinstance(save.step, Checkpoint)) or save.step.is_async:
            return
        after = self._estimate.changed(pause_s=0.0, write_s=pace.pause_s)
        fix = Fix(
            title="Write checkpoints in the background",
            lines=background_lines(self._scenario),
            overrides={f"{dotted(save.path)}.async": "true"},
            outcome=(
                f"Training no longer stops for {format_duration(pace.pause_s)}. The copy to host "
                "memory still stops it, and is not counted: add that as a work step."
            ),
            simulated=False,
        )
        yield fix, after


def _plain(step: Step) -> dict[str, Any]:
    return step.model_dump(mode="json", exclude_defaults=True)
