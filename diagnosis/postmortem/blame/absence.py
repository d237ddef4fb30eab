"""Finds the rank that the others waited for: by its count of collectives, or by its silence."""

from collections import defaultdict
from collections.abc import Iterable

from hangsim.diagnosis.grammar import predicate
from hangsim.scenarios import RankSet

from ..operations import POINT_TO_POINT
from ..reconstruction.calls import LoggedCall, LoggedCalls
from ..reconstruction.inquiry import Inquiry
from ..reconstruction.roster import Roster
from ..result import Confidence, Hint, Verdict


def named(inquiry: Inquiry) -> Verdict | None:
    """Some frameworks, monitored_barrier and TORCH_NCCL_DESYNC_DEBUG say who is missing."""
    for each in reversed(inquiry.failure.stalls):
        if "missing" in each.fields and (ranks := each.listed_ranks):
            reason = f"that message names {ranks.label} as missing."
            return Verdict(reason, ranks, "medium", "absent", (each.as_evidence("the name"),))
    calls = inquiry.calls.by_rank
    if any(call.local not in (None, call.rank) for call in calls.values()):
        return None
    timed_out = RankSet(rank for rank, call in calls.items() if call.op)
    for each in inquiry.sightings:
        roll_call = each.shows("monitored_barrier_root") and each.rank in (None, 0)
        if (roll_call or each.shows("desync")) and (ranks := each.listed_ranks - timed_out):
            # By default monitored_barrier stops at the first that is missing.
            alone = not (inquiry.quiet & inquiry.roster.present) - ranks
            return Verdict(
                f"torch itself names {ranks.label} as missing.",
                ranks,
                "high" if alone else "medium",
                "absent",
                (each.as_evidence("the name"),),
            )
    return None


def behind(inquiry: Inquiry) -> Verdict | None:
    """From torch 2.4 a rank that is told of a timeout logs the last collective that it enqueued."""
    calls = inquiry.calls
    if any(call.op in POINT_TO_POINT for call in calls.by_rank.values()):
        return None  # Transfers have numbers of their own, and the count mixes the two.
    stuck = [call.seq for call in calls.by_rank.values() if call.group == "0" and call.seq]
    counts = {
        rank: int(sighting.fields["enqueued"])
        for rank, sighting in calls.progress.items()
        if rank not in calls.by_rank
    }
    stuck += [
        max(0, int(sighting.fields["completed"])) + 1
        for rank, sighting in calls.progress.items()
        if rank in calls.by_rank
        and calls.by_rank[rank].sighting is sighting
        and sighting.fields["enqueued"] != sighting.fields["completed"]
    ]
    if not stuck or not counts or min(counts.values()) >= min(stuck):
        return None
    least = min(counts.values())
    ranks = RankSet(rank for rank, count in counts.items() if count == least)
    state = f"had enqueued only {least}" if least > 0 else "had enqueued none"
    if len(inquiry.waiting) == 1 < len(ranks) and least == min(stuck) - 1:
        return Verdict(
            f"either {inquiry.waiting.label} made one call too many, or {ranks.label}, which had "
            "nothing pending, never came to it.",
            evidence=(calls.progress[ranks.first].as_evidence("a peer with nothing pending"),),
            hint="one_call_ahead",
        )
    # Of several, some may be held up in another group, which has not timed out yet.
    if len(ranks) > 1 and 3 * len(ranks) > len(inquiry.waiting):
        return Verdict(
            f"{ranks.label} {state} of the group's collectives, but some of them may have been "
            "waiting for others elsewhere."
        )
    confidence: Confidence = "low" if len(ranks) > 1 else "high"
    reason = f"{ranks.label} {state} of the group's collectives, and so never joined."
    hint: Hint | None = None
    if len(inquiry.waiting) == 1 and least == min(stuck) - 1:
        confidence, hint = "medium", "maybe_ahead"
        reason += f" Or {inquiry.waiting.label} made one call too many."
    if (unheard := inquiry.quiet - RankSet(counts)) and len(ranks) == 1:
        confidence = "medium"
        # A rank that is frozen or cut off cannot answer the signal to dump.
        if (mute := unheard & inquiry.roster.named_by_file) and len(mute) <= len(counts):
            confidence = "low"
            reason += f" It may have been waiting for {mute.label}, which gave no count at all."
    return Verdict(
        reason,
        ranks,
        confidence,
        "absent",
        (calls.progress[ranks.first].as_evidence("the culprit is behind, with nothing pending"),),
        hint,
    )


