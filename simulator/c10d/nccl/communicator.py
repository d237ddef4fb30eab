"""NCCL on the device: kernels that spin until their peers come, and the links that break."""

from dataclasses import dataclass, replace

import numpy as np

from hangsim.scenarios import Symptom
from hangsim.scenarios.steps import (
    DTYPE_BYTES,
    Collective,
    Communication,
    Rooted,
    Transfer,
    calls_wait,
)

from ...cluster.routes import Ring, Route
from ...cluster.timing import Cost
from ...processes.messages import Trouble
from ...time.arrays import Action, Ints, Mask, by_rank, split, uniform, writable
from ...time.blocks import read
from ...time.clock import NEVER, ticks
from ..channel import Call, Channel, Levels, Meeting
from ..fingerprints import fingerprint, is_uneven, numels, op_type
from ..gate import Gate
from ..group import Group
from ..streams import Streams
from .watchdog import PendingWork, Watchdog

_SLOTS = 8
_BUFFER_BYTES = 4 * 2**20


def slots_for(step: Communication) -> int:
    """How many such calls fit a link's buffer."""
    return min(_SLOTS, _BUFFER_BYTES // (step.numel * DTYPE_BYTES[step.dtype]))


@dataclass(frozen=True)
class Kernel:
    """What NCCL launches on the device for one call."""

    route: Route
    slots: int
    """How many such calls a sender can be ahead of its receiver."""
    hands_over: bool
    """A send that fits the buffer. Its sender takes all the time, and its receiver none."""
    op_type: str
    numels: tuple[int, int]


class Communicator(Channel[Kernel]):
    """An ncclComm, once it is built: it runs one kernel at a time on each rank."""

    def __init__(
        self,
        group: Group,
        members: Ints,
        streams: Streams,
        watchdog: Watchdog,
        ib_retry_s: float | None,
    ) -> None:
        super().__init__(group, members, streams)
        self._watchdog = watchdog
        self._ib_retry_s = ib_retry_s
        self.lag = self._watchdog.lag
        self._connections: dict[int, Gate] = {}
        self._broken_peer = uniform(members.size, 0)
        self._over_infiniband: Mask = np.zeros(members.size, np.bool_)
        if watchdog.looks_only_in_wait:
            streams.on_synchronize.add(self.watch)

    def call(
        self,
        step: Collective | Rooted | Transfer,
        seat_of: Ints,
        route: Route,
        cost: Cost,
        connection: Gate | None,
    ) -> list[Action]:
        slots = slots_for(step)
        hands_over = isinstance(step, Transfer) and slots > 0
        if hands_over:
            # Else the stages of a pipeline drift apart by microseconds, and no iteration repeats.
            longest = int(cost.unhindered.max(initial=1))
            cost = replace(cost, unhindered=uniform(cost.unhindered.size, longest))
        self.lets_members_lead |= slots > 0 and not isinstance(route, Ring)
        kernel = Kernel(
            route, slots, hands_over, op_type(step.op), numels(step, self.members.shape[1])
        )
        root = self.group.layout.index(step.root) if isinstance(step, Rooted) else 0
        # NCCL compares nothing. Calls that differ may corrupt data or hang; here they hang.
        kind = "transfer" if isinstance(step, Transfer) else kernel.op_type
        signature = (kind, None if is_uneven(step) else kernel.numels, step.dtype, root)
        number = self.add(Call(step, seat_of, signature, fingerprint(step), kernel, cost))

        def enqueue(ranks: Ints) -> Ints:
            ranks = self._watchdog.refuse_aborted(self.group, ranks)
            if not ranks.size:
                return ranks
            # The work's clock starts before the call connects its links.
            since = connection.claim_wait(seat_of, ranks) if connection else self.clock.now
            return self._watchdog.follow(self.group, self.enqueue(number, ranks, since))

        if connection:
            self._connections[number] = connection
        connect = [connection.entrance(seat_of)] if connection else []
        wait = self._streams.synchronize if step.wait else self._streams.make_room
        return [*connect, enqueue, wait]

    def finishers(self, meeting: Meeting[Kernel]) -> Mask:
        kernel = meeting.call.shape
        has_room = np.zeros(meeting.lead.shape, np.bool_)
        if kernel.slots:
            has_room = meeting.lead > meeting.level - kernel.slots
        finishers = kernel.route.finishers(meeting.present, has_room)
        if self._reach.disturbed:
            self._break_links(meeting, meeting.inside & ~finishers)
        if kernel.hands_over:
            return finishers & ((meeting.lead[:, :1] > meeting.level) | [True, False])
        return finishers

    def unguarded(self, call: Call[Kernel]) -> str | None:
        return self._watchdog.why_it_ends_nothing(calls_wait(call.step))

    def watch(self, ranks: Ints) -> None:
        """With no watchdog, a work's time and errors are looked at only while it is waited for."""
        waits = np.zeros(self._ranks.size, np.bool_)
        waits[ranks] = True
        self._set_deadlines(np.flatnonzero(waits[self.rank_of] & (self.queued > 0)))
        if self._reach.disturbed:
            self.disturb(ranks)

    def _durations(self, call: Call[Kernel], seats: Ints) -> int | Ints:
        durations = super()._durations(call, seats)
        return np.where(seats % 2, 0, durations) if call.shape.hands_over else durations

    def _attempted(self) -> Levels:
        """A call that is still connecting its links has been made, though it is not queued."""
        attempted = np.concatenate([self.begun, np.zeros_like(self.begun[:1])])
        for number, connection in self._connections.items():
            seats = np.flatnonzero(connection.waiting.ravel() & (self.queued == 0))
            if not seats.size:
                continue
            seats = seats[self._ranks.are_in(self.calls[number - 1].step)[self.rank_of[seats]]]
            attempted.reshape(len(attempted), -1)[self.lead.ravel()[seats], seats] = number
        return attempted

    def _begin(self, seats: Ints) -> Ints:
        self._set_deadlines(seats)
        if not self._reach.disturbed:
            return seats
        ranks, streams = self.rank_of[seats], self._streams
        doomed = streams.doomed[ranks]
        if np.count_nonzero(doomed):
            self._watchdog.notice_device_fault(self.group, ranks[doomed])
        return seats[~(streams.hung[ranks] | doomed)]

    def _set_deadlines(self, seats: Ints) -> None:
        timeout = self.group.timeout_ticks(self.rank_of, seats)
        self.deadline.set(seats, read(self.queued_at[0], seats) + (timeout + self.lag))

    def _break_links(self, meeting: Meeting[Kernel], blocked: Mask) -> None:
        """Over sockets a dead neighbour is an error; over InfiniBand, sending to it is.

        Over NVLink and shared memory nobody notices anything.
        """
        network = self._network
        seats = meeting.seats(meeting.inside)
        members = self.members.take(meeting.rows, axis=0)
        unfinished = meeting.lead <= meeting.level
        closed_at = np.where(unfinished, self.group.closed_at[members], NEVER)
        cut_off = network.cut_off(members) & unfinished
        broken = (closed_at < NEVER) | cut_off
        pending = self.breakage.due[seats]
        self.breakage.clear(seats)
        if not (broken.any() and (blocked & (closed_at == NEVER)).any()):
            return
        senders, receivers = meeting.call.shape.route.links(broken)
        row, link = np.nonzero(broken[:, senders] | broken[:, receivers])
        sender, receiver = (row, senders[link]), (row, receivers[link])
        since = self.queued_at[0].reshape(self.members.shape)[meeting.rows]
        all_begun = (self.begun[meeting.level, meeting.rows] != 0).all(axis=1)
        divided = network.island[members[sender]] != network.island[members[receiver]]
        cut_at = np.maximum(network.cut_at[members[sender]], network.cut_at[members[receiver]])
        broke_at = np.where(divided, cut_at, closed_at[receiver])
        transmits = (broke_at <= since[sender]) | (all_begun[row] & (broke_at < NEVER))
        socket = network.is_link("socket", members[sender], members[receiver]) & ~divided
        infiniband = network.is_link("infiniband", members[sender], members[receiver])

        retry_s, self._broken_peer = self._ib_retry_s, writable(self._broken_peer)
        for hit, own, peer, after_s in (
            (transmits & infiniband & (retry_s is not None), sender, receiver, retry_s),
            (transmits & socket, sender, receiver, None),
            ((closed_at[sender] < NEVER) & socket, receiver, sender, None),
        ):
            hit &= blocked[own] & (closed_at[own] == NEVER)
            struck = meeting.rows[row[hit]] * members.shape[1] + own[1][hit]
            self._broken_peer[struck] = members[peer][hit]
            self._over_infiniband[struck] = after_s is not None
            self.breakage.hasten(struck, self.clock.now + ticks(after_s or 0) + self.lag)
        still_broken = self.breakage.due[seats] < NEVER
        self.breakage.hasten(seats[still_broken], pending[still_broken])

    def _expire(self, seats: Ints) -> None:
        for same in self._alike(seats):
            work = self._work(same)
            text = self._message(
                "watchdog_timeout",
                rank=self.group.index,
                work=work.text,
                ran_ms=by_rank(work.ranks, (self.clock.now - self.queued_at[0, same]) // 10**6),
            )
            timeout = self.group.timeout_of(int(work.ranks[0]))
            self._watchdog.catch(self.group, work, Trouble("collective_timeout", text, timeout))

    def _break(self, seats: Ints) -> None:
        network = self._network
        for over_infiniband, linked in split(seats, self._over_infiniband[seats]):
            for same in self._alike(linked):
                work = self._work(same)
                peer = by_rank(work.ranks, self._broken_peer[same])
                warning = self._message(
                    "ib_completion" if over_infiniband else "socket_closed",
                    address=lambda r, peer=peer: (
                        f"{network.host(peer(r))}<{network.port(peer(r))}>"
                    ),
                )
                error = self._message("remote_error", warning=warning)
                text = self._message(
                    "async_error", rank=self.group.index, work=work.text, error=error
                )
                symptom: Symptom = "network_error" if over_infiniband else "peer_lost"
                self._watchdog.catch(self.group, work, Trouble(symptom, text))

    def _alike(self, seats: Ints) -> list[Ints]:
        timeout = self.group.timeout_in_force[self.rank_of[seats]]
        key = self.queue[0, seats].astype(np.int64) * len(self.group.timeouts) + timeout
        return [same for _, same in split(seats, key)]

    def _work(self, seats: Ints) -> PendingWork:
        ranks = self.rank_of[seats]
        call = self.calls[self.queue[0, seats[0]] - 1]
        sequence = self.sequence(seats)
        text = self._message(
            "work",
            seq=by_rank(ranks, sequence),
            op=call.shape.op_type,
            numel_in=call.shape.numels[0],
            numel_out=call.shape.numels[1],
            timeout_ms=round(self.group.timeout_of(int(ranks[0])).value_s * 1000),
        )
        queued, queued_at = self.queued[seats], int(self.queued_at[0, seats].max())
        return PendingWork(
            ranks, call.step.label, sequence, queued, queued_at, text, calls_wait(call.step)
        )
