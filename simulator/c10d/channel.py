"""A channel matches the calls of some groups by sequence number, and runs each in its turn.

For point-to-point calls its rows are the pairs that the program uses, as sender and receiver.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from hangsim.diagnosis import Vote
from hangsim.scenarios import ScenarioError, Step, Timeout

from ..cluster.timing import Cost
from ..time.arrays import (
    NOBODY,
    Action,
    Finder,
    Ints,
    Mask,
    all_in_row,
    any_in_row,
    distinct,
    everyone,
    greatest,
    is_uniform,
    rises,
)
from ..time.blocks import keep, read, write
from ..time.clock import NEVER, Phase, Timer, ticks
from ..time.state import Counts, Moments
from .fingerprints import is_uneven
from .group import Group
from .streams import Streams
from .waits import Allowance, Edges, Place

MOST_CELLS = 2**26
"""Of queued or unmatched calls times seats: this keeps a channel under a gigabyte."""

Shape = TypeVar("Shape")
Levels = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Call(Generic[Shape]):
    """A step as a channel sees it."""

    step: Step
    seat_of: Ints
    signature: Hashable
    """Calls match only if theirs are equal."""
    fingerprint: str
    """What all members should agree on, in words. It may say more than the signature."""
    shape: Shape
    cost: Cost


@dataclass(frozen=True)
class Meeting(Generic[Shape]):
    """One kind of call at one sequence number, in the groups `rows`."""

    call: Call[Shape]
    rows: Ints
    level: int
    lead: Ints
    inside: Mask
    """The members that are in this call now."""
    present: Mask
    """The members whose part in it the others can count on."""

    def seats(self, which: Mask) -> Ints:
        places, rows, width = which.ravel().nonzero()[0], self.rows, which.shape[1]
        if not places.size:
            return places
        if rows[-1] - rows[0] == len(rows) - 1:
            places += rows[0] * width
        else:
            seats_skipped = (rows - np.arange(len(rows))) * width
            places += seats_skipped.take(places // width)
        return places


class Channel(Place, ABC, Generic[Shape]):
    """An NCCL communicator or a gloo context: calls on it run in order, matched by position."""

    lets_members_lead = False
    """Whether a member can be through a call before another has begun it."""
    lag = 0
    """How long after its timeout a wait is found to be over it."""

    def __init__(self, group: Group, members: Ints, streams: Streams) -> None:
        super().__init__(group.waits, members)
        self.group = group
        self.calls: list[Call[Shape]] = []
        """Arrays name a call by its place here, counted from 1."""
        self.queued: Levels = np.zeros(members.size, np.int32)
        self.queue: Levels = np.zeros((1, members.size), np.int8)
        """Each seat's calls, the one that runs first."""
        self.queued_at: Ints = np.zeros((1, members.size), np.int64)
        self.running: Levels = np.zeros(members.shape, np.int8)
        self.blocks_rank: Mask = np.zeros(members.size, np.bool_)
        self.completed: Ints = np.zeros(len(members), np.int64)
        """How many calls all members of a group are through."""
        self.lead: Levels = np.zeros(members.shape, np.int32)
        """How many more than that each member is through."""
        self.begun: Levels = np.zeros((1, *members.shape), np.int8)
        """The call that each member has begun at each sequence number from `completed` on."""
        self.transfer = Timer(self.clock, members.size, Phase.TRANSFER, self._finish)
        self.deadline = self._deadlines(self._expire, self._allowance)
        self.breakage = Timer(self.clock, members.size, Phase.ERROR, self._break, self.rank_of)
        self._signatures: dict[Hashable, int] = {}
        self._signature_of = np.zeros(1, np.int32)
        self._streams = streams
        self._network = self._reach.network
        self._message = self._ranks.journal.message
        self._finder = Finder(self.rank_of, self._ranks.size)
        group.on_close.add(lambda ranks: self._hang_up(self._seats_of(ranks)))

    @abstractmethod
    def finishers(self, meeting: Meeting[Shape]) -> Mask:
        """Who can finish as things stand. Sets the timers of those who cannot."""

    @abstractmethod
    def _begin(self, seats: Ints) -> Ints:
        """These seats' calls have reached the front of their queues. Returns those that run."""

    @abstractmethod
    def _expire(self, seats: Ints) -> None: ...

    @abstractmethod
    def _break(self, seats: Ints) -> None: ...

    @abstractmethod
    def unguarded(self, call: Call[Shape]) -> str | None:
        """Why the group's timeout does not end a wait here, if it does not."""

    def add(self, call: Call[Shape]) -> int:
        self.calls.append(call)
        if len(self.calls) > np.iinfo(self.queue.dtype).max:
            # Most channels have few calls, and a large job is as quick as its arrays are small.
            numbered = (self.queue, self.running, self.begun)
            self.queue, self.running, self.begun = (each.astype(np.int32) for each in numbered)
        signature = self._signatures.setdefault(call.signature, len(self._signatures) + 1)
        self._signature_of = np.append(self._signature_of, np.int32(signature))
        return len(self.calls)

    def enqueue(self, number: int, ranks: Ints, since: int | Ints) -> Ints:
        seats = read(self.calls[number - 1].seat_of, ranks)
        self._waits.on_join(self, seats)
        place = read(self.queued, seats)
        if (last := greatest(place)) == len(self.queue):
            self.queue, self.queued_at = self._deeper(self.queue), self._deeper(self.queued_at)
        cells = place * self.members.size + seats if last else seats
        write(self.queue.ravel(), cells, number)
        write(self.queued_at.ravel(), cells, since)
        write(self.queued, seats, place + 1)
        self._streams.add(ranks)
        self._start(seats[place == 0] if last else seats)
        return ranks

    def waiter(self, number: int) -> Action:
        """The action of waiting for one call, and not for the rank's other channels."""

        def wait(ranks: Ints) -> Ints:
            ranks = self._streams.raise_deferred(ranks)
            self.blocks_rank[self.calls[number - 1].seat_of[ranks]] = True
            self.watch(ranks)
            return NOBODY

        return wait

    def watch(self, ranks: Ints) -> None:
        """These ranks' main threads have begun to wait."""

    def disturb(self, ranks: Ints) -> None:
        """Something has changed whether these ranks can be reached."""
        self._look_again(self._seats_of(ranks))

    def sequence(self, seats: Ints) -> Ints:
        """The number, from 1, of the call at the front of each seat's queue."""
        ranks, asked = self.rank_of[seats], np.zeros(self._ranks.size, np.bool_)
        asked[ranks] = True
        # A rank has a seat for each pair that it is in, and counts its transfers over all of them.
        theirs = np.flatnonzero(asked[self.rank_of])
        done = self.completed[theirs // self.members.shape[1]] + self.lead.ravel()[theirs]
        of_rank = np.zeros_like(self._ranks.all)
        np.add.at(of_rank, self.rank_of[theirs], done)
        return of_rank[ranks] + 1

    def meetings(self, rows: Ints) -> Iterator[Meeting[Shape]]:
        running = self.running.take(rows, axis=0)
        is_running = running != 0
        lead = self.lead.take(rows, axis=0)
        out_of_reach = None
        if self._reach.disturbed:
            out_of_reach = self.group.unreachable(self.members.take(rows, axis=0))
        for level in distinct(lead[is_running]) if len(self.begun) > 1 else (0,):
            at_level = is_running & (lead == level)
            for present in self._matching(self.begun[level].take(rows, axis=0), at_level):
                inside = at_level & present
                if out_of_reach is not None:
                    present &= ~out_of_reach | (lead > level)
                call = self.calls[running.item(inside.argmax()) - 1]
                yield Meeting(call, rows, level, lead, inside, present)

    def edges(self, counted: Mask, reporters: Mask) -> Iterator[Edges]:
        rows = np.flatnonzero(any_in_row(self.running != 0))

        def in_rows(values: NDArray[Any]) -> NDArray[Any]:
            return values.reshape(self.members.shape).take(rows, axis=0)

        members, running, since = map(in_rows, (self.members, self.running, self.queued_at[0]))
        moving, blocked = in_rows(self.transfer.due < NEVER), in_rows(self.blocks_rank)
        reports = reporters.take(members)
        heeded = counted.take(members) & (blocked | reports | self._streams.syncing.take(members))
        for meeting in self.meetings(rows):
            inside = meeting.inside & meeting.present & heeded
            late = overdue = inside & (moving | everyone(meeting.present)) & reports
            if overdue.any():
                late = self._laggards(members, np.where(meeting.inside, since, -1))
                overdue = overdue & ~late & late.any(axis=1, keepdims=True)
            absent = ~meeting.present
            if self._ranks.journal.first_error and not self._ranks.journal.first_error.timeout:
                # A broken connection is the doing of whoever is gone, not of one a moment behind.
                gone = absent & self.group.unreachable(members)
                absent = np.where(any_in_row(gone)[:, None], gone, absent)
            stopped = inside & ~moving & ~everyone(~absent)
            for waiting, awaited in ((stopped, absent), (overdue, late)):
                for number in distinct(running[waiting]):
                    in_call = waiting & (running == number)
                    yield replace(
                        Edges.between(members, in_call, awaited, since),
                        where=self.calls[number - 1].step.label,
                        group=self.group.name,
                        timeout=self.limit(int(meeting.seats(in_call)[0])),
                        unguarded=self.unguarded(self.calls[number - 1]),
                    )

    def limit(self, seat: int) -> Timeout:
        """The timeout on a seat's wait."""
        return self.group.timeout_of(int(self.rank_of[seat]))

    def release(self, ranks: Mask) -> None:
        """Drops these ranks' calls unfinished, as aborting a communicator does."""
        seats = np.flatnonzero(ranks[self.rank_of] & (self.queued > 0))
        self._streams.retire(np.repeat(self.rank_of[seats], self.queued[seats]))
        self._ranks.resume(self.rank_of[seats[self.blocks_rank[seats]]])
        self.queued[seats] = self.running.ravel()[seats] = self.blocks_rank[seats] = 0
        for timer in (self.transfer, self.deadline, self.breakage):
            timer.clear(seats)

    def dissenters(self) -> Iterator[tuple[Ints, str]]:
        """The minority of each call on which a group's members differ, and what each side did."""
        names = sorted({call.fingerprint for call in self.calls})
        if len(names) < 2:
            return iter(())
        name_of = np.array([-1] + [names.index(call.fingerprint) for call in self.calls])
        found: dict[str, list[Ints]] = {}
        for numbers in self._attempted():
            if len(distinct(numbers[numbers > 0])) < 2:
                continue
            begun = name_of[numbers]
            lowest = np.where(begun < 0, len(names), begun).min(axis=1)
            for row in np.flatnonzero(lowest < begun.max(axis=1)):
                vote = Vote.of(begun[row][begun[row] >= 0].tolist())
                for name in vote.minority:
                    other = vote.rival_of(name)
                    text = f"called {names[name]} where others called {names[other]}"
                    found.setdefault(text, []).append(self.members[row][begun[row] == name])
        return ((np.concatenate(ranks), text) for text, ranks in found.items())

    def moving(self) -> list[Moments | Counts]:
        return [Moments(self.queued_at), Counts(self.completed)]

    def _matching(self, begun: Levels, at_level: Mask) -> Iterator[Mask]:
        """For each kind of call that some members are in, all who have begun one like it."""
        if len(self._signatures) == 1:
            if at_level.any():
                yield begun != 0
            return
        signatures = self._signature_of.take(begun)
        for signature in distinct(signatures[at_level]):
            yield signatures == signature

    def _attempted(self) -> Levels:
        """The call that each member has made at each open sequence number."""
        return self.begun

    def _allowance(self, seat: int) -> Allowance:
        timeout, step = self.limit(seat), self.calls[self.queue[0, seat] - 1].step
        return Allowance(timeout, step.label, step, ticks(timeout.value_s) + self.lag)

    def _laggards(self, members: Ints, since: Ints) -> Mask:
        """Who made a call overdue though all have come: the slowest link, else the last in."""
        last: Mask = since == since.max(axis=1, keepdims=True)
        if (caps := self._network.bandwidth_cap) is None:
            return last
        slowest = caps[members].min(axis=1, keepdims=True)
        return np.where(np.isfinite(slowest), caps[members] == slowest, last)

    def _hang_up(self, seats: Ints) -> None:
        """These seats' connections have closed."""
        self._look_again(seats)

    def _look_again(self, seats: Ints) -> None:
        if not seats.size:
            return
        rows = self._rows_of(seats)
        if (is_running := self.running.take(rows, axis=0) != 0).any():
            alive = self._ranks.alive.take(self.members.take(rows, axis=0))
            self._settle(rows[any_in_row(is_running & alive)])

    def _start(self, seats: Ints) -> None:
        seats = self._begin(seats) if seats.size else seats
        if not seats.size:
            return
        level = read(self.lead.ravel(), seats)
        if (last := greatest(level)) == len(self.begun):
            self.begun = self._deeper(self.begun)
        numbers = read(self.queue[0], seats)
        write(self.running.ravel(), seats, numbers)
        write(self.begun.ravel(), level * self.members.size + seats if last else seats, numbers)
        self._settle(self._rows_of(seats))

    def _settle(self, rows: Ints) -> None:
        for meeting in self.meetings(rows) if rows.size else ():
            finishers = self.finishers(meeting) & meeting.inside & meeting.present
            if self._reach.disturbed and self.transfer.is_armed:
                self.transfer.clear(meeting.seats(meeting.inside & ~finishers))
            seats = meeting.seats(finishers)
            if self.transfer.is_armed:
                seats = keep(seats, read(self.transfer.due, seats) == NEVER)
            if seats.size:
                self.transfer.set(seats, self.clock.now + self._durations(meeting.call, seats))

    def _durations(self, call: Call[Shape], seats: Ints) -> int | Ints:
        of_groups = call.cost.durations(self._network.bandwidth_cap)
        if is_uniform(of_groups) and not is_uneven(call.step):
            return int(of_groups[0])
        rows = seats // self.members.shape[1]
        durations: Ints = of_groups[rows]
        if is_uneven(call.step):
            # It lasts as long as its largest member's share.
            for number in distinct(self.running[rows].ravel()):
                own = self.calls[number - 1].cost.durations(self._network.bandwidth_cap)[rows]
                is_there = any_in_row(self.running[rows] == number) & (number > 0)
                durations = np.maximum(durations, own * is_there)
        return durations

    def _finish(self, seats: Ints) -> None:
        self._waits.on_release(self, seats)
        self.deadline.clear(seats)
        write(self.running.ravel(), seats, 0)
        write(self.queued, seats, left := read(self.queued, seats) - 1)
        _shift(self.queue, seats)
        _shift(self.queued_at, seats)
        rows = self._rows_of(seats)
        self._count_off(seats, rows)

        drained = left == 0
        if (unblocked := seats[drained & read(self.blocks_rank, seats)]).size:
            self.blocks_rank[unblocked] = False
            self._ranks.resume(self.rank_of[unblocked])
        self._streams.retire(read(self.rank_of, seats))
        self._start(seats[~drained])
        if self.lets_members_lead:
            # Others may have been waiting for this data, or for the room that it makes.
            self._settle(rows)

    def _count_off(self, seats: Ints, rows: Ints) -> None:
        """A call is completed once all its members are through. Until then, those that are lead."""
        width, lead = self.members.shape[1], self.lead.ravel()
        if seats.size < rows.size * width:
            lead[seats] += 1
            rows = rows[all_in_row(self.lead.take(rows, axis=0) > 0)]
            seats = (rows[:, None] * width + np.arange(width)).ravel()
            lead[seats] -= 1
        write(self.completed, rows, read(self.completed, rows) + 1)
        _shift(self.begun.reshape(len(self.begun), -1), seats)

    def _seats_of(self, ranks: Ints) -> Ints:
        if self.members is not self.group.members:
            return self._finder.places_of(ranks)
        seats = self.group.seat_of[ranks]
        return seats[seats >= 0]

    def _rows_of(self, seats: Ints) -> Ints:
        rows: Ints = seats // self.members.shape[1]
        if rises(rows):
            return rows
        touched = np.zeros(len(self.members), np.bool_)
        touched[rows] = True
        return touched.nonzero()[0]

    def _deeper(self, levels: Levels) -> Levels:
        if 2 * levels.size > MOST_CELLS:
            raise ScenarioError(
                f"{self.group.scenario_name}: over {len(levels):,} calls are outstanding on each "
                f"of {self.members.size:,} ranks, which is too many. Add a sync or a barrier."
            )
        deeper = np.zeros_like(levels, shape=(2 * len(levels), *levels.shape[1:]))
        deeper[: len(levels)] = levels
        return deeper


def _shift(levels: Levels, which: Ints) -> None:
    if len(levels) > 1:
        levels[:-1, which] = levels[1:, which]
    write(levels[-1], which, 0)
