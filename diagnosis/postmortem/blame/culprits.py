"""Who is to blame for the first failure. Each kind of failure has its own way of telling."""

from hangsim.scenarios import RankSet

from ..reconstruction.inquiry import Inquiry
from ..result import Verdict
from . import absence, mismatch, store
from .exits import Exits

_SHARED_CAUSES = ("shm_exhausted", "setup_error", "heartbeat_timeout")
"""The rank that reports one of these may only have been the first to run into it."""


def verdict_of(inquiry: Inquiry) -> Verdict:
    failure = inquiry.failure
    match failure.symptom:
        case "collective_timeout":
            shown = absence.named(inquiry) or mismatch.timed_out(inquiry) or absence.behind(inquiry)
            return shown or _awaited(inquiry)
        case "store_timeout" if failure.shows("id_fetch"):
            return store.owing_the_id(inquiry)
        case "peer_lost" | "store_timeout":
            return _awaited(inquiry)
        case "mismatch":
            return mismatch.fingerprinted(inquiry)
        case "rendezvous_timeout":
            return store.not_joined(inquiry)
        case "store_lost":
            return store.host(inquiry)
        case "network_error":
            return Verdict("a link has two ends, and the log does not show which one failed.")
        case "killed" if not failure.shows("loader_killed"):
            return Exits(inquiry).killed()
        case _:
            return _failed_by_itself(inquiry)


def _awaited(inquiry: Inquiry) -> Verdict:
    verdict = absence.silent(inquiry)
    if verdict.culprits:
        return verdict
    return Exits(inquiry).left_silently() or absence.late_root(inquiry) or verdict


def _failed_by_itself(inquiry: Inquiry) -> Verdict:
    failure, roster = inquiry.failure, inquiry.roster
    if failure.first.weak and failure.first.is_launchers:
        return Exits(inquiry).left_silently() or Verdict("the first to exit is often a victim.")
    if failure.shows("port_in_use"):
        return Verdict("the log does not say which process holds the port.")
    if failure.shows("no_algorithm", "invalid_variable"):
        return Verdict("a setting is at fault, and any rank that has it fails so.")
    if failure.first.weak:
        return Verdict("its writer may be the victim of an error that is not in these logs.")
    ranks = RankSet(each.rank for each in failure.at_first if each.rank is not None)
    if not ranks:
        unnamed = Verdict("the message does not say which rank wrote it.")
        return Exits(inquiry).first_to_raise() or unnamed
    if failure.symptom == "heartbeat_timeout" and len(ranks) > max(2, roster.world_size / 2):
        return Verdict("most ranks' watchdogs were stuck, as when all wait for something else.")
    by_local = roster.numbers_are_local and failure.first.local is not None
    return Verdict(
        "no wait for another rank causes that error.",
        ranks,
        "medium" if by_local or failure.symptom in _SHARED_CAUSES else "high",
        "failed",
    )
