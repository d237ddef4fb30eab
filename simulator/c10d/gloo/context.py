"""gloo's calls: each wait for a peer has its own timeout, and a closed connection is an error."""

import numpy as np

from hangsim.scenarios import Timeout
from hangsim.scenarios.steps import (
    DTYPE_BYTES,
    Collective,
    Communication,
    MonitoredBarrier,
    Rooted,
    Transfer,
)

from ...cluster.timing import gloo_cost
from ...processes.messages import Message, Text, Trouble
from ...time.arrays import Action, Ints, Mask, all_in_row, by_rank, split, unique
from ...time.clock import NEVER, ticks
from ..channel import Call, Channel, Meeting
from ..fingerprints import fingerprint, is_uneven
from ..group import Group
from ..streams import Streams
from . import rounds
from .rounds import THROUGH, Algorithm

_NOT_BEGUN = -1
_BOTH_WAYS = np.array([[-1], [1]])


class Context(Channel[Algorithm]):
    """A gloo context: a group's TCP connections, and the thread that runs calls on them."""

    def __init__(self, group: Group, members: Ints, streams: Streams) -> None:
        super().__init__(group, members, streams)
        self._progress: Ints = np.full(members.size, _NOT_BEGUN)
        self._peer: Ints = np.zeros(members.size, np.int64)
        self._sending: Mask = np.zeros(members.size, np.bool_)
        self._stalled_ring = np.zeros(len(members), np.int8)
        """A group's `upstream`, if all its waiters can be heard and are in one stalled ring."""
        self._bytes: Ints = np.zeros(1, np.int64)
        self._first_member_limits: dict[int, Timeout] = {}

    def call(
        self,
        step: Collective | Rooted | Transfer | MonitoredBarrier,
        seat_of: Ints,
        signature: object,
        algorithm: Algorithm,
        first_member_limit: Timeout | None = None,
    ) -> list[Action]:
        size = 0
        if isinstance(step, Communication) and not isinstance(algorithm, rounds.Dissemination):
            size = step.numel * DTYPE_BYTES[step.dtype]
        cost = gloo_cost(self.members, step.op if size else "barrier", size)
        name = fingerprint(step)
        number = self.add(Call(step, seat_of, signature, name, algorithm, cost))
        self._bytes = np.append(self._bytes, 0 if is_uneven(step) else size)
        if first_member_limit:
            self._first_member_limits[number] = first_member_limit

        def enqueue(ranks: Ints) -> Ints:
            return self.enqueue(number, ranks, self.clock.now)

        if isinstance(step, Communication) and not step.wait:
            return [self._streams.make_room, enqueue]
        return [enqueue, self.waiter(number)]

    def roll_call(self, step: MonitoredBarrier, limit: Timeout) -> list[Action]:
        """monitored_barrier. Its first member waits for `limit`, and the rest as in any call."""
        return self.call(step, self.group.seat_of, step.op, rounds.RollCall(), limit)

    def finishers(self, meeting: Meeting[Algorithm]) -> Mask:
        inside, algorithm = meeting.inside, meeting.call.shape
        present = meeting.present & ~self._overflow(meeting)
        if present.all():
            through = present
        else:
            members = self.members.take(meeting.rows, axis=0)
            closed = (self.group.closed_at[members] < NEVER) & ~present
            standing = algorithm.standing(present, closed)
            # Whoever is cut off hears nothing, starting with its neighbour.
            width = members.shape[1]
            neighbour = np.arange(1, width + 1)
            neighbour[-1] = 0
            peer = np.where(present, standing.peer, neighbour)
            through = peer == THROUGH
            waiting = inside & ~through & ~closed
            seats = meeting.seats(waiting)
            self._peer[seats] = peer[waiting]
            self._sending[seats] = (standing.sending & present)[waiting]
            self._restart_timeouts(seats, (standing.progress * present)[waiting])
            hung_up = closed.take(peer + width * np.arange(len(peer))[:, None]) & present
            self.breakage.set(seats[hung_up[waiting]], self.clock.now)
            if self._reach.disturbed and type(algorithm) is rounds.RingRounds:
                is_idle = closed | (self.running.take(meeting.rows, axis=0) == 0)
                is_plain = (is_idle | inside & present) & (meeting.lead <= meeting.level)
                is_stalled = all_in_row(is_plain) & ~all_in_row(present)
                self._stalled_ring[meeting.rows[is_stalled]] = algorithm.upstream
        moving = meeting.seats(inside & through)
        if isinstance(algorithm, rounds.RingRounds):
            # A ring moves 1 MiB at a time, and each piece is a wait of its own.
            self.deadline.clear(moving)
            self._progress[moving] = _NOT_BEGUN
        else:
            self._restart_timeouts(moving, NEVER)
        return through

    def unguarded(self, call: Call[Algorithm]) -> str | None:
        return None

    def _begin(self, seats: Ints) -> Ints:
        self._progress[seats] = _NOT_BEGUN
        return seats

    def _settle(self, rows: Ints) -> None:
        self._stalled_ring[rows] = 0
        super()._settle(rows)

    def _hang_up(self, seats: Ints) -> None:
        """In a stalled ring only the two neighbours notice, and nobody gets any further."""
        width, closed_at = self.members.shape[1], self.group.closed_at
        in_ring = self._stalled_ring[seats // width] != 0
        super()._hang_up(seats[~in_ring])
        if not (seats := seats[in_ring]).size:
            return
        near = unique(seats - seats % width + (seats + _BOTH_WAYS) % width)
        near = near[(self.running.ravel()[near] != 0) & (closed_at[self.rank_of[near]] == NEVER)]
        rows = near // width
        up = self._stalled_ring[rows]
        self._sending[near] = sending = closed_at[self.members[rows, (near + up) % width]] == NEVER
        self._peer[near] = (near + np.where(sending, -up, up)) % width
        self.breakage.set(near, self.clock.now)

    def _restart_timeouts(self, seats: Ints, progress: int | Ints) -> None:
        moved = self._progress[seats] < progress
        if moved.any():
            self._progress[seats] = np.maximum(self._progress[seats], progress)
            self._arm(seats[moved])

    def _arm(self, seats: Ints) -> None:
        now = self.clock.now
        limits = np.zeros_like(seats) + self._limit_ticks(seats)
        for number, limit in self._first_member_limits.items():
            is_first = seats % self.members.shape[1] == 0
            limits[is_first & (self.running.ravel()[seats] == number)] = ticks(limit.value_s)
        self.deadline.set(seats, now + limits)

    def _limit_ticks(self, seats: Ints) -> int | Ints:
        return self.group.timeout_ticks(self.rank_of, seats)

    def limit(self, seat: int) -> Timeout:
        own = self._first_member_limits.get(int(self.running.flat[seat]))
        if own and seat % self.members.shape[1] == 0:
            return own
        return super().limit(seat)

    def _expire(self, seats: Ints) -> None:
        # Whether a member of a stalled ring waits to send depends on all who have hung up since.
        rows = self._rows_of(seats)
        self._settle(rows[self._stalled_ring[rows] != 0])
        seats = seats[self.breakage.due[seats] == NEVER]
        for _, same in self._alike(seats):
            limit = self.limit(int(same[0]))
            ranks = self.rank_of[same]
            sending = self._sending[same]
            text = self._message(
                "gloo_timeout",
                timeout_ms=round(limit.value_s * 1000),
                verb=by_rank(ranks, np.where(sending, "send", "recv")),
                line=by_rank(ranks, np.where(sending, 129, 78)),
            )
            self._fail(same, Trouble("collective_timeout", self._worded(same, text), limit))
        # A timeout closes all of the rank's connections in the group, so others fail at once.
        self.group.close(self.rank_of[seats])

    def _break(self, seats: Ints) -> None:
        network = self._network
        for _, same in self._alike(seats):
            peers = self.members[same // self.members.shape[1], self._peer[same]]
            peer = by_rank(self.rank_of[same], peers)
            text = self._message(
                "gloo_closed",
                host=lambda rank, peer=peer: network.host(peer(rank)),
                port=lambda rank, peer=peer: network.port(peer(rank)),
            )
            self._fail(same, Trouble("peer_lost", self._worded(same, text)))

    def _alike(self, seats: Ints) -> list[tuple[int, Ints]]:
        """Seats with the same call, the same timeout, and the same part in a roll call."""
        call = self.running.ravel()[seats].astype(np.int64)
        timeout = self.group.timeout_in_force[self.rank_of[seats]]
        is_first = seats % self.members.shape[1] == 0
        return list(split(seats, (call * len(self.group.timeouts) + timeout) * 2 + is_first))

    def _worded(self, seats: Ints, text: Message) -> Text:
        """monitored_barrier wraps gloo's error in its own."""
        seat = int(seats[0])
        if not isinstance(self.calls[self.running.flat[seat] - 1].shape, rounds.RollCall):
            return text
        if seat % self.members.shape[1]:
            return self._message("monitored_barrier_member", rank=self.group.index, error=text)
        return self._message(
            "monitored_barrier_root",
            rank=by_rank(self.rank_of[seats], self._peer[seats]),
            timeout_ms=round(self.limit(seat).value_s * 1000),
            error=text,
        )

    def _fail(self, seats: Ints, error: Trouble) -> None:
        self.deadline.clear(seats)
        self.transfer.clear(seats)
        self._progress[seats] = NEVER
        ranks = self.rank_of[seats]
        waiting = self.blocks_rank[seats] | self._streams.syncing[ranks]
        self._ranks.throw(unique(ranks[waiting]), error)
        self._streams.defer(ranks[~waiting], error)

    def _overflow(self, meeting: Meeting[Algorithm]) -> Mask:
        """Aborts, and returns, the members that are sent more than they made room for."""
        overflowing = np.zeros_like(meeting.present)
        if len(self.calls) == 1 or self.members.shape[1] == 1 or is_uneven(meeting.call.step):
            return overflowing
        size = self._bytes[self.begun[meeting.level, meeting.rows]] * meeting.present
        if ((size == size.max()) | (size == 0)).all():
            return overflowing
        senders, receivers = meeting.call.shape.sources(self.members.shape[1])
        row, link = np.nonzero(
            (size[:, senders] > size[:, receivers]) & meeting.inside[:, receivers]
        )
        overflowing[row, receivers[link]] = True
        ranks = self.members[meeting.rows[row], receivers[link]]
        text = self._message(
            "gloo_size",
            sent=by_rank(ranks, size[row, senders[link]]),
            room=by_rank(ranks, size[row, receivers[link]]),
        )
        self._ranks.fail_soon(unique(ranks), Trouble("mismatch", text), abort=True)
        return overflowing


class Pairs(Context):
    """Lone sends and receives. Their timeout runs only while the main thread waits for them."""

    def __init__(self, group: Group, members: Ints, streams: Streams) -> None:
        super().__init__(group, members, streams)
        streams.on_synchronize.add(self.watch)

    def watch(self, ranks: Ints) -> None:
        waits = np.zeros_like(self._streams.syncing)
        waits[ranks] = True
        watched = self.blocks_rank | self._streams.syncing[self.rank_of]
        self._arm(np.flatnonzero(waits[self.rank_of] & watched & (self.running.ravel() != 0)))

    def _limit_ticks(self, seats: Ints) -> int:
        return ticks(self.group.timeouts[0].value_s)

    def limit(self, seat: int) -> Timeout:
        """set_timeout does not reach them."""
        return self.group.timeouts[0]

    def _expire(self, seats: Ints) -> None:
        watched = self.blocks_rank[seats] | self._streams.syncing[self.rank_of[seats]]
        super()._expire(seats[watched])
