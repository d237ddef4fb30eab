"""Splits a rehearsal at the moments when all ranks are together. The parts are independent."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from hangsim.scenarios import Timeout

from ...c10d.streams import LAUNCH_QUEUE
from ...time.arrays import Floats, Ints, unique
from .arrivals import Arrival, Crowd
from .lineage import Gathering, Lineage, TangledError
from .patterns import Hub, Pattern, RingPattern
from .rehearsal import Joins, Leaves, Move, Occasion, Syncs, UsesKey, Visit, Works
from .replay import waits_in
from .shortening import CutLoop

_FOR_THE_FIRST = Hub(0, centre_waits=False, others_wait=True)


class Gap(NamedTuple):
    """The longest wait in one group's meeting: from the earliest of a crowd to its latest."""

    timeout: Timeout
    crowd: Crowd
    awaited: Arrival | None
    """The one whom the crowd waits for, if it does not wait for itself."""
    added_s: float
    patience: float
    is_exact: bool
    """If not, the wait is at most this long."""
    width: int
    """Meetings of groups of one size depend on different durations, and so are independent."""


@dataclass(eq=False)
class Beat:
    """All that is done in one visit to a step."""

    visit: Visit
    moves: list[tuple[int, Move]]
    """Each with its place in the rehearsal."""
    weight: int = 1
    """How many iterations it stands for, of loops that lie within its segment."""
    drift: float = 1.0
    """How many times longer than rehearsed the ranks have had to drift apart."""
    lead: float = 0.0
    """How many of the visits that it stands for may come to lie between two ranks."""


@dataclass(eq=False)
class Segment:
    """From one moment at which all ranks are together to the next."""

    start_s: Floats
    count: int = 1
    """How often a run has it."""
    beats: list[Beat] = field(default_factory=list)
    gaps: Counter[Gap] | None = field(default_factory=Counter)
    """None if its waits cannot all be put so."""
    length: Arrival | None = None
    errs_high: bool = False
    """Whether a replay may find longer waits than there are."""

    @property
    def drift(self) -> float:
        return self.beats[-1].drift if self.beats else 1.0

    @property
    def is_bounded(self) -> bool:
        """Whether there is a limit to how far its ranks drift apart."""
        return all(math.isfinite(beat.lead) for beat in self.beats)

    @property
    def signature(self) -> Hashable:
        """The same for segments that differ only in their iteration."""
        leaving = (
            frozenset((d.occasion[0], d.timeout) for _, d in beat.moves if isinstance(d, Leaves))
            for beat in self.beats
        )
        steps = ((beat.visit[-1], beat.weight, beat.drift) for beat in self.beats)
        return self.start_s.round(6).tobytes(), tuple(steps), tuple(leaving)


def segments_of(moves: Sequence[Move], cuts: Mapping[int, CutLoop], size: int) -> list[Segment]:
    """Those that are alike are given once."""
    in_order = sorted(enumerate(moves), key=lambda each: each[1].visit)
    beats = [Beat(at, list(same)) for at, same in groupby(in_order, lambda each: each[1].visit)]
    splitter = _Splitter(cuts, size)
    splitter.follow(beats, depth=0)
    alike: dict[Hashable, Segment] = {}
    for segment in splitter.finish():
        if (first := alike.setdefault(segment.signature, segment)) is not segment:
            first.count += segment.count
    return list(alike.values())


