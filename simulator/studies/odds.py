"""The chance that a healthy job with random durations trips a timeout.

The job is rehearsed once, and then timed for thousands of draws at a time. Two things keep that
cheap. A long loop that holds all ranks together is cut to its first, a middle and its last
iteration, and the middle one stands for the rest. And half of the trials have one draw forced
far into its tail and are weighted down to match, so that a one-in-a-million wait is still seen.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hangsim.scenarios import Scenario, Settings, Step, Timeout, walk
from hangsim.scenarios.steps import Communication, Loop, MonitoredBarrier, Spread, Work

from ..c10d.group import member_table
from ..time.arrays import Floats, Ints, unique
from .rehearsal import (
    Joins,
    Leaves,
    Operation,
    Stretch,
    Syncs,
    Times,
    UsesKey,
    Works,
    rehearse,
    weight,
)

_KEPT_ITERATIONS = 3
_MOST_UNROLLED_STEPS = 5_000
_CELLS = 4e8
"""Ranks times operations times trials: a few seconds."""
_CELLS_AT_ONCE = 2_000_000
_TRIALS = (200, 160_000)
_FORCED_SHARE = 0.5
_FARTHEST_Z = 7.5


@dataclass(frozen=True)
class Odds:
    """How likely each timeout is to fire in a healthy run, at any value."""

    weights: Floats
    """Of each trial; they add up to 1."""
    longest: Mapping[tuple[Timeout, Stretch], Floats]
    """Each trial's longest wait under a timeout, in the iterations of one kind."""
    is_rough: bool
    """Whether a loop in which ranks can drift apart had to be cut short."""

    def of_tripping(self, values_s: Mapping[Timeout, float]) -> tuple[float, float]:
        """The chance that any of these timeouts fires at these values, and its 95% error bar."""
        tripped: defaultdict[Stretch, Floats] = defaultdict(lambda: np.zeros_like(self.weights))
        for (timeout, stretch), waits_s in self.longest.items():
            if timeout in values_s:
                tripped[stretch] = np.maximum(tripped[stretch], waits_s > values_s[timeout])
        log_survival, influence = 0.0, np.zeros_like(self.weights)
        for stretch, trips in tripped.items():
            chance = float(self.weights @ trips)
            if chance > 1 - 1e-9:
                return 1.0, 0.0
            log_survival += weight(stretch) * math.log1p(-chance)
            influence += weight(stretch) * self.weights * (trips - chance) / (1 - chance)
        error = 1.96 * math.exp(log_survival) * float(np.linalg.norm(influence))
        return abs(math.expm1(log_survival)), error

    def value_for(self, timeouts: Sequence[Timeout], chance: float) -> float:
        """The least common value at which these timeouts fire with at most this chance."""
        seen = (waits.max() for (timeout, _), waits in self.longest.items() if timeout in timeouts)
        low, high = 0.0, float(max(seen, default=0.0))
        for _ in range(24):
            middle = (low + high) / 2
            too_likely = self.of_tripping(dict.fromkeys(timeouts, middle))[0] > chance
            low, high = (middle, high) if too_likely else (low, middle)
        return high


