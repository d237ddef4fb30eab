"""Who is to blame for the first failure. Each kind of failure has its own way of telling."""

from dataclasses import replace

from hangsim.diagnosis.causality import LOGGED
from hangsim.scenarios import RankSet

from ..logs.sightings import EXCEPTION
from ..operations import POINT_TO_POINT
from ..reconstruction.inquiry import Inquiry
from ..reconstruction.raised import is_timeout
from ..result import Verdict
from . import absence, mismatch, store
from .exits import Exits

_SHARED_CAUSES = ("shm_exhausted", "setup_error", "heartbeat_timeout")
"""The rank that reports one of these may only have been the first to run into it."""


def verdict_of(inquiry: Inquiry) -> Verdict:
    failure = inquiry.failure
    sign = failure.clearest.sign
    if sign.blames_nobody:
        return Verdict(sign.blames_nobody)
    if sign.blames_writer and (writers := _writers(inquiry)):
        return Verdict(sign.blames_writer, writers, "medium", "failed")
    match failure.symptom:
        case "collective_timeout":
            shown = absence.named(inquiry) or mismatch.timed_out(inquiry) or absence.behind(inquiry)
            return shown or _unless_ahead(_awaited(inquiry), inquiry)
        case "store_timeout" if failure.shows("id_fetch"):
            return store.owing_the_id(inquiry)
        case "peer_lost" | "store_timeout":
            return _awaited(inquiry)
        case "mismatch":
            return (
                mismatch.timed_out(inquiry)
                or mismatch.of_models(inquiry)
                or mismatch.fingerprinted(inquiry)
            )
        case "rendezvous_timeout":
            return store.not_joined(inquiry)
        case "store_lost":
            return store.host(inquiry)
        case "network_error":
            return Verdict("a link has two ends, and the log does not show which one failed.")
        case "killed" if not failure.shows("loader_killed"):
            return Exits(inquiry).killed()
        case _:
            return _unless_preceded(_failed_by_itself(inquiry), inquiry)


def _awaited(inquiry: Inquiry) -> Verdict:
    verdict = absence.silent(inquiry)
    if verdict.culprits:
        return verdict
    return Exits(inquiry).left_silently() or absence.late_root(inquiry) or verdict


def _unless_ahead(verdict: Verdict, inquiry: Inquiry) -> Verdict:
    """Rank 0 alone in a collective looks the same whether the rest are late or never make it."""
    call = inquiry.calls.by_rank.get(0)
    is_alone = len(inquiry.waiting) == 1 and inquiry.quiet and not inquiry.calls.unplaced
    if not (call and call.op and call.op not in POINT_TO_POINT and is_alone):
        return verdict
    confidence = "medium" if verdict.confidence == "high" else verdict.confidence
    return replace(verdict, confidence=confidence, hint="maybe_ahead")


def _failed_by_itself(inquiry: Inquiry) -> Verdict:
    failure, roster = inquiry.failure, inquiry.roster
    if failure.first.weak and failure.first.is_launchers:
        return Exits(inquiry).left_silently() or Verdict("the first to exit is often a victim.")
    if failure.first.weak:
        return Verdict("its writer may be the victim of an error that is not in these logs.")
    ranks = _writers(inquiry)
    if not ranks:
        unnamed = Verdict("the message does not say which rank wrote it.")
        exits = Exits(inquiry)
        first = exits.first_to_abort() if failure.clearest.sign.aborts else exits.first_to_raise()
        return first or _missed_by_the_rest(inquiry) or unnamed
    if failure.symptom == "heartbeat_timeout" and len(ranks) > max(2, roster.world_size / 2):
        return Verdict("most ranks' watchdogs were stuck, as when all wait for something else.")
    if failure.first.sign is EXCEPTION:
        return _raised_unknown(inquiry, ranks)
    if spreads := failure.clearest.sign.spreads:
        return _may_have_spread(inquiry, ranks, spreads)
    by_local = roster.numbers_are_local and failure.first.local is not None
    return Verdict(
        "no wait for another rank causes that error.",
        ranks,
        "medium" if by_local or failure.symptom in _SHARED_CAUSES else "high",
        "failed",
    )


def _may_have_spread(inquiry: Inquiry, ranks: RankSet, how: str) -> Verdict:
    rest = inquiry.roster.world - ranks - inquiry.waiting
    if len(ranks) > 1 and rest and 2 * len(ranks) > inquiry.roster.world_size:
        return Verdict(f"{how}, so suspect {rest.label}, which logged no error.")
    return Verdict(f"its GPU reported the error, though {how}.", ranks, "medium", "failed")


def _unless_preceded(verdict: Verdict, inquiry: Inquiry) -> Verdict:
    """An exception has no time, so of two ranks' own failures either may have been the first."""
    ranks, first, exits = verdict.culprits, inquiry.failure.first, Exits(inquiry)
    if not ranks or first.at_s is not None:
        return verdict
    rival = exits.killed_besides(ranks)
    if first.may_be_of_restart:
        own = (e for e in inquiry.sightings if e.symptom in LOGGED.own and not e.weak)
        rival = rival or next((e for e in own if e.rank is not None and e.rank not in ranks), None)
    if rival:
        doubt = " But another failure shows too, and may have come first."
        evidence = (*verdict.evidence, rival.as_evidence("another failure"))
        return replace(verdict, reason=verdict.reason + doubt, confidence="low", evidence=evidence)
    if first.may_be_of_restart and not exits.may_have_ended(ranks):
        doubt = " But another rank's exit ended the first attempt, so it may be a restart's error."
        return replace(verdict, reason=verdict.reason + doubt, confidence="low")
    return verdict


def _missed_by_the_rest(inquiry: Inquiry) -> Verdict | None:
    """One error without a writer, and then one rank that all others wait for."""
    if inquiry.failure.symptom in _SHARED_CAUSES or not inquiry.waiting:
        return None
    ranks = absence.silent(inquiry).culprits
    if len(ranks) != 1 or ranks != inquiry.quiet:
        return None
    reason = f"it does not say who wrote it, but all others then waited for {ranks.label}."
    return Verdict(reason, ranks, "medium", "failed")


def _raised_unknown(inquiry: Inquiry, ranks: RankSet) -> Verdict:
    """Words that are not in the catalogue may be those of a wait, so this is never sure."""
    rest = inquiry.roster.world - ranks - inquiry.waiting
    if len(ranks) > 2 and len(rest) == 1:
        reason = f"if that error comes of waiting, suspect {rest.label}, which alone is silent."
        return Verdict(reason, ranks, "low", "failed")
    if is_timeout(inquiry.failure.first):
        reason = "it is a timeout, and the log does not say whether it waited for another rank."
        return Verdict(reason, ranks, "low", "failed")
    return Verdict("that error is not known to come of waiting.", ranks, "medium", "failed")


def _writers(inquiry: Inquiry) -> RankSet:
    return RankSet(each.rank for each in inquiry.failure.at_first if each.rank is not None)
