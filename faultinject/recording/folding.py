"""Folds the repeats in a sequence of steps into loops, the inner ones first."""

import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hangsim.scenarios import RankSet

_LONGEST_BODY = 3000
#: Below this, sizes count as alike: pickled objects and counters vary a little between iterations.
_SMALL_BYTES = 4096


class StepShape(NamedTuple):
    """What two steps must share to be iterations of one."""

    op: str
    group: str | None = None
    #: The root or the peer.
    other: int | str | None = None
    wait: bool = True
    timeout_s: float | None = None
    key: str | None = None
    ranks: RankSet | None = None
    #: Where the call is matched by another step's, both must keep the very same size.
    exact_bytes: int | None = None
    is_uneven: bool = False
    #: A new group's, where it is not the job's.
    backend: str | None = None
    #: For a checkpoint: how many files a rank writes. Ranks that write others take other times.
    files: int = 0


@dataclass(frozen=True)
class Item:
    """A step, and the work that comes before it. If the step is work, that is all there is."""

    shape: StepShape
    size_bytes: int
    work_s: float
    #: The user's function in which the work was done.
    function: str | None
    #: A checkpoint's own time, and the user's function that saves it.
    takes_s: float = 0.0
    caller: str | None = None
    #: Calls that look alike are iterations of one only if one place in the script makes them.
    site: int = 0
    #: Those who do the work, where the step's own `ranks` do not say.
    workers: RankSet | None = None

    @property
    def kind(self) -> Hashable:
        size_bytes = 0 if self.shape.is_uneven else self.size_bytes
        return self.shape, self.site, max(size_bytes, _SMALL_BYTES).bit_length()


@dataclass(frozen=True)
class FoldedLoop:
    """A loop of the script's, such as its training loop, with one typical iteration."""

    times: int
    body: tuple["Item | FoldedLoop", ...]

    @property
    def kind(self) -> Hashable:
        return self.times, tuple(each.kind for each in self.body)


def fold(items: Sequence[Item]) -> list[Item | FoldedLoop]:
    steps: list[Item | FoldedLoop] = list(items)
    before = len(steps) + 1
    while len(steps) < before:
        before = len(steps)
        codes, period = _codes(steps), 1
        while period <= min(len(steps) // 2, _LONGEST_BODY):
            if repeats := _repeats(codes, period):
                steps = _folded(steps, period, repeats)
                codes = _codes(steps)
            period += 1
    return steps


def _codes(steps: Sequence[Item | FoldedLoop]) -> "np.ndarray[tuple[int, ...], np.dtype[np.int64]]":
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(step.kind, len(numbers)) for step in steps], np.int64)


def _repeats(
    codes: "np.ndarray[tuple[int, ...], np.dtype[np.int64]]", period: int
) -> list[tuple[int, int]]:
    """Where each run of the period starts, and how many iterations it has."""
    same = np.concatenate([[False], codes[period:] == codes[:-period], [False]])
    edges = np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2)
    found, free = [], 0
    for start, stop in edges[edges[:, 1] - edges[:, 0] >= period].tolist():
        end = stop + period
        times = (end - max(start, free)) // period
        # Two iterations of a short body are more often chance than a loop.
        if times > 2 or (times == 2 and period > 3):
            found.append((max(start, free), times))
            free = max(start, free) + times * period
    return found


def _folded(
    steps: list[Item | FoldedLoop], period: int, repeats: list[tuple[int, int]]
) -> list[Item | FoldedLoop]:
    folded: list[Item | FoldedLoop] = []
    done = 0
    for start, times in repeats:
        iterations = steps[start : start + times * period]
        body = tuple(_typical(iterations[at::period]) for at in range(period))
        folded += [*steps[done:start], FoldedLoop(times, body)]
        done = start + times * period
    return folded + steps[done:]


def _typical(iterations: Sequence[Item | FoldedLoop]) -> Item | FoldedLoop:
    if loops := [each for each in iterations if isinstance(each, FoldedLoop)]:
        columns = zip(*(loop.body for loop in loops), strict=True)
        return FoldedLoop(loops[0].times, tuple(map(_typical, columns)))
    items = [each for each in iterations if isinstance(each, Item)]
    functions = [item.function for item in items if item.function]
    return replace(
        items[0],
        size_bytes=max(item.size_bytes for item in items),
        work_s=statistics.fmean(item.work_s for item in items),
        function=statistics.mode(functions) if functions else None,
        takes_s=statistics.fmean(item.takes_s for item in items),
    )