def odds(scenario: Scenario, tick: Callable[[float], None] = lambda share: None) -> Odds:
    """`tick` hears what share of the trials is done."""
    cutter = _Cutter(scenario)
    short = scenario.model_copy(update={"program": cutter.cut(scenario.program, 1)})
    operations = rehearse(short, cutter.stands_for)
    size = scenario.world_size
    cells = sum(operation.ranks.size + 200 for operation in operations)
    trials = int(np.clip(_CELLS / cells, *_TRIALS))
    at_once = max(16, _CELLS_AT_ONCE // size)
    rng = np.random.default_rng(scenario.seed)
    batches = []
    for done in range(0, trials, at_once):
        batches.append(_Replay(operations, size, min(at_once, trials - done), rng))
        tick(min(1, (done + at_once) / trials))

    weights = np.concatenate([batch.weights for batch in batches])
    weights /= weights.sum()
    longest = {key: np.concatenate([b.longest[key] for b in batches]) for key in batches[0].longest}
    if limit := Settings(scenario.stack, scenario.timeouts).job:
        longest[limit, ()] = sum(_lengths(batches, weights), start=np.zeros_like(weights))
    return Odds(weights, longest, cutter.is_rough)


def _lengths(batches: list["_Replay"], weights: Floats) -> Iterator[Floats]:
    """The time spent in each kind of iteration, as a sum of so many independent ones varies."""
    for stretch in batches[0].elapsed:
        elapsed = np.concatenate([batch.elapsed[stretch] for batch in batches])
        mean = weights @ elapsed
        yield weight(stretch) * mean + math.sqrt(weight(stretch)) * (elapsed - mean)


class _Cutter:
    """Shortens a program's loops to the iterations that differ in kind."""

    def __init__(self, scenario: Scenario) -> None:
        self.stands_for: dict[int, int] = {}
        self.is_rough = False
        self._scenario = scenario

    def cut(self, steps: Sequence[Step], repeats: int) -> tuple[Step, ...]:
        return tuple(
            self._loop(step, repeats) if isinstance(step, Loop) else step for step in steps
        )

    def _loop(self, loop: Loop, repeats: int) -> Loop:
        all_at_once = tuple(
            step.model_copy(update={"takes": step.takes * loop.times})
            for step in loop.body
            if isinstance(step, Work) and isinstance(step.takes, float)
        )
        if len(all_at_once) == len(loop.body):
            return loop.model_copy(update={"times": 1, "body": all_at_once})
        times = loop.times
        if times > _KEPT_ITERATIONS and self._holds_all_together(loop):
            times = _KEPT_ITERATIONS
        elif times > (
            most := max(_KEPT_ITERATIONS, _MOST_UNROLLED_STEPS // repeats // len(loop.body))
        ):
            times, self.is_rough = most, True
        body = self.cut(loop.body, repeats * max(1, times))
        short = loop.model_copy(update={"times": times, "body": body})
        if times < loop.times:
            self.stands_for[id(short)] = loop.times - times + 1
        return short

    def _holds_all_together(self, loop: Loop) -> bool:
        scenario = self._scenario
        if loop.ranks is not None or loop.group is not None:
            return False
        calls = (s for _, s in walk(loop.body) if isinstance(s, Communication | MonitoredBarrier))
        groups = {call.group for call in calls if call.ranks is None}
        tables = [member_table(scenario.layout(name), scenario.world_size) for name in groups]
        lowest = np.arange(scenario.world_size)
        for members in tables * (len(tables) + 1):
            lowest[members] = lowest[members].min(axis=1, keepdims=True)
        return bool(tables) and not lowest.any()


class _Replay:
    """Times the operations for some trials at once."""

    def __init__(
        self, operations: list[Operation], size: int, trials: int, rng: np.random.Generator
    ) -> None:
        self.longest: defaultdict[tuple[Timeout, Stretch], Floats] = defaultdict(
            lambda: np.zeros(trials)
        )
        self.elapsed: defaultdict[Stretch, Floats] = defaultdict(lambda: np.zeros(trials))
        self._rng = rng
        self._clock: Times = np.zeros((size, trials), np.float32)
        self._device: Times = np.zeros((size, trials), np.float32)
        self._came: dict[Hashable, Times] = {}
        self._keys: dict[str, Times] = {}
        random = [op for op in operations if isinstance(op, Works) and isinstance(op.takes, Spread)]
        self._forced_at = rng.integers(max(1, len(random)), size=trials)
        self._forced_at[rng.random(trials) >= _FORCED_SHARE] = -1
        self._draws = 0
        self._ratio = np.zeros(trials)
        last_use = {op.meeting: op for op in operations if isinstance(op, Leaves)}
        for operation in operations:
            self._play(operation)
            if isinstance(operation, Leaves) and last_use[operation.meeting] is operation:
                del self._came[operation.meeting]
        self.weights: Floats = 1 / (
            1 - _FORCED_SHARE + _FORCED_SHARE * self._ratio / max(1, len(random))
        )
        self.elapsed[()] += self._clock.max(axis=0) - self._clock.mean(axis=0)
        del self._clock, self._device

    def _play(self, operation: Operation) -> None:
        ranks, trials = operation.ranks, self._clock.shape[1]
        now = self._clock[ranks]
        match operation:
            case Joins(meeting, shape, seats):
                if meeting not in self._came:
                    self._came[meeting] = np.full((*shape, trials), -np.inf, np.float32)
                self._came[meeting].reshape(-1, trials)[seats] = now
                return
            case Works(takes=takes):
                then = now + (self._draw(takes, ranks.size) if isinstance(takes, Spread) else takes)
            case Syncs():
                then = np.maximum(now, self._device[ranks])
            case UsesKey(key, timeout=None):
                self._keys[key] = np.minimum(self._keys.get(key, np.inf), now.min(axis=0))
                return
            case UsesKey(key):
                then = np.maximum(now, self._keys[key])
                self._note(operation, then - now)
            case Leaves():
                then = self._leave(operation)
                if operation.on_device:
                    self._device[ranks] = np.maximum(self._device[ranks], then)
                    return
        self.elapsed[operation.stretch] += (then - now).sum(axis=0) / len(self._clock)
        self._clock[ranks] = then

    def _leave(self, operation: Leaves) -> Times:
        came = self._came[operation.meeting]
        row, column = np.divmod(operation.seats, came.shape[1])
        rows: Ints = unique(row)
        ready = operation.needs(came if len(rows) == len(came) else came[rows])
        then: Times = ready[rows.searchsorted(row), column]
        then += operation.takes_s
        self._note(operation, then - came[row, column])
        return then

    def _note(self, operation: Leaves | UsesKey, waits_s: Times) -> None:
        if operation.timeout:
            longest = self.longest[operation.timeout, operation.stretch]
            np.maximum(longest, waits_s.max(axis=0), out=longest)

    def _draw(self, spread: Spread, ranks: int) -> Times:
        normal = self._rng.standard_normal((ranks, self._clock.shape[1]), np.float32)
        trials = np.flatnonzero(self._forced_at == self._draws)
        self._draws += 1
        forced = self._rng.integers(ranks, size=trials.size)
        normal[forced, trials] = self._rng.uniform(0, _FARTHEST_Z, trials.size)
        # How much likelier each value is when forced than by nature.
        ratio = np.exp(normal * normal / 2) * (normal > 0) * (math.sqrt(2 * math.pi) / _FARTHEST_Z)
        self._ratio += ratio.mean(axis=0)
        durations: Times = spread.median * np.exp(spread.sigma * normal)
        return durations
