"""Keeps the first attempt of a restarted job apart from those that followed.

torchrun says that it restarts only at log level INFO, and a rank's own file just goes on. So the
line between attempts is mostly worked out: from an agent that fails twice, and a rank that dies
twice. A loop, Slurm or Kubernetes may also start the launcher itself again, into the same log.
"""

import re
from collections import defaultdict

from ..logs.sightings import Sighting
from ..logs.transcript import Transcript
from ..result import Evidence
from .failure import exit_code, first_failure, scheduler_ends, seconds_between
from .weighing import FATAL_CODES, weigh

_FOLDER = re.compile(r"(?:^|[/\\])attempt_(\d{1,6})[/\\]")
_SLACK_S = 2
"""How long after its first worker's exit an attempt may still be heard from."""
_OWN = ("user_error", "setup_error", "oom", "cuda_error", "shm_exhausted")
_STARTS = ("torchrun_start", "deepspeed_start")
_EXITS = ("torchrun_failed", "torchrun_report", "deepspeed_failed")
_OF_STARTING = ("gloo_refused", "socket_refused", "no_interface", "store_barrier")


class Attempts:
    """A job's messages, weighed: those of its first attempt, and what became of the next."""

    def __init__(self, transcript: Transcript, notes: list[str]) -> None:
        sightings = transcript.sightings
        ends = _ends_of_first(sightings)
        later = _in_later_folders(sightings) | _after(ends, sightings)
        self.first = [each for each in sightings if each.place not in later]
        survived = weigh(self.first, transcript)
        weigh([each for each in sightings if each.place in later], transcript)
        guessed = _unstamped_later(self.first, sightings, ends) if ends else set()
        self.are_guessed = bool(guessed)
        """Whether errors without a time were put in a later attempt, leaving their ranks silent."""
        if guessed:
            later |= guessed
            later |= _tracebacks_of(later, sightings)
            self.first = [each for each in self.first if each.place not in later]
        if ends:
            _mark_undated(self.first, ends)
        self.later_failure: Evidence | None = None
        if ends or later:
            notes.append("The job was restarted. This is about its first attempt.")
        if failure := first_failure([each for each in sightings if each.place in later]):
            shows = f"after a restart, the job failed again ({failure.symptom})"
            self.later_failure = failure.clearest.as_evidence(shows)
        elif failure := first_failure(_after_scheduler(self.first)):
            shows = f"after that, an echo or the next start's failure ({failure.symptom})"
            self.later_failure = failure.clearest.as_evidence(shows)
        if survived:
            notes.append(
                f"The job went on after the error at {survived[0].file}:{survived[0].line}"
                + f" and {len(survived) - 1} more" * (len(survived) > 1)
                + ", so that is not counted."
            )


def _after_scheduler(sightings: list[Sighting]) -> list[Sighting]:
    """What ranks wrote once the scheduler had ended the job. A requeued job may append to a log."""
    errors = [each for each in sightings if each.symptom and not each.weak]
    ends = scheduler_ends(errors)
    after = (each for each in errors if each.place > ends.get(each.file, each).place)
    return [each for each in after if each.symptom not in ("killed", "peer_lost", "store_lost")]


def _in_later_folders(sightings: list[Sighting]) -> set[int]:
    """torchrun --log-dir gives each attempt a folder."""
    files = {each.file for each in sightings if each.symptom}
    numbers = {file: int(match[1]) for file in files if (match := _FOLDER.search(file))}
    first = min(numbers.values(), default=0)
    return {
        each.place
        for each in sightings
        if (match := _FOLDER.search(each.file)) and int(match[1]) > first
    }


def _ends_of_first(sightings: list[Sighting]) -> dict[str, Sighting]:
    """In each launcher's log that shows a restart, the last line of the first attempt."""
    by_file: dict[str, list[Sighting]] = defaultdict(list)
    for each in sightings:
        if each.shows("torchrun_restart", "torchrun_signal", "root_cause", *_STARTS, *_EXITS):
            by_file[each.file].append(each)
    ends = {}
    for file, lines in by_file.items():
        relaunch = _end_of_launch(lines)
        launch = [each for each in lines if not relaunch or each.place <= relaunch.place]
        own = [each for each in launch if not each.shows("torchrun_report", *_STARTS)]
        if end := _end_in(own) or relaunch:
            ends[file] = end
    return ends


def _end_of_launch(lines: list[Sighting]) -> Sighting | None:
    """The last exit of a launcher that was then started anew.

    The next node's log may follow too, but its launcher started earlier, and has other ranks.
    """
    exits = [each for each in lines if each.shows(*_EXITS)]
    stamped = next((each for each in exits if each.at_s is not None), None)
    if stamped is None:
        return None
    for each in lines:
        is_later = each.place > stamped.place and (seconds_between(stamped, each) or 0) > 0
        if is_later and each.shows(*_STARTS):
            return [end for end in exits if end.place < each.place][-1]
    first_failures: dict[int, Sighting] = {}
    last_reports: dict[int, Sighting] = {}
    failed = stamped
    for each in exits:
        if not each.shows("torchrun_report"):
            failed = each
        elif {"rank", "local_rank"} <= each.fields.keys():
            node = int(each.fields["rank"]) - int(each.fields["local_rank"])
            before = first_failures.setdefault(node, failed)
            if (apart_s := seconds_between(before, failed) or 0) > _SLACK_S:
                # Another node's exit belongs to the launch whose end it is nearer to.
                return max(
                    (
                        last_reports[other]
                        for other, failure in first_failures.items()
                        if (seconds_between(before, failure) or 0) < apart_s / 2
                    ),
                    key=lambda report: report.place,
                )
            last_reports[node] = each
    return None


