"""Times the moves of a rehearsal again, for many sets of durations at once."""

from collections.abc import Callable, Sequence

import numpy as np

from hangsim.scenarios.steps import Spread

from ...time.arrays import Ints, unique
from .patterns import Pattern, RingPattern, Times
from .rehearsal import Joins, Leaves, Move, Occasion, Syncs, UsesKey, Visit, Works


def waits_in(pattern: Pattern, came: Times, begun: Times, left: Times, takes: Times) -> Times:
    """What each member's timeout must allow. NCCL counts from when the call was queued."""
    stalls = pattern.stalls(begun)
    if stalls is None:
        waits: Times = left - came
        return waits
    # A ring moves its data in small pieces, and each is a wait of its own.
    return stalls if isinstance(pattern, RingPattern) else np.maximum(stalls, takes)


class Replay:
    """Each rank's time, in each trial."""

    def __init__(self, moves: Sequence[Move], start: Times, draw: Callable[[Works], Times]) -> None:
        self.clock = start
        self._device = start.copy()
        self._draw = draw
        self._came: dict[Occasion, Times] = {}
        self._left: dict[Occasion, Times] = {}
        self._connecting: dict[Visit, Times] = {}
        self._keys: dict[str, Times] = {}
        leaving = [move for move in moves if isinstance(move, Leaves)]
        self._queueing = {move.occasion[0] for move in leaving if not move.blocks}
        last_use = {move.occasion: move for move in leaving}
        last_look = {earlier: move for move in leaving for earlier in self._looks_back(move)}
        self._remembered = set(last_look)
        self._forgets: dict[Move, list[tuple[dict[Occasion, Times], Occasion]]] = {}
        for times, uses in ((self._came, last_use), (self._left, last_look)):
            for occasion, move in uses.items():
                self._forgets.setdefault(move, []).append((times, occasion))

    @property
    def end(self) -> Times:
        ends: Times = np.maximum(self.clock, self._device).max(axis=0)
        return ends

    def play(self, move: Move) -> Times | None:
        """Returns each trial's longest wait, if the move is one."""
        ranks, clock = move.ranks, self.clock
        match move:
            case Works(takes=takes):
                clock[ranks] += self._draw(move) if isinstance(takes, Spread) else takes
            case Joins(occasion=occasion, members=members):
                if occasion not in self._came:
                    self._came[occasion] = self._never(members.shape)
                self._came[occasion].reshape(members.size, -1)[move.seats] = clock[ranks]
            case Syncs():
                clock[ranks] = np.maximum(clock[ranks], self._device[ranks])
            case UsesKey(key=key, timeout=None):
                self._keys[key] = np.minimum(self._keys.get(key, np.inf), clock[ranks].min(axis=0))
            case UsesKey(key=key):
                waits: Times = self._keys.get(key, -np.inf) - clock[ranks].min(axis=0)
                clock[ranks] = np.maximum(clock[ranks], self._keys.get(key, -np.inf))
                return waits
            case Leaves():
                return self._leave(move)
        return None

    def _leave(self, move: Leaves) -> Times:
        whole, pattern = self._came[move.occasion], move.pattern
        row, column = np.divmod(move.seats, whole.shape[1])
        rows: Ints = unique(row)
        taken = slice(None) if len(rows) == len(whole) else rows
        begun = came = whole[taken]
        place, number = move.occasion
        if place in self._queueing and (before := self._left.get((place, number - 1))) is not None:
            begun = np.maximum(came, before[taken])
        freed = self._left.get((place, number - pattern.slots)) if pattern.slots else None
        room = np.broadcast_to(np.array(-np.inf, came.dtype), came.shape)
        takes = move.takes_s[rows, None, None].astype(came.dtype)
        # A member that has not come yet is at minus infinity, and no one here depends on it.
        with np.errstate(invalid="ignore"):
            left = pattern.leave(begun, room if freed is None else freed[taken], takes)
            waits = waits_in(pattern, came, begun, left, takes)
        own = rows.searchsorted(row), column
        then = left[own]
        if move.occasion in self._remembered:
            if move.occasion not in self._left:
                self._left[move.occasion] = self._never(whole.shape[:2])
            self._left[move.occasion][row, column] = then
        if move.blocks:
            self.clock[move.ranks] = then
        else:
            self._device[move.ranks] = np.maximum(self._device[move.ranks], then)
        for times, occasion in self._forgets.get(move, ()):
            times.pop(occasion, None)
        is_all = move.seats.size == waits[..., 0].size
        longest: Times = waits.max(axis=(0, 1)) if is_all else waits[own].max(axis=0)
        if move.charged_s:
            since = self._connecting.setdefault(move.visit, np.full_like(self.clock, np.inf))
            since[move.ranks] = came[own]
        elif move.visit in self._connecting:
            # The call's clock started before its links were connected.
            longest = np.maximum(longest, (then - self._connecting[move.visit][move.ranks]).max(0))
        return (longest + move.charged_s) / move.patience

    def _looks_back(self, move: Leaves) -> list[Occasion]:
        """The earlier calls that can hold this one up: the one before, and one in its buffer."""
        place, number = move.occasion
        return [(place, number - n) for n in (place in self._queueing, move.pattern.slots) if n]

    def _never(self, shape: tuple[int, ...]) -> Times:
        return np.full((*shape, self.clock.shape[1]), -np.inf, self.clock.dtype)
