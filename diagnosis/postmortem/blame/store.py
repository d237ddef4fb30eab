"""Culprits of the store's errors: who owed a key, who had not joined, and who hosted it."""

from collections import defaultdict

from hangsim.scenarios import RankSet

from ..reconstruction.calls import LoggedCall
from ..reconstruction.inquiry import Inquiry
from ..result import Confidence, Verdict
from .absence import placed


def owing_the_id(inquiry: Inquiry) -> Verdict:
    """A group's first rank publishes NCCL's id when it comes to the group's first collective."""
    groups: dict[tuple[str | None, str], list[LoggedCall]] = defaultdict(list)
    for call in inquiry.calls.of_failure:
        if call.sighting.shows("id_fetch"):
            groups[call.group, call.sighting.fields.get("key", "0")].append(call)
    leaders = [_leader(key, members) for (_, key), members in groups.items()]
    ranks = RankSet(rank for rank in leaders if rank is not None) - inquiry.waiting
    if not ranks:
        return Verdict("they waited for their group's first rank, which the log does not name.")
    unheard = (inquiry.quiet & inquiry.roster.present) - ranks
    in_pairs = any(":" in key for _, key in groups)
    # A launcher may have ended a few of the waiting ranks before they could say so.
    excused = len(inquiry.waiting) // 2 if inquiry.roster.ends_all_at_once else 0
    elsewhere = len(unheard & inquiry.roster.named_by_file) > excused
    if elsewhere or (in_pairs and (unheard or len(ranks) > 1)):
        return Verdict(
            f"{ranks.label} should have published it, but may itself have been waiting, where no "
            "timer runs, for another rank that logged nothing."
        )
    confidence: Confidence = "medium"
    if unheard or len(ranks) > 1:
        confidence = "low"
    elif not in_pairs and all(group == "0" for group, _ in groups) and len(inquiry.waiting) > 1:
        # The first rank may be waiting for one that failed in another way.
        alike = len(inquiry.calls.of_failure) >= len(inquiry.waiting)
        confidence = "high" if alike else "medium"
    reason = f"{ranks.label} should have published it, and had not come to that call."
    return Verdict(reason, ranks, confidence, "absent")


def not_joined(inquiry: Inquiry) -> Verdict:
    failure = inquiry.failure
    count = next((e.fields for e in failure.sightings if {"joined", "size"} <= e.fields.keys()), {})
    if not count and failure.shows("no_server"):
        return Verdict("its host (rank 0 or its launcher) was late, gone, or not at that address.")
    if not count:
        return Verdict("the log does not say who had joined.")
    joined, size = int(count["joined"]), int(count["size"])
    # Those that timed out inside the store had reached it. Its host counts as one.
    inside = RankSet([0] * failure.shows("clients_missing")) | RankSet(
        each.rank
        for each in inquiry.sightings
        if each.rank is not None and each.symptom and each.shows("barrier_count", "store_timeout")
    )
    counts_ranks = size >= inquiry.roster.world_size and not failure.first.is_launchers
    if counts_ranks and 1 < len(inside) == joined < size:
        missing = RankSet(range(size)) - inside
        reason = f"{missing.label} had not joined: the others are all accounted for."
        return Verdict(reason, missing, "medium", "absent")
    if joined == 1 and failure.shows("no_server"):
        return Verdict(
            "the host saw nobody and the others never saw the host. One side was late, or the "
            "address does not lead to it."
        )
    if joined > size:
        return Verdict(
            f"{joined} joined a job of {size}, so jobs share a store or a world size is wrong."
        )
    return Verdict(f"only {joined} of {size} had joined, and the log does not say which.")


def host(inquiry: Inquiry) -> Verdict:
    lost = RankSet(each.rank for each in inquiry.failure.sightings if each.rank is not None)
    left = [each for each in inquiry.sightings if each.shows("left") and each.rank == 0]
    all_others = len(lost) > 1 and inquiry.roster.world - lost == RankSet([0])
    hosted_by_rank = inquiry.roster.launcher != "torchrun" and not inquiry.failure.first.weak
    if not (hosted_by_rank and lost and 0 not in lost and (left or all_others)):
        return Verdict("its host had ended, which is rank 0 or, under torchrun, its launcher.")
    return Verdict(
        "rank 0 hosts the store unless a launcher does, and had ended without losing it.",
        RankSet([0]),
        "medium",
        "absent",
        tuple(each.as_evidence("rank 0 leaves") for each in left[:1]),
    )


def _leader(key: str, members: list[LoggedCall]) -> int | None:
    if ":" in key:
        # A pair's own communicator. Its key holds their ranks in the group.
        low, high = map(int, key.split(":"))
        return low if members[0].group == "0" or members[0].rank == high else None
    if members[0].group == "0" or all(call.local in (None, call.rank) for call in members):
        return 0
    return placed(members, 0)
