"""Follows the waits in the dumps, through every group, to the rank that holds up the rest."""

from hangsim.diagnosis.grammar import predicate
from hangsim.diagnosis.run import Wait
from hangsim.diagnosis.waitgraph import WaitGraph
from hangsim.scenarios import RankSet

from ..operations import POINT_TO_POINT
from ..result import Confidence, Evidence, Hint, Verdict
from .groups import Divergence, groups_of, numbered
from .loading import Dump
from .waits import DumpedWait, at_first_timeout, waits_in

_NEED_EVERY_RANK = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")

_Finding = tuple[DumpedWait, Verdict]


def standstill(dumps: list[Dump], world: RankSet, victims: RankSet) -> Divergence | None:
    waits = [
        wait for group in groups_of(at_first_timeout(dumps), world) for wait in waits_in(group)
    ]
    if not waits:
        return None
    dumped = RankSet(dump.rank for dump in dumps)
    wait, verdict = (
        _left_behind(waits)
        or _absent(waits, dumped, victims)
        or _not_started(waits)
        or _in_a_cycle(waits)
        or _all_inside(waits)
    )
    entry = wait.entry
    what = (
        f"{wait.ranks.label} had not finished {entry.op}, {numbered(entry)} of group {entry.group}"
    )
    return Divergence("collective_timeout", entry, what, verdict)


def _left_behind(waits: list[DumpedWait]) -> _Finding | None:
    """A collective that some have finished ran on every rank, so the rest have a failed GPU."""
    found: list[tuple[DumpedWait, bool]] = []
    for wait in waits:
        group, seq = wait.group, wait.entry.seq
        finished = RankSet(group.dumps) - RankSet(wait.queued) - wait.on
        # A member that dies during a call leaves some of the others finished, and some not.
        all_dumped = len(group.dumps) == len(group.members)
        if (
            wait.queued
            and wait.entry.op in _NEED_EVERY_RANK
            and finished
            and all_dumped
            and not wait.on
        ):
            following = (group.entries(rank).get(seq + 1) for rank in finished)
            went_on = any(
                group.reached[rank] > seq and not (entry and entry.is_pending)
                for rank, entry in zip(finished, following, strict=True)
            )
            if went_on or len(finished) >= len(wait.queued):
                found.append((wait, went_on))
    if not found:
        return None
    # Within one call, a rank may only lack the last words of a GPU that has stopped.
    sure = RankSet.union(wait.ranks for wait, went_on in found if went_on)
    found = [(wait, went_on) for wait, went_on in found if went_on or not wait.group.members & sure]
    ranks = RankSet.union(wait.ranks for wait, _ in found)
    wait = max((wait for wait, _ in found), key=lambda wait: len(wait.calls))
    reason = predicate(ranks, "was still in a call that peers had finished, as when a GPU fails.")
    confidence: Confidence = "high" if ranks == sure else "medium"
    return wait, Verdict(reason, ranks, confidence, "failed", _shown(wait), "stuck_gpu")


def _absent(waits: list[DumpedWait], dumped: RankSet, victims: RankSet) -> _Finding | None:
    """The ranks that others wait for, and that wait for nobody."""
    waiting = RankSet.union(wait.ranks for wait in waits)
    awaited = RankSet.union(wait.on for wait in waits) - waiting
    if not awaited:
        return None
    idle, unheard = awaited & dumped, awaited - dumped - victims
    wait = next(wait for wait in waits if wait.on & (idle or unheard or awaited))
    evidence = _shown(wait)
    if idle:
        group, rank = wait.group, (wait.on & idle).first
        if (
            calls := [*group.entries(rank).values(), *group.transfers[rank]]
            if rank in group.dumps
            else []
        ):
            last = max(calls, key=lambda call: call.order)
            evidence += (group.evidence(rank, last, "its last call in that group"),)
        reason = f"{idle.label} had not enqueued it in time, and had no other call pending."
        if unheard:
            reason += f" There is no dump of {unheard.label}, which may be at fault too."
        is_ahead = len(waiting) == 1 and idle == wait.on and wait.entry.op not in POINT_TO_POINT
        hint: Hint | None = None
        if is_ahead:
            hint = "one_call_ahead" if len(idle) > 1 else "maybe_ahead"
        confidence: Confidence = "medium" if unheard or is_ahead else "high"
        return wait, Verdict(reason, idle, confidence, "absent", evidence, hint)
    if len(unheard) == 1:
        reason = f"{unheard.label} alone left no dump, as happens to a rank that is dead or frozen."
        if awaited != unheard:
            reason = f"{unheard.label} left no dump, and alone logged no wait for another rank."
        return wait, Verdict(
            reason, unheard, "medium" if len(dumped) > 1 else "low", "absent", evidence
        )
    reason = (
        f"suspect {(unheard or awaited).label}, which left no dump. A dead or frozen rank leaves "
        "none, but nor does one that had finished, or that its launcher ended."
    )
    return wait, Verdict(reason, evidence=evidence, hint="no_dump")


