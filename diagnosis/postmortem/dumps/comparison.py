"""Lays the ranks' dumps side by side, to find the first collective on which they part."""

from collections import defaultdict
from dataclasses import dataclass

from hangsim.diagnosis.run import Wait
from hangsim.diagnosis.vote import Vote, minority
from hangsim.diagnosis.waitgraph import WaitGraph
from hangsim.scenarios import RankSet, Symptom

from ..result import Evidence, Verdict
from .loading import Dump, DumpedCall


@dataclass(frozen=True)
class Divergence:
    """The first collective that some ranks did not join or called differently, and who did so."""

    symptom: Symptom
    entry: DumpedCall
    """The call that most were in."""
    what: str
    verdict: Verdict


@dataclass(frozen=True)
class _DumpedGroup:
    """A process group, with the dumps of those of its members that left one."""

    name: str
    members: RankSet
    dumps: dict[int, Dump]

    def entries(self, rank: int) -> dict[int, DumpedCall]:
        return self.dumps[rank].collectives.get(self.name, {})

    def evidence(self, rank: int, entry: DumpedCall, shows: str) -> Evidence:
        text = f"group {self.name}, collective {entry.seq}: {entry.signature}"
        text += f", called at {entry.place}" * bool(entry.place)
        return Evidence(file=self.dumps[rank].file, line=None, rank=rank, text=text, shows=shows)


def world_of(dumps: list[Dump]) -> RankSet:
    """At least these ranks were in the job."""
    ranks = RankSet.union({ranks for dump in dumps for ranks in dump.members.values()})
    return RankSet(range((ranks | RankSet(dump.rank for dump in dumps)).last + 1))


def compare(dumps: list[Dump], world: RankSet) -> Divergence | None:
    groups = _groups(dumps, world)
    mismatches = (divergence for group in groups if (divergence := _mismatch(group)))
    return next(mismatches, None) or _standstill(groups, dumps)


def _groups(dumps: list[Dump], world: RankSet) -> list[_DumpedGroup]:
    """Groups that were split from one parent may share a name, so their members tell them apart."""
    by_rank = {dump.rank: dump for dump in dumps}
    users: dict[tuple[str, RankSet | None], list[int]] = defaultdict(list)
    for dump in dumps:
        for name in dump.collectives:
            users[name, dump.members.get(name) or None].append(dump.rank)
    groups = []
    for (name, listed), ranks in users.items():
        members = (world if name == "0" else listed or RankSet()) | RankSet(ranks)
        groups.append(_DumpedGroup(name, members, {r: by_rank[r] for r in members if r in by_rank}))
    return groups


def _mismatch(group: _DumpedGroup) -> Divergence | None:
    meetings: dict[int, dict[int, DumpedCall]] = defaultdict(dict)
    for rank in group.dumps:
        for seq, entry in group.entries(rank).items():
            meetings[seq][rank] = entry
    for seq, calls in sorted(meetings.items()):
        odd = minority({rank: entry.signature for rank, entry in calls.items()})
        if not odd or all(entry.is_pending is False for entry in calls.values()):
            continue
        vote = Vote.of(entry.signature for entry in calls.values())
        usual = vote.commonest
        one, other = (
            next(rank for rank, entry in calls.items() if (entry.signature == usual) is wanted)
            for wanted in (False, True)
        )
        evidence = (
            group.evidence(one, calls[one], "one call"),
            group.evidence(other, calls[other], "another call"),
        )
        reason = f"rank {one} called {calls[one].signature} where rank {other} called {usual}"
        unheard = len(group.members) - len(calls)
        if vote.is_tie and unheard:
            verdict = Verdict(f"{reason}, but too few dumps show which is odd.", evidence=evidence)
        else:
            sure = vote.stands_without(unheard)
            reason += ", as most did." if sure else "."
            verdict = Verdict(reason, odd, "high" if sure else "medium", "mismatch", evidence)
        what = f"The ranks of group {group.name} made different calls as collective {seq}"
        return Divergence("mismatch", calls[other], what, verdict)
    return None


def _standstill(groups: list[_DumpedGroup], dumps: list[Dump]) -> Divergence | None:
    stuck = [found for group in groups if (found := _first_unfinished(group))]
    if not stuck:
        return None
    waits = [
        Wait(ranks=inside, on=group.members - inside, where=entry.op, group=group.name)
        for group, entry, inside in stuck
    ]
    blame = WaitGraph(0.0, waits).blame
    ranks = blame.ranks - RankSet(dump.rank for dump in dumps if dump.transfers)
    group, entry, inside = next(
        (found for found, wait in zip(stuck, waits, strict=True) if wait.on & ranks), stuck[0]
    )
    what = (
        f"{inside.label} had not finished {entry.op}, collective {entry.seq} of group {group.name}"
    )
    evidence = [group.evidence(inside.first, entry, "the unfinished call")]
    dumped = ranks & RankSet(dump.rank for dump in dumps)
    if blame.reason == "cycle" and ranks:
        reason = f"{ranks.label} waited for each other, in different groups."
        verdict = Verdict(reason, ranks, "high", "cycle", tuple(evidence))
    elif blame.reason == "awaited" and dumped:
        if dumped.first in group.dumps and (entries := group.entries(dumped.first)):
            evidence.append(group.evidence(dumped.first, entries[max(entries)], "its last call"))
        reason = f"{dumped.label} never enqueued it, and had no other call pending."
        if unheard := ranks - dumped:
            reason += f" There is no dump of {unheard.label}, which may be at fault too."
        verdict = Verdict(
            reason, dumped, "medium" if unheard else "high", "absent", tuple(evidence)
        )
    elif blame.reason == "awaited" and len(ranks) == 1 and len(dumps) > 1:
        reason = f"{ranks.label} alone left no dump, as happens to a rank that is dead or frozen."
        verdict = Verdict(reason, ranks, "medium", "absent", tuple(evidence))
    elif blame.reason == "awaited":
        reason = f"the dumps do not show what {blame.ranks.label} did."
        verdict = Verdict(reason, evidence=tuple(evidence))
    else:
        reason = "every member had enqueued it, so a GPU or a link is stuck, not the script."
        verdict = Verdict(reason, evidence=tuple(evidence))
    return Divergence("collective_timeout", entry, what, verdict)


def _first_unfinished(group: _DumpedGroup) -> tuple[_DumpedGroup, DumpedCall, RankSet] | None:
    """The collective that holds the group up, and the ranks that have enqueued it."""
    last = {rank: max(group.entries(rank), default=0) for rank in group.dumps}
    # A member without entries may only have overwritten them with other groups'.
    reached = min((seq for seq in last.values() if seq), default=0)
    someone_lags = min(last.values()) < max(last.values()) or len(last) < len(group.members)
    unfinished = [
        entry
        for rank, dump in group.dumps.items()
        for entry in group.entries(rank).values()
        if entry.is_pending
        or (
            entry.is_pending is None
            and (dump.last_group, entry.seq) == (group.name, last[rank])
            and someone_lags
            and (entry.seq > reached or 0 in last.values() or len(last) == len(group.members) - 1)
        )
    ]
    if not unfinished:
        return None
    entry = min(unfinished, key=lambda entry: entry.seq)
    return group, entry, RankSet(rank for rank, seq in last.items() if seq >= entry.seq)
