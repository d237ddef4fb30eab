"""Culprits where ranks made different calls: the minority, or all of them on a tie."""

from collections import defaultdict

from hangsim.diagnosis.grammar import predicate
from hangsim.diagnosis.vote import Vote, minority
from hangsim.scenarios.steps import ROOTED

from ..operations import POINT_TO_POINT
from ..reconstruction.calls import Fingerprint, LoggedCall
from ..reconstruction.inquiry import Inquiry
from ..result import Confidence, Verdict


def timed_out(inquiry: Inquiry) -> Verdict | None:
    """Neither NCCL nor gloo compares calls, so different ones simply time out together."""
    by_rank, quiet = inquiry.calls.by_rank, inquiry.quiet
    if inquiry.calls.has_namesakes or inquiry.calls.are_folded:
        return None
    meetings: dict[tuple[str | None, int | None], dict[int, LoggedCall]] = defaultdict(dict)
    for rank, call in by_rank.items():
        known_group = call.group is not None or call.local in (None, rank)
        # gloo gives no sequence number, and a rank that has gone ahead is in another call too.
        comparable = call.seq is not None or (not quiet and inquiry.roster.looks_whole)
        if known_group and comparable and call.op and call.op not in POINT_TO_POINT:
            meetings[call.group, call.seq][rank] = call
    for (_, seq), calls in meetings.items():
        sized = all(call.signature != call.op for call in calls.values())
        names = {rank: call.signature if sized else _variant(call) for rank, call in calls.items()}
        vote, odd = Vote.of(names.values()), minority(names)
        unheard = inquiry.roster.world_size - len(calls)
        if (
            not odd
            or (unheard and not vote.stands_without(unheard))
            or (seq is None and len(odd) > 1)
        ):
            continue
        one = odd.first
        others = (rank for rank in calls if names[rank] != names[one])
        other = min(others, key=lambda rank: rank in odd)
        rest = f"rank {other}" if vote.is_tie else "the others"
        confidence: Confidence = "high" if seq is not None and not vote.is_tie else "medium"
        doubt = " Neither side is the majority." * vote.is_tie
        if seq is None and calls[one].op in ROOTED:
            confidence, doubt = "low", " Or one of them skipped it, and the rest had finished it."
        return Verdict(
            f"rank {one} called {names[one]} where {rest} called {names[other]}.{doubt}",
            odd,
            confidence,
            "mismatch",
            (
                calls[one].sighting.as_evidence("one call"),
                calls[other].sighting.as_evidence("another call"),
            ),
        )
    return None


def _variant(call: LoggedCall) -> str | None:
    """Where no sizes are logged, a list's all_gather is still another call than a tensor's."""
    return f"{call.op} on one tensor" if call.sighting.fields.get("op", "")[:1] == "_" else call.op


def of_models(inquiry: Inquiry) -> Verdict | None:
    """Each rank that DDP stops gives its own count of parameters, and the first that differs."""
    reports = [
        each
        for each in inquiry.failure.sightings
        if {"local", "count", "other"} <= each.fields.keys() and each.rank == each.local
    ]
    counts = {int(each.fields["other"]): each.fields["other_count"] for each in reports}
    counts |= {int(each.fields["local"]): each.fields["count"] for each in reports}
    unheard = max(0, inquiry.roster.world_size - len(counts))
    if not (odd := minority(counts)) or not Vote.of(counts.values()).stands_without(unheard):
        return None
    reason = predicate(odd, "has another number of parameters than the rest.")
    return Verdict(reason, odd, "medium" if unheard else "high", "mismatch")


def fingerprinted(inquiry: Inquiry) -> Verdict:
    """Under TORCH_DISTRIBUTED_DEBUG=DETAIL each rank gives its own call and one that differs."""
    needed = {"own", "others", "local", "other"}
    reports = [each for each in inquiry.failure.sightings if needed <= each.fields.keys()]
    places = {each.local: each.rank for each in reports}
    if not reports or len(places) < len({(each.local, each.rank) for each in reports}):
        return Verdict("the messages do not say which global ranks' calls differed.")
    is_world = all(local == rank for local, rank in places.items())
    texts = {int(each.fields["other"]): each.fields["others"] for each in reports if is_world}
    # What a rank says of another's call is often incomplete or garbled, so its own word counts.
    texts |= {each.rank: each.fields["own"] for each in reports if each.rank is not None}
    calls = {rank: Fingerprint.of(text) for rank, text in texts.items()}
    shaped = all(call.shape for call in calls.values())
    odd = (
        minority({rank: call.op for rank, call in calls.items()})
        or minority({rank: call.shape if shaped else None for rank, call in calls.items()})
        or minority({rank: call.seq for rank, call in calls.items()})
    )
    unheard = inquiry.roster.world_size - len(calls)
    is_tie = len(odd) == len(calls)
    if not odd or (is_tie and unheard > 0):
        return Verdict("too few ranks spoke to tell whose call is the odd one.")
    ops = " against ".join(dict.fromkeys(str(call.op) for _, call in sorted(calls.items())))
    what = ops if " " in ops else "in shape, type or sequence number"
    if is_tie:
        reason = f"{odd.label} made different calls ({what}), and neither side is the majority."
    else:
        reason = f"{odd.label} made another call than the rest ({what})."
    return Verdict(reason, odd, "medium" if is_tie or unheard > 0 else "high", "mismatch")
