"""Which of a job's errors came first, in causal order, and which are its echoes."""

import signal
from collections import Counter
from dataclasses import dataclass

from hangsim.diagnosis.catalogue.signs import SCHEDULER_ENDS, SIGNS
from hangsim.diagnosis.causality import LOGGED, WAITING
from hangsim.scenarios import Symptom

from ..logs.sightings import EXCEPTION, Sighting

_TOGETHER_S = 10
_PLACES = {sign: place for place, sign in enumerate(SIGNS)}
_YEAR_S = 365 * 86400
_SIGNALS = {"SIGILL": 4, "SIGABRT": 6, "SIGBUS": 7, "SIGFPE": 8, "SIGKILL": 9, "SIGSEGV": 11}
_SRUN_CODES = {
    "Killed": -9,
    "OutOfMemory": -9,
    "Segmentationfault": -11,
    "Buserror": -7,
    "Aborted": -6,
    "Terminated": -15,
}


@dataclass(frozen=True)
class Failure:
    """A job's first error, as every rank that had it logged it."""

    symptom: Symptom
    sightings: list[Sighting]
    """Of this symptom, earliest first."""
    echoes: list[Symptom]
    stalls: list[Sighting]
    """Lines which said that the same wait went on, and maybe why."""

    @property
    def first(self) -> Sighting:
        return self.sightings[0]

    @property
    def at_first(self) -> list[Sighting]:
        """Without those that are stamped much later, in another attempt say."""
        first = self.first
        return [e for e in self.sightings if (seconds_between(first, e) or 0) <= _TOGETHER_S]

    @property
    def clearest(self) -> Sighting:
        """The message that says most: a library's own words, where torch's only wrap them."""
        worded = (each for each in self.at_first if each.sign.says and each.sign in _PLACES)
        return min(worded, key=lambda each: _PLACES[each.sign], default=self.first)

    def shows(self, *signs: str) -> bool:
        return any(each.shows(*signs) for each in self.sightings)


def exit_code(sighting: Sighting) -> int | None:
    """What a launcher's report gives. Minus a signal's number, as in `subprocess`."""
    fields = sighting.fields
    if "code" in fields:
        return int(fields["code"])
    if "signal" in fields:
        return -_SIGNALS.get(fields["signal"], signal.SIGTERM)
    if "signal_number" in fields:
        return -int(fields["signal_number"])
    if sighting.shows("srun_failed", "spawn_failed"):
        return _SRUN_CODES.get(fields.get("how", ""), 1)
    return None


