"""Lays the ranks' dumps side by side, to find the first collective on which they part."""

from collections import defaultdict

from hangsim.diagnosis.vote import Vote, minority
from hangsim.scenarios import RankSet

from ..result import Verdict
from .groups import Divergence, DumpedGroup, groups_of
from .loading import Dump, DumpedCall
from .standstill import standstill


def world_of(dumps: list[Dump]) -> RankSet:
    """At least these ranks were in the job."""
    ranks = RankSet.union({ranks for dump in dumps for ranks in dump.members.values()})
    return RankSet(range((ranks | RankSet(dump.rank for dump in dumps)).last + 1))


def compare(dumps: list[Dump], world: RankSet, victims: RankSet) -> Divergence | None:
    """`victims` are the ranks whose logs show that they were waiting."""
    mismatches = (found for group in groups_of(dumps, world) if (found := _mismatch(group)))
    return next(mismatches, None) or standstill(dumps, world, victims)


def _mismatch(group: DumpedGroup) -> Divergence | None:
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