class _Splitter:
    """Goes through a rehearsal in the order of the program."""

    def __init__(self, cuts: Mapping[int, CutLoop], size: int) -> None:
        self._cuts = cuts
        self._size = size
        self._closed: list[Segment] = []
        self._unmatched: dict[Occasion, Ints] = {}
        """For each meeting that is under way, how many of each group have come."""
        self._unsynced = np.zeros(size, np.int64)
        self._keys_known: set[str] = set()
        self._begin(np.zeros(size))

    def follow(self, beats: list[Beat], depth: int) -> None:
        for place, grouped in groupby(beats, lambda beat: beat.visit[depth : depth + 2]):
            same = list(grouped)
            cut = self._cuts.get(place[0])
            if len(place) == 1:
                self._take(same[0])
            elif cut and place[1] == cut.kept - 1:
                self._stand_in(same, depth + 2, cut)
            else:
                self.follow(same, depth + 2)

    def finish(self) -> list[Segment]:
        everyone = np.arange(self._size)[None]
        try:
            if self._open.gaps is not None:
                self._lineage.unite(everyone, self._lineage.gather(everyone))
        except TangledError:
            self._open.gaps = None
        self._close()
        return self._closed

    def _stand_in(self, beats: list[Beat], depth: int, cut: CutLoop) -> None:
        """Follows a loop's last iteration, and counts it for all that were left out."""
        segment, closed = self._open, len(self._closed)
        lineage, gaps = self._lineage.copy(), Counter(segment.gaps)
        self.follow(beats, depth)
        for repeated in self._closed[closed:]:
            repeated.count *= cut.stands_for
        if self._open is not segment:
            return
        drift = cut.times / cut.kept if cut.lead else 1.0
        for beat in beats:
            beat.lead += cut.lead * beat.weight
            beat.weight *= cut.stands_for
            beat.drift *= drift
        if segment.gaps is not None:
            for gap, count in (segment.gaps - gaps).items():
                segment.gaps[gap] += count * (cut.stands_for - 1)
            try:
                self._lineage.repeat(lineage, cut.stands_for - 1)
            except TangledError:
                segment.gaps = None

    def _begin(self, start_s: Floats) -> None:
        self._open = Segment(start_s)
        self._lineage = Lineage(start_s)

    def _close(self) -> None:
        segment, fixed_s = self._open, self._lineage.fixed_s
        if segment.gaps is not None:
            segment.length = Arrival(float(fixed_s.max()), self._lineage.shared_by_all)
        segment.errs_high |= self._races_for_a_key()
        self._closed.append(segment)
        self._begin(np.zeros(self._size) if segment.gaps is None else fixed_s - fixed_s.max())

    def _take(self, beat: Beat) -> None:
        segment, moves = self._open, [move for _, move in beat.moves]
        beat.drift = segment.drift
        segment.beats.append(beat)
        meetings: dict[Occasion, tuple[list[Joins], list[Leaves]]] = {}
        was_quiet = not self._unsynced.any()
        for move in moves:
            if isinstance(move, Joins):
                meetings.setdefault(move.occasion, ([], []))[0].append(move)
                self._match(move)
            elif isinstance(move, Leaves):
                meetings[move.occasion][1].append(move)
                self._unsynced[move.ranks] += not move.blocks
                segment.errs_high |= not move.is_watched
            elif isinstance(move, Syncs):
                self._unsynced[move.ranks] = 0
            elif isinstance(move, Works):
                self._lineage.work(move.ranks, move.takes)
        segment.errs_high |= bool(self._unsynced.max() >= LAUNCH_QUEUE)
        if self._unmatched or self._unsynced.any() or any(map(self._may_wait_for_key, moves)):
            segment.gaps = None
        is_together = False
        if segment.gaps is not None:
            try:
                is_together = self._meet(list(meetings.values()), segment.gaps)
            except TangledError:
                segment.gaps = None
        if segment.gaps is None and meetings:
            joins, leaves = list(meetings.values())[-1]
            is_for_all = joins[0].members.shape[1] == self._size and leaves[0].pattern.holds_all
            is_together = is_for_all and was_quiet and not self._unsynced.any()
        if is_together and not self._unmatched:
            self._keys_known |= {use.key for use in self._key_uses() if use.timeout is None}
            self._close()

    def _match(self, joins: Joins) -> None:
        rows, width = joins.members.shape
        come = self._unmatched.pop(joins.occasion, 0) + np.bincount(
            joins.seats // width, minlength=rows
        )
        if (come % width).any():
            self._unmatched[joins.occasion] = come

    def _may_wait_for_key(self, move: Move) -> bool:
        return isinstance(move, UsesKey) and bool(move.timeout) and move.key not in self._keys_known

    def _key_uses(self) -> list[UsesKey]:
        """In the order of the rehearsal."""
        moves = (each for beat in self._open.beats for each in beat.moves)
        uses = {number: move for number, move in moves if isinstance(move, UsesKey)}
        return [uses[number] for number in sorted(uses)]

    def _races_for_a_key(self) -> bool:
        """Whether a rank that set a key too late in the rehearsal could be first in another run."""
        knows: dict[str, set[int]] = {}
        awaited: set[str] = set()
        for use in self._key_uses():
            ranks, known = set(use.ranks.tolist()), knows.setdefault(use.key, set())
            if use.timeout:
                awaited.add(use.key)
            elif use.key in awaited and not ranks <= known:
                return True
            known |= ranks
        return False

    def _meet(self, meetings: list[tuple[list[Joins], list[Leaves]]], gaps: Counter[Gap]) -> bool:
        """Notes the waits in one step's meetings. Returns whether they brought all together."""
        lineage, is_together = self._lineage, False
        pending: Ints | None = None
        """Members who have waited for their first, which the lineage cannot show."""
        for joins, leaves in meetings:
            table, pattern = joins[0].members, leaves[0].pattern
            rows = unique(np.concatenate([each.seats for each in joins]) // table.shape[1])
            members, takes_s = table[rows], leaves[0].takes_s[rows]
            if pattern.slots or not (pending is None or np.array_equal(pending, members)):
                raise TangledError
            if not lineage.differs_within(members):
                gaps.update(self._meet_at_fixed_times(members, rows, leaves))
                is_together |= pattern.holds_all and members.shape[1] == self._size
                continue
            if not (pattern.holds_all or pattern == _FOR_THE_FIRST):
                raise TangledError
            as_one = len(rows) > 1 and lineage.is_as_one_meeting(members)
            whole = members.reshape(1, -1) if as_one else members
            gatherings = lineage.gather(whole)
            is_plain = pending is None and all(each.is_watched for each in leaves)
            for gathering in gatherings:
                of_rows_s = takes_s.max(keepdims=True) if as_one else takes_s[gathering.rows]
                for gap, count in _gaps(gathering, leaves, of_rows_s, whole.shape[1]):
                    is_exact = gap.is_exact and is_plain and (pattern == Pattern() or not as_one)
                    awaited = gap.awaited if is_exact else None
                    crowd = gap.crowd if is_exact else gathering.crowd
                    gaps[gap._replace(is_exact=is_exact, awaited=awaited, crowd=crowd)] += count
            pending = None if pattern.holds_all else members
            if pattern.holds_all:
                lineage.unite(whole, gatherings)
                lineage.fixed_s[members] += takes_s[:, None]
                is_together |= whole.shape[1] == self._size
        if pending is not None:
            raise TangledError
        return is_together

    def _meet_at_fixed_times(self, members: Ints, rows: Ints, leaves: list[Leaves]) -> list[Gap]:
        came = self._lineage.fixed_s[members][:, :, None]
        pattern, takes_s = leaves[0].pattern, leaves[0].takes_s[rows, None, None]
        left = pattern.leave(came, np.full_like(came, -np.inf), takes_s)
        self._lineage.fixed_s[members] = left[:, :, 0]
        waits_s = waits_in(pattern, came, came, left, takes_s)
        found = []
        for each in leaves:
            row, column = np.divmod(each.seats, members.shape[1])
            wait_s = round(float(waits_s[rows.searchsorted(row), column].max()) + each.charged_s, 6)
            if each.timeout:
                found.append(Gap(each.timeout, (), None, wait_s, each.patience, each.is_watched, 0))
        return found


def _gaps(
    gathering: Gathering, leaves: list[Leaves], takes_s: Floats, width: int
) -> Iterator[tuple[Gap, int]]:
    """Each with the number of groups that have it."""
    pattern, crowd, awaited = leaves[0].pattern, gathering.crowd, None
    limits = dict.fromkeys((each.timeout, each.patience, each.charged_s) for each in leaves)
    is_exact = pattern == Pattern()
    if pattern.holds_all and not is_exact:
        # On gloo, the transfer is a wait of its own, and only a pair has no waits in between.
        for timeout, patience, _ in () if isinstance(pattern, RingPattern) else limits:
            if timeout:
                yield Gap(timeout, (), None, float(takes_s.max()), patience, True, 0), 1
        is_exact, takes_s = width == 2, 0 * takes_s
    elif pattern == _FOR_THE_FIRST and gathering.first and not any(a.crowd for a, _ in crowd):
        is_exact, awaited = True, gathering.first
        crowd = tuple((Counter(dict(crowd)) - Counter([awaited])).items())
    for timeout, patience, charged_s in limits:
        for call_s, count in Counter(takes_s.round(6).tolist()).items():
            if timeout:
                only = is_exact and len(limits) == 1
                yield Gap(timeout, crowd, awaited, call_s + charged_s, patience, only, width), count
