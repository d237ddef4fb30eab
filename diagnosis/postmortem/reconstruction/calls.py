"""Which call each rank was in when the job failed, as far as its own messages say."""

from dataclasses import dataclass
from typing import NamedTuple

from hangsim.diagnosis.causality import WAITING
from hangsim.diagnosis.vote import Vote

from ..logs.sightings import Sighting
from ..operations import SAME_SIZE_EVERYWHERE, op_named
from .failure import Failure, seconds_between

_CLOCK_SLACK_S = 2


@dataclass(frozen=True)
class LoggedCall:
    """The collective or transfer that a rank's error says it was in."""

    rank: int | None
    local: int | None
    group: str | None
    seq: int | None
    op: str | None
    signature: str
    """Equal for the calls of one collective."""
    sighting: Sighting


class Fingerprint(NamedTuple):
    """A call as TORCH_DISTRIBUTED_DEBUG=DETAIL describes it."""

    seq: int | None
    op: str | None
    shape: str

    @classmethod
    def of(cls, text: str) -> "Fingerprint":
        number, _, call = text.partition("OpType=")
        name, _, shape = call.partition(",")
        digits = number.removeprefix("SequenceNumber=").rstrip(",")
        return cls(int(digits) if digits else None, op_named(name), shape)


class LoggedCalls:
    """What the ranks were waiting in when the job failed, and how far the others had come."""

    def __init__(self, sightings: list[Sighting], failure: Failure) -> None:
        self.progress: dict[int, Sighting] = {}
        """Each rank's first count of the default group's collectives."""
        self.by_rank: dict[int, LoggedCall] = {}
        """The ranks that were waiting for others at the first failure."""
        self.unplaced: list[LoggedCall] = []
        """The calls whose global rank is not known."""
        groups: dict[tuple[int | None, int | None], str | None] = {}
        for each in sightings:
            if each.shows("work_status", "watchdog_exit") and each.group:
                groups.setdefault((each.rank, each.local), each.group)
            if each.rank is not None and "enqueued" in each.fields and each.group in (None, "0"):
                self.progress.setdefault(each.rank, each)
        late = set()
        for each in sightings:
            if not _shows_waiting(each) or each.rank in late:
                continue
            call = _call(each, each.group or groups.get((each.rank, each.local)))
            if each.rank is None:
                self.unplaced.append(call)
            elif each.rank not in self.by_rank and _began_after(each, failure.first):
                late.add(each.rank)
            elif each.rank not in self.by_rank or _tells_more(call, self.by_rank[each.rank]):
                self.by_rank[each.rank] = call
        timed = {
            (each.rank, each.fields.get("seq"), each.fields["ran_ms"])
            for each in sightings
            if "ran_ms" in each.fields and each.rank is not None
        }
        self.has_namesakes = len({(rank, seq) for rank, seq, _ in timed}) < len(timed)
        """Whether two processes timed out under one number, as members of two groups do."""
        self.are_folded = any(each.stands_for_many and each.symptom for each in sightings)
        """Whether Ray has printed one line for several ranks."""
        self.of_failure = [
            call
            for call in (*self.by_rank.values(), *self.unplaced)
            if call.sighting.symptom == failure.symptom and call.sighting.weak == failure.first.weak
        ] or [_call(each, each.group) for each in failure.sightings]

    @property
    def commonest(self) -> LoggedCall:
        """The call that most of the first failure's ranks were in."""
        calls = [call for call in self.of_failure if call.op] or self.of_failure
        usual = Vote.of((call.seq, call.signature) for call in calls).commonest
        return next(call for call in calls if (call.seq, call.signature) == usual)


def _shows_waiting(sighting: Sighting) -> bool:
    if sighting.shows("dump_signal"):
        pending = sighting.fields.get("enqueued") != sighting.fields.get("completed")
        return pending or sighting.shows("own_dump")
    echo = sighting.shows("work_status", "teardown", "monitored_barrier_member", "id_fetch")
    return sighting.symptom in WAITING and (echo or not sighting.weak)


def _began_after(sighting: Sighting, first: Sighting) -> bool:
    """A rank that comes to a collective after others have given up on it times out too, later."""
    elapsed_s, ran_ms = seconds_between(first, sighting), sighting.number("ran_ms")
    return bool(elapsed_s and ran_ms and elapsed_s - ran_ms / 1000 > _CLOCK_SLACK_S)


def _tells_more(call: LoggedCall, known: LoggedCall) -> bool:
    """Old releases log every queued work, in no order. The lowest is the one that was running."""
    if known.sighting.weak or known.op is None:
        return not call.sighting.weak and call.op is not None
    close = (seconds_between(known.sighting, call.sighting) or 0) <= _CLOCK_SLACK_S
    comparable = close and call.op and (call.group, call.local) == (known.group, known.local)
    return bool(comparable and call.seq and known.seq and call.seq < known.seq)


def _call(sighting: Sighting, group: str | None) -> LoggedCall:
    op = sighting.op
    if sighting.shows("monitored_barrier_root", "monitored_barrier_member"):
        op = "monitored_barrier"
    numel = sighting.fields.get("numel_in")
    sized = op in SAME_SIZE_EVERYWHERE
    signature = f"{op} of {int(numel):,} element{'s' * (numel != '1')}" if numel and sized else op
    seq = sighting.number("seq")
    return LoggedCall(sighting.rank, sighting.local, group, seq, op, signature or "", sighting)
