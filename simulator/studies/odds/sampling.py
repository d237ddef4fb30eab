"""Estimates the hazard of a segment by replaying it, in a way that cannot lose a rare step.

Every random step gets trials of its own. In those, its durations are forced in even strides from
the ordinary to far rarer than the whole run would see, and the trial is weighted to match.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from hangsim.scenarios import Timeout
from hangsim.scenarios.steps import Spread

from ...time.arrays import Floats, Ints, Mask
from .hazards import CERTAIN, NO_HAZARD, Hazard, hazard_of
from .laws import hazard_above, score_of
from .patterns import BarrierPattern, Times
from .rehearsal import Leaves, Move, UsesKey, Works
from .replay import Replay
from .segments import Segment
from .strata import Stratum

DEVIATIONS = 3.0
"""How many standard errors lie between an estimate and its bounds."""
_CELLS_AT_ONCE = 500_000
_CELLS_OF_A_MOVE = 10_000
"""What a move costs in each batch, whatever its size."""
_MOST_TRIALS = 100_000
_FEWEST_TRIALS_OF_A_STEP = (4, 24)
"""In a job of many steps and ranks, and where the work allows."""
_MOST_WEIGHED_CELLS = 2e7
_ENOUGH_TO_TELL = 12
"""Effective trials, below which a chance may be far too low."""
_CAUTION = 0.85
_SINGLE_PRECISION_S = 10_000


class Piece(NamedTuple):
    """A run of beats that stand for equally many iterations. The fields are those of `Beat`."""

    weight: int
    drift: float
    lead: float


class Sample:
    """Weighted trials of one segment.

    A piece's hazard is that of the first timeout firing there, so that one late rank is not
    counted in two iterations.
    """

    def __init__(
        self, segment: Segment, cells: float, seed: int, focus: Floats | None = None
    ) -> None:
        """`cells` is the work to spend. `focus` gives each stratum's share of most of it."""
        self.segment = segment
        self.pieces: list[Piece] = []
        self._rng = np.random.default_rng([seed, int(cells)])
        self._lay_out()
        size = len(segment.start_s)
        at_once = max(32, _CELLS_AT_ONCE // size)
        cost = sum(_cost(move) + _CELLS_OF_A_MOVE / at_once for move, _ in self._moves)
        self._counts = self._allot(cells / max(1.0, cost), focus)
        self._owner: Ints = np.repeat(np.arange(len(self._counts)), self._counts)
        trials = len(self._owner)
        self.longest_s: defaultdict[tuple[int, Timeout], Floats] = defaultdict(
            lambda: np.zeros(trials)
        )
        self.elapsed_s = np.zeros((len(self.pieces) + 1, trials))
        """In each piece on the average rank, and from there to the last rank's end."""
        self.weights = np.ones(trials)
        # Each stratum begins with a scout, which is far rarer than any run.
        self._scouts = np.cumsum(self._counts) - self._counts
        self._strides = strides = np.concatenate(
            [
                np.append(0, (np.arange(n) + self._rng.random(n)) / max(1, n))
                for n in self._counts - 1
            ]
        )
        for start in range(0, trials, at_once):
            self._play(slice(start, start + at_once), strides[start : start + at_once])
        self.weights /= self.weights.sum()

    def hazard(self, values_s: Mapping[Timeout, float]) -> Hazard:
        """Of having the segment once."""
        nearness = self._nearness(values_s)
        if not nearness:
            return NO_HAZARD
        low, best, high = self._estimate(nearness)
        if self.segment.drift > 1:
            # Ranks drift apart at most in proportion to the iterations.
            low = self._estimate(
                {n: x for n, x in nearness.items() if self.pieces[n].drift == 1}
            ).low
            high = self._estimate({n: x * self.pieces[n].drift for n, x in nearness.items()}).high
            if self.segment.is_bounded:
                # And no further than the buffers between them let them.
                leads = [piece.lead for piece in self.pieces]
                slack_s = 2 * float(leads @ (self.elapsed_s[:-1] @ self.weights))
                shorter, longer = (
                    self._estimate(self._nearness({t: s + more_s for t, s in values_s.items()}))
                    for more_s in (-slack_s, slack_s)
                )
                low, high = max(low, longer.low), min(high, shorter.high)
        return Hazard(0.0 if self.segment.errs_high else min(low, best), best, max(best, high))

    def blame(self, values_s: Mapping[Timeout, float]) -> Floats | None:
        """Each stratum's share of the doubt about the hazard."""
        if not self._strata:
            return None
        nearness = self._nearness(values_s)
        variances = np.bincount(self._owner, self._first_trips(nearness)[1] ** 2)
        doubt = np.sqrt((variances + (self._missed(nearness) / DEVIATIONS) ** 2) * self._counts)
        return doubt / doubt.sum() if doubt.any() else None

    def error_of(self, influence: Floats) -> float:
        """Neighbouring trials differ only by chance, so their differences show the variance."""
        return math.sqrt((np.diff(influence) ** 2).sum() / 2)

    def _lay_out(self) -> None:
        numbered = []
        strata: dict[tuple[int, int], Stratum] = {}
        self._strata_of: dict[Move, list[int]] = {}
        for kind, beats in groupby(self.segment.beats, lambda b: Piece(b.weight, b.drift, b.lead)):
            numbered += [(n, move, len(self.pieces)) for beat in beats for n, move in beat.moves]
            self.pieces.append(kind)
        self._moves = [(move, piece) for _, move, piece in sorted(numbered, key=lambda n: n[0])]
        for move, piece in self._moves:
            if isinstance(move, Works) and isinstance(move.takes, Spread):
                # A late rank in one iteration can trip the next, which may stand for more.
                runs = max(each.weight for each in self.pieces[piece : piece + 2])
                key = move.visit[-1], self.pieces[piece].weight
                strata.setdefault(key, Stratum(move.takes, runs * self.segment.count)).add(move)
        self._strata = [(each, kind) for each in strata.values() for kind in each.forcings]
        for number, (stratum, _) in enumerate(self._strata):
            for move in stratum.offsets:
                self._strata_of.setdefault(move, []).append(number)

    def _allot(self, trials: float, focus: Floats | None) -> Ints:
        if not self._strata:
            return np.ones(1, np.int64)
        reach = np.array([stratum.reach_s * kind.share for stratum, kind in self._strata])
        shares = reach / reach.sum()
        if focus is not None:
            shares = 0.3 * shares + 0.7 * focus
        trials = min(trials, _MOST_TRIALS, _MOST_WEIGHED_CELLS / len(self.pieces))
        fewest = np.clip(trials / 2 / len(shares), *_FEWEST_TRIALS_OF_A_STEP)
        spare = max(0, trials - fewest * len(shares))
        counts: Ints = (fewest + shares * spare).astype(np.int64)
        return counts

    def _play(self, batch: slice, strides: Floats) -> None:
        rng, owner, trials = self._rng, self._owner[batch], len(strides)
        spans = owner.searchsorted(np.arange(len(self._strata) + 1)).tolist()
        forcings = [
            kind(stratum, slice(*spans[n : n + 2]), strides, rng)
            for n, (stratum, kind) in enumerate(self._strata)
        ]

        def draw(works: Works) -> Times:
            own = [forcings[number] for number in self._strata_of[works]]
            scores = rng.standard_normal((works.ranks.size, trials), np.float32)
            for forcing in own:
                forcing.force(works, scores)
            for forcing in own:
                forcing.note(scores)
            spread = own[0].stratum.spread
            durations: Times = spread.median * np.exp(spread.sigma * scores)
            return durations

        start: Times = np.repeat(self.segment.start_s.astype(self._precision())[:, None], trials, 1)
        replay = Replay([move for move, _ in self._moves], start, draw)
        is_cut = len(self.pieces) > 1
        for move, piece in self._moves:
            before = replay.clock[move.ranks] if is_cut else None
            waits_s = replay.play(move)
            if before is not None:
                gained = (replay.clock[move.ranks] - before).sum(axis=0, dtype=np.float64)
                self.elapsed_s[piece, batch] += gained / len(start)
            if waits_s is not None and isinstance(move, Leaves | UsesKey) and move.timeout:
                so_far = self.longest_s[piece, move.timeout][batch]
                np.maximum(so_far, waits_s, out=so_far)
        self.elapsed_s[-1, batch] = replay.end - self.elapsed_s[:-1, batch].sum(axis=0)
        if self._strata:
            self.weights[batch] = 1 / ((self._counts - 1) @ [each.boost for each in forcings])

    def _precision(self) -> type:
        takes = {move.visit: move.takes for move, _ in self._moves if isinstance(move, Works)}
        total_s = sum(each.median if isinstance(each, Spread) else each for each in takes.values())
        return np.float32 if self._strata and total_s < _SINGLE_PRECISION_S else np.float64

    def _nearness(self, values_s: Mapping[Timeout, float]) -> dict[int, Floats]:
        """For each piece in order, the greatest share of its timeout that a wait takes."""
        found: dict[int, Floats] = {}
        for (piece, timeout), waits_s in self.longest_s.items():
            if timeout in values_s:
                share = waits_s / max(values_s[timeout], 1e-9)
                found[piece] = np.maximum(found[piece], share) if piece in found else share
        return dict(sorted(found.items()))

    def _estimate(self, nearness: dict[int, Floats]) -> Hazard:
        best, influence = self._first_trips(nearness)
        if not self._strata:
            return Hazard(best, best, best)
        if best >= CERTAIN and not influence.any():
            return Hazard(math.log(len(self.weights) / 4), best, best)
        error = DEVIATIONS * self.error_of(influence)
        unseen = sum(
            weight * self._unseen(np.max([nearness[n] for n in same], axis=0))
            for weight, same in _by_weight(nearness, self.pieces).items()
        )
        return Hazard(
            max(0.0, best - error),
            best,
            best + error + unseen + float(self._missed(nearness).sum()),
        )

    def _missed(self, nearness: dict[int, Floats]) -> Floats:
        """For each stratum, the hazard that may lie between its scout and its rarest trial."""
        weights = np.zeros(len(self._strata))
        for piece, shares in nearness.items():
            only_scout = (shares[self._scouts] > 1) & (shares[self._scouts + 1] <= 1)
            weights = np.maximum(weights, only_scout * float(self.pieces[piece].weight))
        missed: Floats = weights * self._rarest
        return missed

    @cached_property
    def _rarest(self) -> Floats:
        strides = self._strides[self._scouts + 1, None]
        pairs = zip(self._strata, strides, strict=True)
        return np.concatenate([stratum.hazards_at(stride) for (stratum, _), stride in pairs])

    def _first_trips(self, nearness: dict[int, Floats]) -> tuple[float, Floats]:
        """The hazard, and how much each trial sways it."""
        total, influence = 0.0, np.zeros_like(self.weights)
        alive = self.weights
        for piece, shares in nearness.items():
            trips: Mask = shares > 1
            if not trips.any():
                continue
            weight, reached, escaped = self.pieces[piece].weight, alive.sum(), alive[~trips].sum()
            if not escaped:
                return CERTAIN, np.zeros_like(influence)
            chance = alive[trips].sum() / reached
            total += weight * hazard_of(chance)
            influence += weight * alive * (trips - chance) / escaped
            alive = alive * ~trips
        return total, influence

    def _unseen(self, shares: Floats) -> float:
        """What may lie beyond the longest waits of which there were enough trials to tell.

        Many durations that are each a little long make a tail that no one of them does. It is
        taken to be log-normal, and somewhat wider than where it can last be seen.
        """
        order = np.argsort(-shares)
        shares, weights = shares[order], self.weights[order]
        tail = np.cumsum(weights)
        is_thin = tail**2 < _ENOUGH_TO_TELL * np.cumsum(weights**2)
        edge = min(int(np.flatnonzero(is_thin)[-1]) + 1, len(shares) - 1)
        if shares[edge] > 1 and not is_thin[: np.count_nonzero(shares > 1)][-1]:
            return 0.0
        if shares[edge] >= 1:
            return float(tail[edge])
        inner = min(
            int(tail.searchsorted(min(10 * tail[edge], math.sqrt(tail[edge])))), len(shares) - 1
        )
        if not 0 < shares[inner] < shares[edge]:
            return float(tail[edge]) if shares[inner] < shares[edge] else 0.0
        near, far = score_of(-np.log1p(-np.minimum(tail[[inner, edge]], 0.999)))
        slope = _CAUTION * (far - near) / math.log(shares[edge] / shares[inner])
        return 2 * float(hazard_above(np.array([far - slope * math.log(shares[edge])]))[0])


def _by_weight(nearness: dict[int, Floats], pieces: list[Piece]) -> dict[int, list[int]]:
    alike: dict[int, list[int]] = {}
    for piece in nearness:
        alike.setdefault(pieces[piece].weight, []).append(piece)
    return alike


def _cost(move: Move) -> float:
    if isinstance(move, Leaves) and isinstance(move.pattern, BarrierPattern):
        return move.ranks.size * (1 + math.log2(move.ranks.size))
    is_random = isinstance(move, Works) and isinstance(move.takes, Spread)
    return move.ranks.size * (4 if is_random else 1) + 4
