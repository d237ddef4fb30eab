"""The facts of the first failure, and the sentence that states them."""

from hangsim.diagnosis.causality import TIMEOUTS
from hangsim.diagnosis.vote import Vote
from hangsim.scenarios import RankSet, format_duration, parse_duration
from hangsim.scenarios.scenario import Backend

from ..logs.sightings import Sighting
from ..reconstruction.calls import Fingerprint
from ..reconstruction.failure import Failure, exit_code
from ..reconstruction.inquiry import Inquiry
from ..result import Diagnosis

# The first that a failure shows words it; a symptom's own name stands for the rest.
_HAPPENED = {
    "loader_shm": "had a DataLoader worker run out of shared memory",
    "shm_exhausted": "found /dev/shm full",
    "oom": "ran out of GPU memory",
    "cuda_error": "had a CUDA error",
    "gloo_size": "got a message of another size than expected",
    "nccl_size": "got a message of another size than expected{call}",
    "mismatch": "found that the calls differed{call}",
    "port_in_use": "found the store's port taken",
    "duplicate_gpu": "shared a GPU with another rank",
    "no_algorithm": "found no NCCL algorithm that its settings allow{call}",
    "invalid_variable": "had an environment variable with a value that torch cannot read",
    "setup_error": "failed while setting up torch.distributed",
    "user_error": "raised {exception}",
    "loader_killed": "had a DataLoader worker killed",
    "heartbeat_timeout": "had a watchdog thread that was stuck{length}",
    "ib_completion": "got no answer over InfiniBand{call}",
    "network_error": "could not reach a peer{call}",
    "no_server": "waited{length} for the store to come up",
    "rendezvous_timeout": "waited{length} for everyone to join",
    "store_lost": "lost the connection to the store",
    "id_fetch": "waited{length} for the group's NCCL id",
    "store_timeout": "waited{length} for a key in the store",
    "collective_timeout": "waited{length}{call}",
    "socket_refused": "had a connection to a peer refused{call}",
    "peer_lost": "lost the connection to a peer{call}",
}
_BY_SCHEDULER = {
    "node_failure": "The scheduler ended the job, as one of its nodes had failed",
    "time_limit": "The scheduler ended the job",
    "preempted": "The scheduler preempted the job",
    "requeued": "The scheduler requeued the job",
    "task_failure": "The scheduler ended the job, as one of its tasks had failed",
}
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
    monitor = {"monitor_disabled" for each in inquiry.sightings if each.shows("monitor_disabled")}
    return Diagnosis(
        symptom=failure.symptom,
        explanation=_what_happened(inquiry, timeout_s, op, seq),
        timeout_s=timeout_s,
        op=op,
        seq=seq,
        world_size=roster.world_size or None,
        backend=_backend(failure.sightings) or _backend(inquiry.sightings),
        launcher=roster.launcher,
        evidence=[failure.first.as_evidence("the first failure")],
        echoes=failure.echoes,
        signs=frozenset().union(*(each.signs for each in failure.sightings), monitor),
        torch=_newest_torch(failure),
    )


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
    failure, first = inquiry.failure, inquiry.failure.first
    for sign, words in _BY_SCHEDULER.items():
        if failure.shows(sign):
            return words
    if first.shows("host_oom"):
        return "A process was killed for the host memory that it used"
    if code := exit_code(first):
        return "A rank " + (
            f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
        )
    if failure.symptom == "killed" and not failure.shows("loader_killed"):
        return "The job was stopped from outside"
    key = next(key for key in _HAPPENED if key == failure.symptom or first.shows(key))
    ranks = RankSet(
        call.rank
        for call in inquiry.calls.of_failure
        if call.rank is not None and (key == failure.symptom or call.sighting.shows(key))
    )
    numbered = f" (sequence number {seq})" if seq is not None else ""
    unnamed = " in a collective" if failure.symptom == "collective_timeout" else ""
    happened = _HAPPENED[key].format(
        length=f" {'for ' * (key == 'heartbeat_timeout')}{format_duration(timeout_s)}"
        if timeout_s
        else " too long" * (failure.symptom in TIMEOUTS),
        call=(f" in {op}" if op else unnamed) + numbered,
        exception=first.fields.get("exception", "an error"),
    )
    return (
        f"{ranks.label if ranks else 'a launcher' if first.is_launchers else 'a rank'} {happened}"
    )


def _backend(sightings: list[Sighting]) -> Backend | None:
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
