"""Matches each rank's calls with its peers': by group, and by sequence number within it."""

import dataclasses
from collections import defaultdict

from ..protocol.record import State
from .calls import RecordedCall
from .process import Process

TRANSFERS = {"send": "recv", "recv": "send"}

#: A call's group, and for a send or a recv also its op and its peer.
Lane = tuple[str, str | None, int | None]


class Ledger:
    """The calls of one attempt, and how far each rank had come with them at one time."""

    def __init__(self, processes: dict[int, Process], at: float = float("inf")) -> None:
        self._processes = processes
        self._made: dict[tuple[Lane, int], dict[int, RecordedCall]] = defaultdict(dict)
        self._reached: dict[Lane, dict[int, int]] = defaultdict(dict)
        for rank, process in processes.items():
            for call in process.calls.values():
                if call.group is not None:
                    self._made[lane(call), call.sequence][rank] = call
                    if call.began <= at and call.state != State.UNSTARTED:
                        self._reached[lane(call)][rank] = call.sequence

    def counterparts(self, call: RecordedCall) -> dict[int, RecordedCall]:
        """What each member called, at any time, where this rank made a collective call."""
        return self._made[lane(call), call.sequence]

    def missing(self, rank: int, call: RecordedCall) -> set[int]:
        """Those that the call needs, and that had not made theirs."""
        assert call.group is not None
        members = set(call.group.members) - {rank}
        if call.op not in TRANSFERS:
            reached = self._reached[lane(call)]
        elif call.peer is None:
            return members
        else:
            members = {call.peer}
            reached = self._reached[call.group.key, TRANSFERS[call.op], rank]
        absent = {member for member in members if reached.get(member, 0) < call.sequence}
        if call.op == "new_group" and self._processes[rank].member.is_eager and not absent:
            # It splits the default group's communicator, in which the other ranks take part too.
            return {each for each in self._processes if reached.get(each, 0) < call.sequence}
        return absent

    def settle(self) -> None:
        """A GPU does not say when a collective is over. It is, if all came and one has gone on."""
        for rank, process in self._processes.items():
            for number, call in process.calls.items():
                if call.state != State.QUEUED or call.op in TRANSFERS or self.missing(rank, call):
                    continue
                made = self.counterparts(call).values()
                has_gone_on = max(self._reached[lane(call)].values()) > call.sequence
                if has_gone_on and len({signature(each) for each in made}) == 1:
                    ended = max(each.began for each in made)
                    process.calls[number] = dataclasses.replace(call, state=State.DONE, ended=ended)


def lane(call: RecordedCall) -> Lane:
    assert call.group is not None
    is_transfer = call.op in TRANSFERS
    return (call.group.key, call.op, call.peer) if is_transfer else (call.group.key, None, None)


def signature(call: RecordedCall) -> tuple[str, int | None, int]:
    """What must be the same on every member of a collective."""
    is_even = call.op in ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")
    return call.op, call.peer, call.size_bytes if is_even else 0


def described(call: RecordedCall) -> str:
    """Its signature, in words."""
    op, root, size_bytes = signature(call)
    return (
        op
        + f" of {size_bytes:,} bytes" * bool(size_bytes)
        + f" with root {root}" * (root is not None)
    )


def is_nccl(call: RecordedCall) -> bool:
    return call.group is not None and "nccl" in call.group.backend


def leader(rank: int, call: RecordedCall) -> int:
    """The rank that publishes the NCCL id for the call's communicator."""
    assert call.group is not None
    if call.op in TRANSFERS and call.peer is not None:
        return min(rank, call.peer)
    return call.group.members[0]
