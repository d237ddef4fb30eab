"""Which of a job's errors came first, in causal order, and which are its echoes."""

import re
import signal
from collections import Counter
from dataclasses import dataclass

from hangsim.diagnosis.catalogue.signs import SCHEDULER_ENDS
from hangsim.diagnosis.causality import LOGGED, WAITING
from hangsim.scenarios import Symptom

from ..logs.sightings import Sighting
from ..logs.transcript import Transcript

_TOGETHER_S = 10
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
# Not SIGABRT or SIGTERM: a watchdog and a launcher end victims with those.
_FATAL_CODES = (-4, -7, -8, -9, -11, 137, 139)
_REPORTS_OF_OTHERS = re.compile(
    r"ChildFailed|Process(Raised|Exited)|CalledProcess|Signal|Ray|Actor|TrainingFailed"
)
_FALLOUT = re.compile(r"Dist|Rendezvous|BrokenPipe|Connection|EOF")
_OF_THE_STACK = re.compile(
    r"NCCL|nccl|[Gg]loo|c10d|DDP expects same model|RuntimeError[: ]*($|\[[/.])"
)


@dataclass(frozen=True)
class Failure:
    """A job's first error, as every rank that had it logged it."""

    symptom: Symptom
    sightings: list[Sighting]
    """Of this symptom, earliest first."""
    echoes: list[Symptom]

    @property
    def first(self) -> Sighting:
        return self.sightings[0]

    @property
    def at_first(self) -> list[Sighting]:
        """Without those that are stamped much later, in another attempt say."""
        first = self.first
        return [e for e in self.sightings if (seconds_between(first, e) or 0) <= _TOGETHER_S]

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


def weighed(transcript: Transcript, notes: list[str]) -> list[Sighting]:
    """The first attempt's sightings, without the errors that the job survived."""
    sightings = _first_attempt(transcript.sightings, notes)
    _weigh_exits(sightings)
    exited = any((exit_code(each) or 0) > 0 for each in sightings)
    barrier_passed = {each.file: each.place for each in sightings if each.shows("barrier_done")}
    survived: list[Sighting] = []
    doubted: list[Sighting] = []
    for each in sightings:
        log = transcript.logs[each.file]
        unexplained = each.symptom == "user_error" and each.shows("exception")
        if unexplained:
            _weigh_exception(each)
        elif each.signs <= {"socket_closed", "gloo_closed"} or (
            each.shows("port_in_use") and not each.shows("exception")
        ):
            # NCCL warns of closed sockets at any shutdown; all agents but one find a port taken.
            each.weak = each.rank is None or not each.shows("gloo_closed")
        if each.shows("barrier_wait") and each.place < barrier_passed.get(each.file, 0):
            each.symptom = None
        if not _can_be_survived(each):
            continue
        if unexplained and not exited and log.training and log.training[-1] > each.line:
            survived.append(each)
        elif log.goes_on_after(each.line):
            (survived if each.weak or not each.shows("exception") else doubted).append(each)
    spared = set(map(id, survived + doubted))
    if any(each.symptom and not each.weak and id(each) not in spared for each in sightings):
        survived += doubted
    if survived:
        notes.append(
            f"The job went on after the error at {survived[0].file}:{survived[0].line}"
            + f" and {len(survived) - 1} more" * (len(survived) > 1)
            + ", so that is not counted."
        )
    for each in survived:
        each.symptom = None
    return sightings


