"""Explains a restart that did not bring the job back."""

import os
import re
import textwrap

from ...protocol.record import State
from ...report.causes import first_error
from ..trials.terms import DIR
from ..trials.trial import Blow, TrialRun
from ..trials.visits import WRITES, Trace, named
from .judgement import Judgement, told

WHOLE_OR_NOTHING = (
    "Write a checkpoint under a temporary name, and rename it into place once all of it is "
    "there. Resume only from a whole one, and keep the last until the next is whole."
)
_LONGEST_QUOTE = 200
_LEFTOVER = re.compile(
    r"FileExistsError|Directory not empty|\block(ed|file)?\b|already (exist|run)"
)


def stock_restart(trial: TrialRun, blow: Blow) -> Judgement:
    why, to, cure = (trial.restart_warning or "").rpartition("To restart")
    inits = (it for each in trial.traces for it in each.visits if it.site.at == "init")
    return Judgement(
        "failed_recovery",
        "torchrun",
        next((each.site.where for each in inits), blow.where),
        f"{told(blow)} torchrun restarted the job, and it did not come back. {why.strip()}",
        to + cure,
        stock=True,
    )


def failed_recovery(trial: TrialRun, blow: Blow) -> Judgement:
    """Two failures have one cause if the restart stumbled at the same line."""
    last = trial.attempts[-1] if blow.attempt < len(trial.attempts) - 1 else {}
    cause = first_error({rank: each.process for rank, each in last.items()}, None)
    trace = last[cause.process.rank] if cause and cause.process else None
    failed_at = trace.where(cause.error.stack) if cause and trace else None
    if trace and not failed_at and trace.visits:
        failed_at = trace.visits[-1].site.where
    message = cause.error.message if cause else trial.last_words.rpartition("\n")[2]
    # Distributed checkpoint's error holds each rank's traceback.
    gist = message.rpartition("\n")[2] if "Traceback (most recent" in message else message
    quote = textwrap.shorten(gist.replace(str(trial.folder), DIR), _LONGEST_QUOTE)
    read = trace and _last_loaded(trace, trial, failed_at or "")
    reading = f" read {read}, and" if read else ""
    place = f" at {failed_at}" if failed_at else ""
    explanation = f"{told(blow)} The restart{reading} failed{place}: {quote}"
    where = failed_at or blow.where
    if _LEFTOVER.search(message):
        advice = (
            "A job that is killed cleans nothing up. Let a restart take over what the last "
            "attempt left, and lock with flock, which ends with its process."
        )
    elif (saved_at := _broken_save(trial, blow)) and not (trace and trace.steps):
        where, advice = saved_at, WHOLE_OR_NOTHING
    else:
        advice = (
            "Make the resume work from all that a failed attempt can leave: no checkpoint yet, "
            "the last one, or files that it had no time to remove."
        )
    return Judgement("failed_recovery", failed_at or "elsewhere", where, explanation, advice)


def was_saving(blow: Blow) -> bool:
    """It fell on a write, or on one of distributed checkpoint's calls between two."""
    site = blow.visit and blow.visit.site
    in_dcp = site and site.within and "/distributed/checkpoint/" in site.within.file
    return bool(site and (site.at in WRITES or in_dcp))


def _broken_save(trial: TrialRun, blow: Blow) -> str | None:
    """The line of a save that the fault cut short, on its own rank or on another."""
    if was_saving(blow):
        return blow.where
    for trace in trial.attempts[blow.attempt].values():
        saves = [each for each in trace.visits if each.site.at == "checkpoint"]
        calls = [each for each in trace.process.calls.values() if each.op == "checkpoint"]
        if saves and calls and calls[-1].state != State.DONE:
            return saves[-1].site.where
    return None


def loaded_at(trial: TrialRun) -> str | None:
    """The line at which the last attempt read what an earlier one had left."""
    for trace in trial.attempts[-1].values():
        training = next((each.time for each in trace.visits if each.steps), float("inf"))
        reads = [it for it in trace.reads if it.time < training and _is_left(it.path, trial)]
        if reads:
            return named(reads[-1].user)
    return None


def _last_loaded(trace: Trace, trial: TrialRun, failed_at: str) -> str | None:
    """By the line that failed, and before any step. Another file is not to blame."""
    paths = [
        it.path for it in trace.reads if named(it.user) == failed_at and _is_left(it.path, trial)
    ]
    return paths[-1].replace(str(trial.folder), DIR) if paths and not trace.steps else None


def _is_left(path: str, trial: TrialRun) -> bool:
    earlier = (trace for attempt in trial.attempts[:-1] for trace in attempt.values())
    written = {each for trace in earlier for _, each in trace.written}
    return not written.isdisjoint([path, os.path.dirname(path)]) or (
        path.startswith(str(trial.folder))
    )
