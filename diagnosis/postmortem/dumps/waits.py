"""The calls that the dumps show unfinished, and whom each was waiting for."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from hangsim.scenarios import RankSet

from .groups import DumpedGroup
from .loading import Dump, DumpedCall


@dataclass(frozen=True)
class DumpedWait:
    """A call that is some ranks' oldest unfinished one in a group, or with one peer."""

    group: DumpedGroup
    calls: dict[int, DumpedCall]
    """The entry of each rank that is in it."""
    on: RankSet
    """The ranks that have not come to it. Empty if all have."""
    queued: dict[int, DumpedCall] = field(default_factory=dict)
    """The entries for it of those that have come, and not finished."""

    @property
    def ranks(self) -> RankSet:
        return RankSet(self.calls)

    @property
    def entry(self) -> DumpedCall:
        return self.calls[min(self.calls)]


def at_first_timeout(dumps: list[Dump]) -> list[Dump]:
    """Without the calls of a rank that came only after others had given up on it."""
    deadlines = [
        entry.created_s + entry.timeout_s
        for dump in dumps
        for entries in dump.collectives.values()
        for entry in entries.values()
        if entry.is_pending and entry.created_s and entry.timeout_s
    ]
    return [_until(dump, min(deadlines)) for dump in dumps] if deadlines else dumps


def waits_in(group: DumpedGroup) -> list[DumpedWait]:
    collectives = list(_in_collectives(group)) or list(_in_retired_collective(group))
    return [*collectives, *_in_transfers(group)]


def _until(dump: Dump, deadline_s: float) -> Dump:
    def in_time(entry: DumpedCall) -> bool:
        return (entry.created_s or 0) <= deadline_s

    collectives = {
        name: {seq: entry for seq, entry in entries.items() if in_time(entry)}
        for name, entries in dump.collectives.items()
    }
    transfers = list(filter(in_time, dump.transfers))
    if (collectives, transfers) == (dump.collectives, dump.transfers):
        return dump
    return replace(dump, collectives=collectives, transfers=transfers, enqueued={})


def _in_collectives(group: DumpedGroup) -> Iterator[DumpedWait]:
    oldest: dict[int, dict[int, DumpedCall]] = defaultdict(dict)
    for rank in group.dumps:
        if pending := [entry for entry in group.entries(rank).values() if entry.is_pending]:
            entry = min(pending, key=lambda entry: entry.seq)
            oldest[entry.seq][rank] = entry
    for seq, calls in sorted(oldest.items()):
        come = RankSet(rank for rank, reached in group.reached.items() if reached >= seq)
        entries = {rank: group.entries(rank).get(seq) for rank in group.dumps}
        queued = {rank: entry for rank, entry in entries.items() if entry and entry.is_pending}
        yield DumpedWait(group, calls, group.members - come, queued)


def _in_retired_collective(group: DumpedGroup) -> Iterator[DumpedWait]:
    """gloo marks a call that timed out just as one that finished, so only a lag shows a wait."""
    last = {rank: max(group.entries(rank), default=0) for rank in group.dumps}
    # A member without entries may only have overwritten them with other groups'.
    reached = min((seq for seq in last.values() if seq), default=0)
    if min(last.values()) == max(last.values()) and len(last) == len(group.members):
        return
    unfinished = [
        entry
        for rank, dump in group.dumps.items()
        if (entry := group.entries(rank).get(last[rank]))
        and entry.is_pending is None
        and dump.last_group == group.name
        and (entry.seq > reached or 0 in last.values() or len(last) == len(group.members) - 1)
    ]
    if unfinished:
        entry = min(unfinished, key=lambda entry: entry.seq)
        calls = {r: group.entries(r).get(entry.seq, entry) for r in last if last[r] >= entry.seq}
        yield DumpedWait(group, calls, group.members - RankSet(calls))


def _in_transfers(group: DumpedGroup) -> Iterator[DumpedWait]:
    lanes: dict[tuple[int, str, int | None], list[DumpedCall]] = defaultdict(list)
    for rank, transfers in group.transfers.items():
        for each in transfers:
            lanes[rank, each.op, group.peer(rank, each)].append(each)
    for (rank, op, peer), transfers in lanes.items():
        place = next((at for at, each in enumerate(transfers) if each.is_pending), None)
        if place is None:
            continue
        calls = {rank: transfers[place]}
        if peer is None:
            yield DumpedWait(group, calls, RankSet())
            continue
        answers = lanes.get((peer, "recv" if op == "send" else "send", rank), [])
        answer = next((each for each in answers if each.is_pending), None)
        queued = {peer: answer} if answer else {}
        # A small send is done before it is received, so only a full count shows that it was made.
        counted = peer in group.dumps and group.dumps[peer].is_whole and group.dumps[rank].is_whole
        has_come = len(answers) > place if counted else bool(queued)
        yield DumpedWait(group, calls, RankSet([] if has_come else [peer]), queued)
