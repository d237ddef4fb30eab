"""Finds an attempt's first error, in causal order."""

import re
import signal
from dataclasses import dataclass

from hangsim.diagnosis import SUPERVISED, ErrorStamp
from hangsim.scenarios import Symptom

from ..evidence.failures import RecordedError
from ..evidence.ledger import Ledger
from ..evidence.process import Process
from ..evidence.reading import Attempt
from ..protocol.record import State

CAUSAL_SLACK_S = SUPERVISED.slack_s
_FAILED_TO_SAVE = re.compile(r"CheckpointException ranks:dict_keys\(\[([\d, ]+)\]\)")


@dataclass(frozen=True)
class Cause:
    """An error that may have been the job's first, and whose it is."""

    error: RecordedError
    #: None if it is said of the whole job.
    process: Process | None
    #: A launcher said it of the process, after the fact.
    is_hearsay: bool = False

    @property
    def stamp(self) -> ErrorStamp:
        rank = self.process.rank if self.process else None
        error = self.error
        is_watchdogs = error.is_logged and error.symptom == "collective_timeout"
        return ErrorStamp(
            error.time, error.symptom, rank, is_hearsay=self.is_hearsay, is_watchdogs=is_watchdogs
        )


def first_error(attempt: Attempt, cancelled: tuple[float, str] | None) -> Cause | None:
    causes = [Cause(error, process) for process in attempt.values() for error in process.errors]
    for process in attempt.values():
        if not (process.life.is_reported and process.life.ended):
            continue
        if process.fate in ("killed", "aborted"):
            causes.append(Cause(_launchers_report(process, "killed"), process, is_hearsay=True))
        elif process.fate == "exited" and process.life.exit_code:
            causes.append(Cause(_launchers_report(process, "user_error"), process, is_hearsay=True))
    if cancelled and cancelled[0] >= min((p.life.started for p in attempt.values()), default=0):
        time, text = cancelled
        causes.append(Cause(RecordedError(time, "killed", text, is_logged=True), None))
    return causes[SUPERVISED.first([cause.stamp for cause in causes])] if causes else None


def _launchers_report(process: Process, symptom: Symptom) -> RecordedError:
    code = process.life.exit_code
    text = f"failed (exitcode: {code}) rank: {process.rank} (pid: {process.python.pid})"
    return RecordedError(process.life.ended or 0.0, symptom, text, is_logged=True)


def surrenders(attempt: Attempt) -> dict[int, float]:
    """The ranks that a watchdog of the script's own ended while they waited for others, and when.

    They are victims, as those are that torch's timeouts end.
    """
    found = {}
    for rank, process in attempt.items():
        if (at := ended_itself(process)) is None:
            continue
        ledger = Ledger(attempt, at)
        if any(
            call.group and call.state != State.DONE and ledger.missing(rank, call)
            for call in process.calls.values()
            if call.began <= at - CAUSAL_SLACK_S
        ):
            found[rank] = at
    return found


def ended_itself(process: Process) -> float | None:
    """When it exited, aborted or raised TimeoutError, if torch had reported nothing to it."""
    if process.errors:
        first = process.errors[0]
        return first.time if first.message.startswith("TimeoutError") else None
    is_own_doing = (
        process.fate in ("exited", "aborted") or process.life.exit_code == -signal.SIGALRM
    )
    return (
        (process.life.leaving or process.life.ended)
        if is_own_doing and not process.life.quit
        else None
    )


def has_failed_by_itself(process: Process, at: float) -> bool:
    errors = [error for error in process.errors if error.time <= at + CAUSAL_SLACK_S]
    if errors:
        return errors[0].symptom in SUPERVISED.own and not _is_anothers(errors[0], process.rank)
    left = process.life.quit or process.life.leaving or process.life.ended
    has_left = left is not None and left <= at + CAUSAL_SLACK_S
    return has_left and process.fate in ("killed", "exited", "aborted")


def _is_anothers(error: RecordedError, rank: int) -> bool:
    """Distributed checkpoint raises one rank's error on all, and says whose it was."""
    named = _FAILED_TO_SAVE.search(error.message)
    return named is not None and rank not in map(int, named[1].split(","))
