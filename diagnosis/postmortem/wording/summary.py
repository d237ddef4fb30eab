"""The facts of the first failure, and the sentence that states them."""

from hangsim.diagnosis.catalogue.signs import SIGNS
from hangsim.diagnosis.causality import TIMEOUTS
from hangsim.diagnosis.vote import Vote
from hangsim.scenarios import RankSet, Symptom, format_duration, parse_duration
from hangsim.scenarios.scenario import Backend

from ..logs.sightings import Sighting
from ..reconstruction.calls import Fingerprint
from ..reconstruction.failure import Failure, exit_code
from ..reconstruction.inquiry import Inquiry
from ..result import Diagnosis, Evidence

# For the messages that have no words of their own in the catalogue.
_HAPPENED: dict[Symptom, str] = {
    "shm_exhausted": "{who} found /dev/shm full",
    "oom": "{who} ran out of GPU memory",
    "cuda_error": "{who} had a CUDA error",
    "mismatch": "{who} found that the calls differed{call}",
    "setup_error": "{who} failed while setting up torch.distributed",
    "user_error": "{who} raised {exception}",
    "killed": "The job was stopped from outside",
    "heartbeat_timeout": "{who} had a watchdog thread that was stuck{length}",
    "network_error": "{who} could not reach {peer}{call}",
    "rendezvous_timeout": "{who} waited{length} for everyone to join",
    "store_lost": "{who} lost the connection to the store",
    "store_timeout": "{who} waited{length} for a key in the store",
    "collective_timeout": "{who} waited{length}{call}",
    "peer_lost": "{who} lost the connection to a peer{call}",
}
_WARNING_LINES = 100
_NCCL_SIGNS = ("work", "id_fetch", "dump_signal", "teardown", "watchdog_stuck", "call_failed")


def summarise(inquiry: Inquiry) -> Diagnosis:
    """All but the verdict."""
    failure, roster = inquiry.failure, inquiry.roster
    call = inquiry.calls.commonest
    op, seq = call.op, call.seq
    if own := [each.fields["own"] for each in failure.sightings if "own" in each.fields]:
        seq, op, _ = Fingerprint.of(Vote.of(own).commonest)
    timeout_s = None
    if failure.symptom in (*TIMEOUTS, "heartbeat_timeout"):
        alike = [each for each in inquiry.sightings if each.symptom == failure.symptom]
        limits = map(_timeout_s, (call.sighting, *failure.sightings, *alike))
        timeout_s = next(filter(None, limits), None)
    monitor = frozenset(
        "monitor_disabled" for each in inquiry.sightings if each.shows("monitor_disabled")
    )
    return Diagnosis(
        symptom=failure.symptom,
        explanation=_what_happened(inquiry, timeout_s, op, seq),
        timeout_s=timeout_s,
        op=op,
        seq=seq,
        world_size=roster.world_size or None,
        backend=_backend(failure.sightings) or _backend(inquiry.sightings),
        launcher=roster.launcher,
        evidence=_evidence(failure) + _last_warning(inquiry),
        echoes=failure.echoes,
        signs=monitor.union(*(each.signs for each in (*failure.sightings, *failure.stalls))),
        torch=_newest_torch(failure),
    )


def _evidence(failure: Failure) -> list[Evidence]:
    first, clearest = failure.first, failure.clearest
    evidence = [first.as_evidence("the first failure")]
    if clearest.sign is not first.sign:
        evidence.append(clearest.as_evidence("the cause"))
    named = next((each for each in failure.at_first if "host" in each.fields), None)
    if named and named.is_launchers and named.fields["host"] not in first.text + clearest.text:
        evidence += [named.as_evidence("the host")] * (named not in (first, clearest))
    if failure.stalls and not first.sign.stall:
        evidence.append(failure.stalls[0].as_evidence("the wait before it"))
    return evidence


def _last_warning(inquiry: Inquiry) -> list[Evidence]:
    """Where torch's words are all that is known, NCCL may have given the cause in its own."""
    failure = inquiry.failure
    if failure.clearest.sign.says or not failure.shows(*_NCCL_SIGNS):
        return []
    warnings = [
        each
        for each in inquiry.sightings
        if each.signs == {"nccl_warning"}
        and each.file == failure.first.file
        and 0 < failure.first.line - each.line <= _WARNING_LINES
    ]
    return [
        each.as_evidence("NCCL's last warning, which may be the cause") for each in warnings[-1:]
    ]


def _timeout_s(sighting: Sighting) -> float | None:
    fields = sighting.fields
    if "timeout_ms" in fields:
        return int(fields["timeout_ms"]) / 1000
    if "timeout" in fields:
        try:
            return parse_duration(fields["timeout"])
        except ValueError:
            return None
    # The store's host gives up once the whole seconds that have passed exceed its timeout.
    seconds = sighting.number("seconds") or sighting.number("timeout_s")
    return float(seconds - sighting.shows("clients_missing")) if seconds else None


def _what_happened(
    inquiry: Inquiry, timeout_s: float | None, op: str | None, seq: int | None
) -> str:
    failure, clearest = inquiry.failure, inquiry.failure.clearest
    shown = (
        sign for sign in SIGNS if sign.symptom == failure.symptom and clearest.shows(sign.name)
    )
    sign = next((sign for sign in (*shown, clearest.sign) if sign.says), None)
    if sign is None and (code := exit_code(clearest)):
        return "A rank " + (
            f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
        )
    ranks = RankSet(
        call.rank
        for call in inquiry.calls.of_failure
        if call.rank is not None
        and (sign is None or call.sighting.shows(sign.name) or clearest.rank is None)
    )
    words = sign.says if sign else _HAPPENED[failure.symptom]
    numbered = f" (sequence number {seq})" if seq is not None else ""
    unnamed = " in a collective" if failure.symptom == "collective_timeout" and not sign else ""
    length = " too long" * (failure.symptom in TIMEOUTS)
    if timeout_s:
        length = f" {'for ' * (failure.symptom == 'heartbeat_timeout')}{format_duration(timeout_s)}"
    function = clearest.fields.get("function")
    return words.format(
        who=ranks.label if ranks else "a launcher" if clearest.is_launchers else "a rank",
        length=length,
        call=(f" in {op}" if op else unnamed) + numbered,
        peer=clearest.fields.get("address", "a peer"),
        function=f" in {function}" if function else "",
        exception=clearest.fields.get("exception", "an error"),
    )


def _backend(sightings: list[Sighting]) -> Backend | None:
    if any(each.fields.get("ccl", "NCCL") != "NCCL" for each in sightings):
        return None
    if any(each.shows(*_NCCL_SIGNS) for each in sightings):
        return "nccl"
    signs = (sign for each in sightings for sign in each.signs)
    return "gloo" if any(sign.startswith(("gloo_", "monitored_")) for sign in signs) else None


def _newest_torch(failure: Failure) -> str | None:
    for each in failure.sightings:
        if each.shows("ran_for") and "op" in each.fields and "numel_in" not in each.fields:
            return "2.0" if "Numel" not in each.text else None
        if each.shows("barrier_wait"):
            return "2.0"
        if each.shows("store_timeout") and "timeout_ms" not in each.fields:
            return "2.4"
    return None