def silent(inquiry: Inquiry) -> Verdict:
    """A rank that is not in the collective has nothing to time out on."""
    calls, roster, waiting, quiet = inquiry.calls, inquiry.roster, inquiry.waiting, inquiry.quiet
    if obstacle := _why_silence_means_nothing(calls, roster):
        return Verdict(obstacle)
    groups = _by_group(calls.by_rank.values())
    awaited = RankSet.union(
        _absentees(group, members, roster, quiet) for group, members in groups.items()
    )
    suspects = awaited - waiting
    if not suspects:
        numbers = {call.seq for call in calls.by_rank.values()} - {None}
        at_first = numbers == {1} and len(waiting) > 1 and len(groups) == 1 and not quiet
        return Verdict(
            _why_nobody(groups, roster, quiet), hint="first_collective" if at_first else None
        )
    if joined := suspects & _had_enqueued(calls):
        suspects -= joined
        if not suspects:
            return Verdict(f"{joined.label} logged no error, but had enqueued that call too.")
    if cut_short := suspects & _cut_short(inquiry):
        return Verdict(f"the error of {cut_short.label} is cut short, and may be a victim's too.")
    if roster.world_size > 2 and any(c.op in ("send", "recv") for c in calls.by_rank.values()):
        return Verdict(
            f"{suspects.label} logged no error, but a transfer's peer is not logged, so the others "
            "may have been waiting for each other."
        )
    confidence: Confidence = "medium"
    if len(suspects) > 1:
        # The logs may be those of some nodes only. A gap among those still tells.
        inside = suspects & RankSet(range(roster.present.first, roster.present.last + 1))
        if len(inside) == 1 and len(waiting) > 2:
            suspects, confidence = inside, "low"
        elif not _are_all_culprits(suspects, waiting, roster):
            return Verdict(
                f"{suspects.label} logged no error. The culprit is likely among them, but others "
                "may have been ended before they could, or be missing from these logs."
            )
        else:
            confidence = "low"
    elif len(waiting) == 1 and not (roster.world_size == 2 and _is_known(suspects, roster)):
        return Verdict(f"only {waiting.label} logged it, which is too few to judge by silence.")
    elif not roster.looks_whole:
        return Verdict(
            f"{suspects.label} logged no error, but the job is unlikely to have had just "
            f"{roster.world_size} ranks, so others are missing from these logs."
        )
    elif roster.is_certain and "0" in groups:
        confidence = "high"
    return Verdict(
        predicate(suspects, "was awaited and logged no error, as happens to a rank that is late, ")
        + "stuck elsewhere or gone.",
        suspects,
        "low" if inquiry.skimmed else confidence,
        "absent",
    )


def late_root(inquiry: Inquiry) -> Verdict | None:
    """All but one timed out receiving a gloo broadcast, and that one then found them gone."""
    calls, roster = list(inquiry.calls.by_rank.values()), inquiry.roster
    rest = [call.sighting for call in calls if call.sighting.fields.get("verb") != "recv"]
    everyone = len(calls) == roster.world_size > 3 and roster.looks_whole
    if not everyone or len(rest) != 1 or any(call.op != "broadcast" for call in calls):
        return None
    if rest[0].symptom != "peer_lost" or rest[0].rank is None:
        return None
    return Verdict(
        f"rank {rest[0].rank} alone did not time out: it came later, and found them gone.",
        RankSet([rest[0].rank]),
        "low",
        "absent",
        (rest[0].as_evidence("the late arrival"),),
    )


def placed(members: Iterable[LoggedCall], local: int) -> int | None:
    """The global rank at a place in a group, if the members that spoke are evenly spaced."""
    known = {(call.local, call.rank) for call in members}
    points = sorted((x, y) for x, y in known if x is not None and y is not None)
    if points and all(x == y for x, y in points) and points[-1][0] > 0:
        return local
    if len(points) < 2 or points[0][0] == points[1][0]:
        return None
    (x0, y0), (x1, y1) = points[:2]
    stride = (y1 - y0) // (x1 - x0)
    evenly = stride > 0 and all(y == y0 + stride * (x - x0) for x, y in points)
    rank = y0 + stride * (local - x0)
    return rank if evenly and rank >= 0 and (stride == 1 or len(points) > 2) else None


