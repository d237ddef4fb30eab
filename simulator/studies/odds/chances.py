"""The chance that a healthy job with random durations trips a timeout.

The job is rehearsed once, with its loops cut short, and split into independent segments. The
waits of a segment are integrated where its groups nest, and sampled where they do not. Every
chance comes with bounds, and more work is spent only on one whose bounds are too far apart.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from hangsim.scenarios import Scenario, Settings, Timeout, walk
from hangsim.scenarios.steps import Checkpoint, Spread

from .hazards import NO_HAZARD, Hazard, When, integrated, longest_s
from .lengths import RunLength
from .rehearsal import Leaves, Rehearsal, UsesKey, Works
from .sampling import Sample
from .segments import Segment, segments_of
from .shortening import Shortened
from .silences import Silences

_MOST_UNROLLED_STEPS = 5_000
_FIRST_CELLS = 1e8
"""Ranks times moves times trials, over all segments: some tenths of a second."""
_CELLS_OF_A_SECOND_LOOK = 6e8
_SECOND_LOOKS = 3
_NEGLIGIBLE = 1e-6
_CLOSE = 1.04

Bound = Literal["low", "best", "high"]


class Chance(NamedTuple):
    """A chance, and the bounds between which it lies."""

    low: float
    best: float
    high: float

    @property
    def error(self) -> float:
        return max(self.high - self.best, self.best - self.low)

    @property
    def is_known(self) -> bool:
        """Whether `best` is within a point, or a tenth, of every value between the bounds."""
        return all(abs(self.best - end) <= max(0.01, end / 10) for end in (self.low, self.high))

    @property
    def is_sharp(self) -> bool:
        """Whether even a small one is known well enough to be set against a threshold."""
        return self.is_known and self.high <= 1.5 * self.low


class Odds:
    """How likely each timeout is to fire in a healthy run, at any value."""

    def __init__(self, scenario: Scenario, silences: Silences) -> None:
        self._scenario = scenario
        self._silences = silences
        self._limit = Settings(scenario.stack, scenario.timeouts).job
        self._second_looks = _SECOND_LOOKS
        self._study(shortest := Shortened(scenario, 0))
        self.rehearsed = shortest.scenario
        """The job with its loops cut short."""
        self._is_unrolled = False
        if any(segment.drift > 1 and segment.gaps is None for segment in self._segments):
            self._unroll()

    def of_tripping(
        self, values_s: Mapping[Timeout, float], thresholds: Sequence[float] = ()
    ) -> Chance:
        """The chance that any of these timeouts fires at these values.

        `thresholds` are chances that it should be told from, even if they are within a point.
        """
        values_s = self._with_lags(values_s)
        while True:
            chance = self._chance(values_s)
            is_clear = chance.is_sharp or not any(chance.low < n <= chance.high for n in thresholds)
            if (chance.is_known and is_clear) or not self._look_closer(values_s):
                return chance

    def hazards(
        self, values_s: Mapping[Timeout, float], training_from: int
    ) -> Iterator[tuple[When, Hazard]]:
        """How many times these timeouts fire in one run, as far as is known already.

        `training_from` is the place in `program` at which start-up ends.
        """
        values_s = self._with_lags(values_s)
        yield from self._silences.hazards(values_s)
        steps = list(walk(self.rehearsed.program))
        first = next(n for n, (path, _) in enumerate(steps) if path[1] == training_from)
        saves = {n for n, (_, step) in enumerate(steps) if isinstance(step, Checkpoint)}
        for segment in self._segments:
            hazard, beats = self._hazard(segment, values_s), segment.beats
            works = [move for beat in beats for _, move in beat.moves if isinstance(move, Works)]
            random = {move.visit[-1] for move in works if isinstance(move.takes, Spread)}
            if beats and beats[0].visit[0] < first and all(beat.weight == 1 for beat in beats):
                yield "start", hazard
            elif random <= saves and any(move.visit[-1] in saves for move in works):
                yield "checkpoint", hazard
            else:
                yield "training", hazard
                if any(move.visit[0] < first and move.takes for move in works):
                    # Ranks are never all together after start-up, so its share cannot be told.
                    yield "start", Hazard(0.0, 0.0, hazard.high)

    @property
    def mean_length_s(self) -> float:
        return self._run_length().mean_s

    def wait_exceeded(self, timeouts: Sequence[Timeout], chance: float, bound: Bound) -> float:
        """The wait under these timeouts that a run exceeds with this chance."""

        def is_exceeded(wait_s: float) -> bool:
            return bool(getattr(self._chance(dict.fromkeys(timeouts, wait_s)), bound) > chance)

        low, high = 1e-6, 2 * max(self._longest_s(timeouts), default=0.0)
        if high <= low or not is_exceeded(low):
            return 0.0
        while is_exceeded(high) and high < 1e12:
            low, high = high, 10 * high
        while high > low * 1.0005:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if is_exceeded(middle) else (low, middle)
        return low

    def _with_lags(self, values_s: Mapping[Timeout, float]) -> dict[Timeout, float]:
        return {t: value_s + self._lags_s.get(t, 0.0) for t, value_s in values_s.items()}

    def _study(self, short: Shortened) -> None:
        rehearsal = Rehearsal(short.scenario)
        self._cuts, self._lags_s = short.cuts, rehearsal.lags_s
        self._segments = segments_of(rehearsal.moves, short.cuts, self._scenario.world_size)
        self._timeouts = {segment: _timeouts_in(segment) for segment in self._segments}
        self._samples: dict[Segment, Sample] = {}
        self._seen_closely: set[Segment] = set()
        self._length: RunLength | None = None

    def _unroll(self) -> bool:
        """Rehearses more of the loops in which ranks drift apart. False if there is no more."""
        if self._is_unrolled:
            return False
        self._is_unrolled = True
        longer = Shortened(self._scenario, _MOST_UNROLLED_STEPS)
        if is_longer := longer.cuts != self._cuts:
            self._study(longer)
        return is_longer

    def _look_closer(self, values_s: Mapping[Timeout, float]) -> bool:
        """Spends more on the segment that is most in doubt. False if nothing would help."""

        def doubt(segment: Segment) -> float:
            hazard = self._hazard(segment, values_s)
            if self._limit in values_s and segment.length is None:
                return hazard.high - hazard.low + segment.count
            return hazard.high - hazard.low

        worst = max(self._segments, key=doubt)
        if doubt(worst) < sum(h.high - h.low for _, h in self._silences.hazards(values_s)):
            return False
        if worst.drift > 1 and self._unroll():
            return True
        if not worst.is_bounded:
            return False
        if worst in self._seen_closely or worst not in self._samples or not self._second_looks:
            return False
        self._seen_closely.add(worst)
        self._second_looks -= 1
        focus = self._samples[worst].blame(values_s)
        self._samples[worst] = Sample(worst, _CELLS_OF_A_SECOND_LOOK, self._scenario.seed, focus)
        self._length = None
        return True

    def _chance(self, values_s: Mapping[Timeout, float]) -> Chance:
        total = NO_HAZARD
        for _, hazard in self._silences.hazards(values_s):
            total = total.plus(hazard)
        for segment in self._segments:
            total = total.plus(self._hazard(segment, values_s))
        if self._limit and self._limit in values_s:
            # The runs that wait too long may be the very ones that take too long.
            over = self._run_length().hazard(values_s[self._limit])
            total = total.plus(over)._replace(low=max(total.low, over.low))
        return Chance(*(abs(math.expm1(-hazard)) for hazard in total))

    def _hazard(self, segment: Segment, values_s: Mapping[Timeout, float]) -> Hazard:
        if self._timeouts[segment].isdisjoint(values_s):
            return NO_HAZARD
        if segment.gaps is None:
            return self._sample(segment).hazard(values_s).times(segment.count)
        bounds = integrated(segment.gaps, values_s).times(segment.count)
        if bounds.high <= _CLOSE * bounds.low + _NEGLIGIBLE or bounds.low > 10:
            return bounds
        sampled = self._sample(segment).hazard(values_s).times(segment.count)
        if segment.drift > 1:
            sampled = sampled._replace(best=max(sampled.best, bounds.best * bool(bounds.low)))
            sampled = sampled._replace(high=max(sampled.high, sampled.best))
        return sampled.within(bounds)

    def _sample(self, segment: Segment) -> Sample:
        if segment not in self._samples:
            cells = _FIRST_CELLS / len(self._segments)
            self._samples[segment] = Sample(segment, cells, self._scenario.seed)
        return self._samples[segment]

    def _run_length(self) -> RunLength:
        if self._length is None:
            self._length = RunLength(self._segments, self._sample)
        return self._length

    def _longest_s(self, timeouts: Sequence[Timeout]) -> Iterator[float]:
        if any(timeout in self._scenario.monitor_timeouts for timeout in timeouts):
            yield self._silences.longest_s
        if self._limit in timeouts:
            yield self._run_length().longest_s
        for segment in self._segments:
            if segment.gaps is not None:
                yield from (longest_s(gap) for gap in segment.gaps if gap.timeout in timeouts)
            elif not self._timeouts[segment].isdisjoint(timeouts):
                waits = self._sample(segment).longest_s.items()
                yield from (float(waits_s.max()) for (_, t), waits_s in waits if t in timeouts)


def _timeouts_in(segment: Segment) -> set[Timeout]:
    moves = (move for beat in segment.beats for _, move in beat.moves)
    return {move.timeout for move in moves if isinstance(move, Leaves | UsesKey) and move.timeout}
