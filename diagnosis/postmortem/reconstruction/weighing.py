"""Which of an attempt's messages count as errors, and which the job survived or asked for."""

import signal

from hangsim.diagnosis.catalogue.signs import SCHEDULER_ENDS

from ..logs.sightings import EXCEPTION, Sighting
from ..logs.transcript import Transcript
from .failure import exit_code
from .raised import count_hearsay, weigh_exceptions
from .stalls import weigh_stalls

# Not SIGABRT or SIGTERM: a watchdog and a launcher end victims with those.
FATAL_CODES = (-4, -7, -8, -9, -11, 137, 139)


def weigh(sightings: list[Sighting], transcript: Transcript) -> list[Sighting]:
    """Settles each one's symptom and weight. Returns the errors that the job went on after."""
    _weigh_exits(sightings)
    weigh_exceptions(sightings)
    _weigh_warnings(sightings)
    weigh_stalls(sightings, transcript)
    count_hearsay(sightings)
    survived = _survived(sightings, transcript)
    for each in survived:
        each.symptom = None
    _weigh_echoes(sightings)
    _weigh_spread(sightings)
    return survived


def _weigh_exits(sightings: list[Sighting]) -> None:
    """An exit is a failure in its own right only if nobody had been asked to bring it about."""
    accounted: set[tuple[str, str | None]] = set()
    stopped: set[str] = set()
    exited: set[str] = set()
    for each in sightings:
        process = each.file, each.fields.get("pid")
        if each.shows("stopped", "cancelled", "node_failure", *SCHEDULER_ENDS):
            stopped.add(each.file)
        elif each.symptom == "rendezvous_timeout" and each.file in exited:
            each.weak = True
        elif each.shows("rendezvous_lost") and each.file in exited:
            each.symptom = None  # The store's host left, as its own workers had failed.
        code = exit_code(each)
        listed_victim = code == -signal.SIGTERM and each.shows("torchrun_report")
        if code and process not in accounted and not listed_victim:
            each.symptom = "killed" if code < 0 or code in FATAL_CODES else "user_error"
            each.weak = each.file in stopped or code not in FATAL_CODES
            exited.add(each.file)
        if process[1] and each.shows("torchrun_signal", "torchrun_failed"):
            accounted.add(process)


def _weigh_warnings(sightings: list[Sighting]) -> None:
    barrier_passed = {each.file: each.place for each in sightings if each.shows("barrier_done")}
    aborting = any(
        each.shows("watchdog_timeout", "watchdog_stuck", "watchdog_exit") for each in sightings
    )
    for each in sightings:
        if each.sign.unexplained and aborting:
            each.weak = True
        if each.signs <= {"nccl_warning", "socket_closed", "gloo_closed"} or (
            each.shows("port_in_use") and not each.shows("exception")
        ):
            # NCCL warns of closed sockets at any shutdown; all agents but one find a port taken.
            each.weak = each.rank is None or not each.shows("gloo_closed")
        if each.shows("barrier_wait") and each.place < barrier_passed.get(each.file, 0):
            each.symptom = None


def _survived(sightings: list[Sighting], transcript: Transcript) -> list[Sighting]:
    exited = any((exit_code(each) or 0) > 0 for each in sightings)
    survived: list[Sighting] = []
    doubted: list[Sighting] = []
    for each in filter(_can_be_survived, sightings):
        log = transcript.logs[each.file]
        if each.sign is EXCEPTION and not exited and log.training and log.training[-1] > each.line:
            survived.append(each)
        elif log.goes_on_after(each.line):
            (survived if each.weak or not each.shows("exception") else doubted).append(each)
    spared = set(map(id, survived + doubted))
    if any(each.symptom and not each.weak and id(each) not in spared for each in sightings):
        survived += doubted
    return survived


def _can_be_survived(sighting: Sighting) -> bool:
    """A script can catch what is raised, retry what it warns of, and shrink after an OOM."""
    if not sighting.symptom or sighting.uncaught:
        return False
    warning = sighting.weak and sighting.symptom != "collective_timeout"
    caught = (warning or sighting.shows("exception")) and not sighting.is_launchers
    return caught or sighting.sign.survivable


def _weigh_spread(sightings: list[Sighting]) -> None:
    """A GPU that uses a peer's memory fails when that peer is killed."""
    first = next((each for each in sightings if each.symptom and exit_code(each)), None)
    if first and not first.weak and exit_code(first) == -signal.SIGKILL:
        for each in sightings:
            each.weak |= bool(each.sign.spreads and each.uncaught)


def _weigh_echoes(sightings: list[Sighting]) -> None:
    """A library's failure may reach the script as another error, which then stands for it."""
    causes = {echo: each.sign for each in sightings if each.symptom for echo in each.sign.echoes}
    for each in sightings if causes else ():
        name = each.fields["exception"] if each.sign is EXCEPTION else each.sign.name
        if each.symptom and name in causes:
            each.recast(causes[name])
            if each.rank is None:
                each.symptom = None
