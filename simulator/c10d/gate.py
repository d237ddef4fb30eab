"""Waits of the main thread that a job goes through once: joining, fetching an id, connecting."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from hangsim.scenarios import Timeout

from ..cluster.routes import Route
from ..processes.messages import Trouble
from ..time.arrays import Action, Ints, Mask, across, any_in_row, uniform
from ..time.blocks import keep, read, write
from ..time.clock import ticks
from .waits import Allowance, Edges, Place, Waits

Rule = Callable[[Mask], Mask]
"""From who is there to who may go on, with a row for each group and a column for each member."""


def after_first(there: Mask) -> Mask:
    """Each needs only the group's first member."""
    return there & across(there[:, 0], there.shape[1])


@dataclass(frozen=True)
class Refusal:
    """What a rank gets when it dials a peer whose process is gone."""

    after_s: float
    error: Trouble
    route: Route | None = None
    """Whom it dials, in a communicator that is built. Else it dials those that have come."""

    def hits(self, waiting: Mask, dead: Mask) -> Mask:
        if self.route is None:
            return np.broadcast_to(any_in_row(waiting & dead)[:, None], dead.shape)
        hit = np.zeros_like(dead)
        for own, peer in permutations(self.route.links(dead)):
            row, link = np.nonzero(dead[:, peer])
            hit[row, own[link]] = True
        return hit


class Gate(Place):
    """Holds each member of some groups until `rule` lets it through, or its `timeout` expires."""

    def __init__(
        self,
        waits: Waits,
        members: Ints,
        rule: Rule,
        *,
        group: str | None = None,
        what: str | None = None,
        timeout: Timeout | None = None,
        on_timeout: Callable[[Gate, Ints], Trouble | None] | None = None,
        wait_s: float | None = None,
        unguarded: str | None = None,
        refusal: Refusal | None = None,
    ) -> None:
        """`on_timeout` makes the error for some seats; if it makes none, they go on regardless.

        `wait_s` is how long a rank really waits, where that is not exactly the timeout.
        """
        super().__init__(waits, members)
        self.arrived: Mask = np.zeros(members.shape, np.bool_)
        self.waiting: Mask = np.zeros(members.shape, np.bool_)
        self.since: Ints = np.zeros(members.size, np.int64)
        self.timeout = timeout
        self.rule = rule
        self.charged_to: Callable[[int], Timeout] | None = None
        """The timeout that does not end a rank's wait here, but counts it once it is over."""
        self._group = group
        self._what = what
        self._on_timeout = on_timeout
        self.wait_ticks = ticks(wait_s or timeout.value_s) if timeout else None
        self._unguarded = unguarded
        self._refusal = refusal
        self._yet_to_pass = members.size
        self._just_left: Mask = np.zeros(members.size, np.bool_)
        self._unclaimed = 0
        self._refused: Mask = np.zeros(members.size, np.bool_)
        self._deadline = self._deadlines(self._expire, self._allowance)

    def entrance(self, seat_of: Ints) -> Action:
        """The action of coming to the gate. `seat_of` gives each rank's place in `members`."""

        def enter(ranks: Ints) -> Ints:
            if not self._yet_to_pass:
                return ranks
            seats = read(seat_of, ranks)
            through = read(self.arrived.ravel(), seats)
            if not through.all():
                self._arrive(keep(seats, ~through))
            return keep(ranks, through)

        return enter

    def claim_wait(self, seat_of: Ints, ranks: Ints) -> int | Ints:
        """When these members came to the gate if they have just left it, else now."""
        now = self.clock.now
        if not self._unclaimed:
            return now
        seats = read(seat_of, ranks)
        just_left = read(self._just_left, seats)
        write(self._just_left, seats, False)
        self._unclaimed -= int(np.count_nonzero(just_left))
        since = np.where(just_left, read(self.since, seats), now)
        self._free_if_done()
        return since

    def settle(self) -> None:
        """Lets through all who may go on as things now stand."""
        if self._yet_to_pass and self.waiting.any():
            self._release(np.flatnonzero(self.rule(self.there()) & self.waiting))

    def refuse_newcomers(self) -> None:
        """Those who come now dial the dead in vain. Those who came before notice nothing."""
        now = self.clock.now
        if not (self._refusal and self._yet_to_pass) or self._ranks.alive.all():
            return
        if (come_now := self.waiting.ravel() & (self.since == now)).any():
            dead = ~self._ranks.alive[self.members] & (self.waiting | ~self.arrived)
            hit = self._refusal.hits(self.waiting, dead) & self.waiting & ~dead
            refused = np.flatnonzero(hit.ravel() & come_now)
            self._refused[refused] = True
            self._deadline.set(refused, now + ticks(self._refusal.after_s))

    def there(self) -> Mask:
        """The members whose coming the others can see."""
        if not self._reach.disturbed:
            return self.arrived
        passed = self.arrived & ~self.waiting
        return passed | (self.arrived & ~self._reach.unreachable(self.members))

    def edges(self, counted: Mask) -> Iterator[Edges]:
        waiting = self.waiting & counted[self.members]
        if not waiting.any():
            return
        there = self.there()
        awaited = ~there
        if self.rule is after_first:
            awaited[:, 1:] = False
        yield self.describe(waiting & there, awaited)

    def describe(self, waiting: Mask, awaited: Mask) -> Edges:
        return replace(
            Edges.between(self.members, waiting, awaited, self.since.reshape(waiting.shape)),
            what=self._what,
            group=self._group,
            timeout=self.timeout,
            unguarded=None if self.timeout else self._unguarded,
        )

    def _allowance(self, seat: int) -> Allowance | None:
        if self.timeout is None or self.wait_ticks is None:
            return None
        at = self._ranks.instruction_of(self.rank_of[seat])
        return Allowance(self.timeout, at.where, at.step, self.wait_ticks)

    def _arrive(self, seats: Ints) -> None:
        now = self.clock.now
        write(self.arrived.ravel(), seats, True)
        write(self.waiting.ravel(), seats, True)
        write(self.since, seats, now)
        self._waits.on_join(self, seats)
        if self.wait_ticks is not None:
            self._deadline.set(seats, now + self.wait_ticks)
        self.refuse_newcomers()
        self.settle()

    def _release(self, seats: Ints) -> None:
        self._waits.on_release(self, seats)
        write(self.waiting.ravel(), seats, False)
        self._deadline.clear(seats)
        self._yet_to_pass -= seats.size
        if self.charged_to:
            write(self._just_left, seats, True)
            self._unclaimed += seats.size
        self._free_if_done()
        self._ranks.resume(read(self.rank_of, seats))

    def _free_if_done(self) -> None:
        """A large job has many gates, and most are passed once, at its start."""
        if not (self._yet_to_pass or self._unclaimed):
            self._deadline.retire()
            self.since = uniform(self.since.size, 0)
            self._just_left = self._refused = np.broadcast_to(False, self.since.size)

    def _expire(self, seats: Ints) -> None:
        refused = self._refused[seats]
        if self._refusal:
            self._ranks.throw(self.rank_of[seats[refused]], self._refusal.error)
        seats = seats[~refused]
        if self._on_timeout and seats.size:
            if error := self._on_timeout(self, seats):
                self._ranks.throw(self.rank_of[seats], error)
            else:
                self._release(seats)