def _end_in(lines: list[Sighting]) -> Sighting | None:
    if announced := next((each for each in lines if each.shows("torchrun_restart")), None):
        return announced
    failures = [each for each in lines if each.shows("torchrun_failed")]
    if not failures:
        return None
    first = failures[0]
    # An agent that gives up prints its report. One that is heard again has started new workers.
    reports = sum(each.shows("root_cause") for each in lines)
    restarted = len(failures) > reports > 0
    end, agents = first, {_agent(first): first}
    for each in failures[1:]:
        elapsed_s = seconds_between(first, each)
        if _agent(each) in agents or elapsed_s is None or elapsed_s > _SLACK_S:
            break
        end = agents[_agent(each)] = each
    if "agent_pid" in first.fields:
        own = [each for each in lines if each.place > agents.get(_agent(each), each).place]
        # In containers the agents of all nodes may have one process id, and then fail together.
        apart = any((seconds_between(first, each) or 0) > _SLACK_S for each in own)
        restarted = bool(own) and (restarted or (apart and not reports))
    return end if restarted else None


def _agent(sighting: Sighting) -> tuple[int | None, str | None]:
    return sighting.label, sighting.fields.get("agent_pid")


def _after(ends: dict[str, Sighting], sightings: list[Sighting]) -> set[int]:
    """The places of what follows an end in its file, or is stamped after the earliest elsewhere."""
    stamped = [each for each in ends.values() if each.at_s is not None]
    earliest = min(stamped, key=lambda each: each.at_s or 0, default=None)
    later, passed = set(), set()
    for each in sightings:
        if each.file in ends:
            if each.place > ends[each.file].place:
                later.add(each.place)
        elif each.file in passed or (
            earliest and (seconds_between(earliest, each) or 0) > _SLACK_S
        ):
            passed.add(each.file)
            later.add(each.place)
    return later


def _unstamped_later(
    first: list[Sighting], every: list[Sighting], ends: dict[str, Sighting]
) -> set[int]:
    """In the ranks' own files: what follows a rank's death, and the like errors of other ranks."""
    deaths: dict[tuple[str, int | None], Sighting] = {}
    later = set()
    errors = [each for each in first if each.file not in ends and each.symptom]
    for each in errors:
        if each.shows("exception", "watchdog_exit") and each.at_s is None:
            death = deaths.setdefault((each.file, each.rank), each)
            if death is not each and each.shows("exception"):
                later.add(each.place)
        elif each.shows("watchdog_exit"):
            deaths.setdefault((each.file, each.rank), each)
    kept = {each.place for each in first} - later
    died_twice = {(each.file, each.rank) for each in every if each.place in later}
    kinds = {_kind(each) for each in every if each.symptom and each.place not in kept}
    kinds -= {_kind(deaths[writer]) for writer in died_twice}
    unstamped = [each for each in errors if each.at_s is None and each.shows("exception")]
    guessed = {
        each.place for each in unstamped if _kind(each) in kinds or each.shows(*_OF_STARTING)
    }
    if any(exit_code(end) in FATAL_CODES for end in ends.values()):
        # A kill ended the first attempt, so a rank's own failure would have been the first exit.
        guessed |= {each.place for each in errors if each.at_s is None and each.symptom in _OWN}
    # An exception ends a rank with code 1, so another code is a failure that needs no error.
    codes = {exit_code(each) for each in first if each.shows("torchrun_failed")}
    not_raised = bool(codes) and 1 not in codes
    guessed |= later
    is_left = any(e.symptom and not e.weak and e.place not in guessed for e in first)
    return guessed if is_left or not_raised else later


def _mark_undated(first: list[Sighting], ends: dict[str, Sighting]) -> None:
    """In a rank's own file, only a later line with a time holds an error in the first attempt."""
    dated = set(ends)
    for each in reversed(first):
        if each.at_s is not None or _FOLDER.search(each.file):
            dated.add(each.file)
        each.may_be_of_restart = each.file not in dated


def _tracebacks_of(errors: set[int], sightings: list[Sighting]) -> set[int]:
    """The places of the lines that lead up to the errors at these places."""
    next_error: dict[tuple[str, int | None], int] = {}
    places = set()
    for each in reversed(sightings):
        if each.shows("exception"):
            next_error[each.file, each.rank] = each.place
        elif each.shows("traceback") and next_error.get((each.file, each.rank)) in errors:
            places.add(each.place)
    return places


def _kind(sighting: Sighting) -> tuple[frozenset[str], str | None]:
    return sighting.signs, sighting.fields.get("exception")