def _by_group(calls: Iterable[LoggedCall]) -> dict[str | None, list[LoggedCall]]:
    groups: dict[str | None, list[LoggedCall]] = defaultdict(list)
    for call in calls:
        groups[call.group].append(call)
    if len(groups) == 2 and None in groups:
        # A rank that was ended after its first line did not get to name its group.
        name = next(group for group in groups if group)
        if all(
            call.local in (None, placed(groups[name], call.local or 0)) for call in groups[None]
        ):
            groups[name] += groups.pop(None)
    return groups


def _absentees(
    group: str | None, members: list[LoggedCall], roster: Roster, quiet: RankSet
) -> RankSet:
    """The ranks of one group that were not in its collective."""
    if all(call.op in ("send", "recv") for call in members):
        return quiet
    if group == "0" or (group is None and all(call.local in (None, call.rank) for call in members)):
        return quiet
    places = {call.local for call in members if call.local is not None}
    first, second = placed(members, 0), placed(members, 1)
    if first is None or second is None:
        return RankSet()
    stride, beyond = second - first, max(places) + 1
    gaps = RankSet(first + stride * place for place in range(beyond) if place not in places)
    # The group's size is not logged. The next in line counts only if no other rank is silent.
    return gaps or (quiet if quiet == RankSet([first + stride * beyond]) else RankSet())


def _why_silence_means_nothing(calls: LoggedCalls, roster: Roster) -> str | None:
    every = [*calls.by_rank.values(), *calls.unplaced]
    if calls.are_folded:
        return "Ray folded the ranks' repeated lines into one, so silence shows nothing."
    if not calls.by_rank:
        return "the messages do not say which global ranks wrote them."
    ran = {call.sighting.fields.get("ran_ms") for call in calls.by_rank.values()} - {None}
    stumps = sum(
        call.sighting.shows("watchdog_timeout") and not call.sighting.shows("ran_for")
        for call in calls.by_rank.values()
    )
    orphans = [
        call
        for call in calls.unplaced
        if call.local is None
        and call.sighting.shows("ran_for", "gloo_timeout", "gloo_closed")
        and call.sighting.fields.get("ran_ms") not in ran
    ]
    if len(orphans) > stumps:
        return "some errors have lost their rank's number, so any silent rank may have written one."
    numbers = {call.seq for call in every} - {None}
    if roster.numbers_are_local and (len(numbers) > 1 or calls.has_namesakes):
        return "the ranks count within groups, and they timed out in more than one."
    return None


def _had_enqueued(calls: LoggedCalls) -> RankSet:
    """The ranks whose own count shows that they came to the call that all others timed out in."""
    waits = calls.by_rank.values()
    if not all(call.group == "0" and call.seq and call.op not in POINT_TO_POINT for call in waits):
        return RankSet()
    last = max(call.seq or 0 for call in waits)
    return RankSet(
        rank
        for rank, count in calls.progress.items()
        if count.shows("dump_signal") and int(count.fields["enqueued"]) >= last
    )


def _cut_short(inquiry: Inquiry) -> RankSet:
    """The ranks that began a traceback, and whose error cannot be read."""
    began, explained = set(), set()
    for each in inquiry.sightings:
        if each.rank is not None and each.shows("traceback"):
            began.add(each.rank)
        elif each.shows("exception") and each.fields["exception"] != "RuntimeError":
            explained.add(each.rank)
    return RankSet(began - explained)


def _is_known(ranks: RankSet, roster: Roster) -> bool:
    return roster.is_certain or not ranks - roster.present or roster.workers == 2


def _are_all_culprits(suspects: RankSet, waiting: RankSet, roster: Roster) -> bool:
    """A launcher ends the rest at the first exit, so under one some victims are silent too."""
    few = 3 * len(suspects) <= len(waiting)
    return few and not roster.ends_all_at_once and not suspects - roster.present


def _why_nobody(groups: dict[str | None, list[LoggedCall]], roster: Roster, quiet: RankSet) -> str:
    if quiet:
        return "the logs do not say who else is in the group that was waiting."
    if len(groups) > 1:
        return (
            "every rank was waiting, but in different groups: they may issue the groups' "
            "collectives in different orders."
        )
    everyone = "every rank" if roster.is_certain else "every rank in these logs"
    larger = (
        ""
        if roster.is_certain
        else f" If the job had more than {roster.world_size}, suspect the rest."
    )
    return f"{everyone} was waiting, so none stands out by its silence.{larger}"