def seconds_between(earlier: Sighting, later: Sighting) -> int | None:
    if earlier.at_s is None or later.at_s is None:
        return None
    # torch's stamps have no year, so take the shorter way round, which may cross New Year.
    return (later.at_s - earlier.at_s + _YEAR_S // 2) % _YEAR_S - _YEAR_S // 2


def first_failure(sightings: list[Sighting]) -> Failure | None:
    errors = [each for each in sightings if each.symptom]
    if any(not each.sign.aftermath and each.sign is not EXCEPTION for each in errors):
        errors = [each for each in errors if not each.sign.aftermath]
    ends = scheduler_ends(errors)
    strong = [each for each in errors if not (each.weak or _follows_end(each, ends))]
    if ends and not strong:
        # The scheduler ends a job that something else has stopped.
        stalls = [each for each in errors if each.sign.stall and not _follows_end(each, ends)]
        strong = stalls or [each for each in errors if each.shows(*SCHEDULER_ENDS)]
    candidates = strong or [each for each in errors if not each.weak] or errors
    by_symptom = {
        symptom: alike
        for symptom in ((*LOGGED.own, *WAITING) if strong else (*WAITING, *reversed(LOGGED.own)))
        if (alike := sorted((e for e in candidates if e.symptom == symptom), key=_earliness))
    }
    if not by_symptom:
        return None
    latest = _latest_times(sightings)
    firsts = {symptom: _Firsts(alike, latest) for symptom, alike in by_symptom.items()}
    originals = {
        symptom: [
            each
            for each in (alike if symptom in LOGGED.own else firsts[symptom].of_writers)
            if not any(other != symptom and firsts[other].precede(each) for other in firsts)
        ]
        for symptom, alike in by_symptom.items()
    }
    symptom = next((symptom for symptom in originals if originals[symptom]), next(iter(originals)))
    echoes = Counter(each.symptom for each in errors if not each.weak and each.symptom != symptom)
    return Failure(
        symptom,
        (originals[symptom] if symptom in LOGGED.own else None) or by_symptom[symptom],
        [echo for echo, _ in echoes.most_common() if echo],
        [each for each in errors if each.sign.stall and each.symptom == symptom],
    )


def scheduler_ends(errors: list[Sighting]) -> dict[str, Sighting]:
    """In each file, the first line with which the scheduler ended the job."""
    return {
        each.file: each
        for each in reversed(errors)
        if each.shows(*SCHEDULER_ENDS) or "ended" in each.fields
    }


def _follows_end(error: Sighting, ends: dict[str, Sighting]) -> bool:
    """What a job prints once the scheduler has ended it is an echo, or is of its next start."""
    if error.file in ends:
        return error.place >= ends[error.file].place and not error.shows("node_failure")
    end = next(iter(ends.values()), None)
    return end is not None and (seconds_between(end, error) or 0) > 0


def _latest_times(sightings: list[Sighting]) -> dict[int, Sighting]:
    """By the place of a message without a stamp, the next one in its file that has a stamp."""
    latest, stamped = {}, None
    for each in reversed(sightings):
        if each.at_s is not None:
            stamped = each
        elif stamped and stamped.file == each.file:
            latest[each.place] = stamped
    return latest


class _Firsts:
    """The first sightings of one symptom: of all, of each rank and in each file."""

    def __init__(self, sightings: list[Sighting], latest: dict[int, Sighting]) -> None:
        self._earliest = sightings[0]
        self._latest = latest
        in_order = sorted(sightings, key=lambda each: each.place, reverse=True)
        self._of_rank = {(each.file, each.rank): each for each in in_order}
        self._in_file = {each.file: each for each in in_order}

    @property
    def of_writers(self) -> list[Sighting]:
        """Without the repeats that a rank prints as it goes down, some of which lack its number."""
        firsts = list(self._of_rank.values())
        return [each for each in firsts if each.rank is not None] or firsts

    def precede(self, other: Sighting) -> bool:
        """Whether `other` can be shown to have come later, and so to be an echo."""
        symptom = self._earliest.symptom
        own = self._of_rank.get((other.file, other.rank))
        if own and other.rank is not None and own.place < other.place:
            return True
        if symptom in LOGGED.own and other.symptom not in LOGGED.own:
            return False
        if symptom in WAITING and other.shows("node_failure"):
            return False  # Slurm takes minutes to give up on a node.
        if self._earliest.shows("gloo_timeout") and other.shows("gloo_refused"):
            return True
        # A death is often logged after the closed connections that it caused. So is gloo's timeout,
        # which closes them first.
        if LOGGED.may_echo(symptom) and (
            other.symptom in LOGGED.own or other.shows("gloo_timeout")
        ):
            return False
        if (elapsed_s := seconds_between(self._earliest, other)) is not None:
            return LOGGED.is_later(elapsed_s)
        latest = self._latest.get(other.place)
        if latest and LOGGED.is_later(seconds_between(latest, self._earliest) or 0):
            return False
        # Files are often joined end to end, so order says little about two ranks' own errors.
        first = self._in_file.get(other.file)
        by_order = other.rank is None or other.symptom == "heartbeat_timeout"
        if symptom in ("peer_lost", "collective_timeout") and other.symptom in WAITING:
            by_order = not other.shows("gloo_timeout")
        if first is None or (first.is_launchers and exit_code(first)):
            return False  # A launcher's log may have been put before its ranks'.
        return by_order and first.place < other.place


def _earliness(sighting: Sighting) -> tuple[bool, bool, int]:
    return not sighting.fields, sighting.at_s is None, sighting.at_s or 0