def _not_started(waits: list[DumpedWait]) -> _Finding | None:
    """With timing on, a dump shows the GPU that never began a call which its peers are in."""
    for wait in _oldest(waits):
        started = RankSet(rank for rank, entry in wait.queued.items() if entry.has_started)
        if started and not wait.on and (ranks := wait.ranks - started):
            reason = f"{ranks.label} had enqueued it, but a GPU that was stuck never began it."
            return wait, Verdict(reason, ranks, "medium", "failed", _shown(wait), "stuck_gpu")
    return None


def _in_a_cycle(waits: list[DumpedWait]) -> _Finding | None:
    """Each rank is held by its oldest call, which waits for those that have an older one."""
    oldest = _oldest(waits)
    held_in = {rank: entry for wait in oldest for rank, entry in wait.calls.items()}
    edges = []
    for wait in oldest:
        elsewhere = RankSet(r for r, entry in wait.queued.items() if entry != held_in.get(r, entry))
        edges.append(Wait(ranks=wait.ranks, on=wait.on | elsewhere, where=wait.entry.op))
    blame = WaitGraph(0.0, edges).blame
    if blame.reason != "cycle":
        return None
    wait = next(wait for wait in oldest if wait.ranks & blame.ranks)
    reason = f"{blame.ranks.label} waited for each other, in different calls."
    confidence: Confidence = "high" if wait.on and not wait.entry.ends else "medium"
    return wait, Verdict(reason, blame.ranks, confidence, "cycle", _shown(wait))


def _all_inside(waits: list[DumpedWait]) -> _Finding:
    joined = [wait for wait in _oldest(waits) if not wait.on]
    # A member that has only queued it is held in an older call, which is the one to show.
    wait = min(joined, key=lambda wait: bool(RankSet(wait.queued) - wait.ranks), default=waits[0])
    if wait.entry.op in ("send", "recv") and wait.group.peer(min(wait.calls), wait.entry) is None:
        return wait, Verdict("the dumps do not say who its peer was.", evidence=_shown(wait))
    inside = wait.ranks | RankSet(wait.queued)
    reason = f"{inside.label} had all enqueued that call, so a GPU or a link of theirs is stuck."
    is_first = wait.entry.seq == 1 and len(wait.group.members) == len(wait.calls) > 1
    is_timed = any(entry.has_started for entry in wait.calls.values())
    hint: Hint | None = "first_collective" if is_first else None if is_timed else "all_enqueued"
    return wait, Verdict(reason, evidence=_shown(wait), hint=hint)


def _oldest(waits: list[DumpedWait]) -> list[DumpedWait]:
    """Each rank in just the first call that it has not finished."""
    first: dict[int, int] = {}
    for wait in waits:
        for rank, entry in wait.calls.items():
            first[rank] = min(entry.order, first.get(rank, entry.order))
    return [
        DumpedWait(wait.group, calls, wait.on, wait.queued)
        for wait in waits
        if (calls := {r: entry for r, entry in wait.calls.items() if entry.order == first[r]})
    ]


def _shown(wait: DumpedWait) -> tuple[Evidence, ...]:
    return (wait.group.evidence(min(wait.calls), wait.entry, "the unfinished call"),)