def first_failure(sightings: list[Sighting]) -> Failure | None:
    errors = [each for each in sightings if each.symptom]
    # The scheduler ends a job that something else has stopped. But its signals break connections.
    ends = {each.file: each.place for each in reversed(errors) if each.shows(*SCHEDULER_ENDS)}
    strong = [
        each
        for each in errors
        if not (each.weak or each.shows(*SCHEDULER_ENDS))
        and not (each.place > ends.get(each.file, each.place) and LOGGED.may_echo(each.symptom))
    ]
    if ends and not strong:
        strong = [each for each in errors if each.shows(*SCHEDULER_ENDS)]
    candidates = strong or [each for each in errors if not each.weak] or errors
    by_symptom = {
        symptom: alike
        for symptom in ((*LOGGED.own, *WAITING) if strong else (*WAITING, *reversed(LOGGED.own)))
        if (alike := sorted((e for e in candidates if e.symptom == symptom), key=_earliness))
    }
    if not by_symptom:
        return None
    firsts = {symptom: _Firsts(alike) for symptom, alike in by_symptom.items()}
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
    )


class _Firsts:
    """The first sightings of one symptom: of all, of each rank and in each file."""

    def __init__(self, sightings: list[Sighting]) -> None:
        self._earliest = sightings[0]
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
        # Files are often joined end to end, so order says little about two ranks' own errors.
        first = self._in_file.get(other.file)
        by_order = other.rank is None or other.symptom == "heartbeat_timeout"
        if symptom in ("peer_lost", "collective_timeout") and other.symptom in WAITING:
            by_order = not other.shows("gloo_timeout")
        return bool(by_order and first and not first.is_launchers and first.place < other.place)


def _earliness(sighting: Sighting) -> tuple[bool, bool, int]:
    return not sighting.fields, sighting.at_s is None, sighting.at_s or 0


def _first_attempt(sightings: list[Sighting], notes: list[str]) -> list[Sighting]:
    ends = {each.file: each.place for each in reversed(sightings) if each.shows("torchrun_restart")}
    if ends:
        notes.append("torchrun restarted the job. This is about its first attempt.")
    return [each for each in sightings if each.place <= ends.get(each.file, each.place)]


def _weigh_exits(sightings: list[Sighting]) -> None:
    """An exit is a failure in its own right only if nobody had been asked to bring it about."""
    accounted: set[tuple[str, str | None]] = set()
    stopped: set[str] = set()
    exited: set[str] = set()
    for each in sightings:
        process = each.file, each.fields.get("pid")
        if each.shows("stopped", "node_failure", *SCHEDULER_ENDS):
            stopped.add(each.file)
        elif each.symptom == "rendezvous_timeout" and each.file in exited:
            each.weak = True
        code = exit_code(each)
        listed_victim = code == -signal.SIGTERM and each.shows("torchrun_report")
        if code and process not in accounted and not listed_victim:
            each.symptom = "killed" if code < 0 or code in _FATAL_CODES else "user_error"
            each.weak = each.file in stopped or code not in _FATAL_CODES
            exited.add(each.file)
        if process[1] and each.shows("torchrun_signal", "torchrun_failed"):
            accounted.add(process)


def _can_be_survived(sighting: Sighting) -> bool:
    """A script can catch what is raised, retry what it warns of, and shrink after an OOM."""
    if not sighting.symptom or sighting.uncaught or sighting.is_launchers:
        return False
    warning = sighting.weak and sighting.symptom != "collective_timeout"
    return warning or sighting.shows("exception", "oom", "no_server")


def _weigh_exception(sighting: Sighting) -> None:
    """An exception that the catalogue does not know is the script's own, unless it looks not."""
    kind, function = sighting.fields["exception"], sighting.fields.get("function", "")
    if _REPORTS_OF_OTHERS.match(kind) or "ignored" in sighting.fields:
        sighting.symptom = None
    elif kind == "KeyboardInterrupt":
        sighting.symptom, sighting.weak = "killed", True
    else:
        if function.startswith("init_process_group"):
            sighting.symptom = "setup_error"
        in_a_call = kind == "RuntimeError" and sighting.op is not None
        sighting.weak = bool(
            in_a_call
            or _FALLOUT.match(kind)
            or _OF_THE_STACK.search(sighting.text)
            or not (sighting.uncaught or "traced" in sighting.fields)
        )
