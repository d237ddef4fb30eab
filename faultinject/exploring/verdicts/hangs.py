"""Explains a job that outlasted the patience, and says whether any PyTorch job would have."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from hangsim.diagnosis import Wait
from hangsim.scenarios import format_duration

from ...report.places import stack
from ..trials.trial import Blow, TrialRun
from ..trials.visits import Trace
from .judgement import Judgement, told
from .results import quitting

#: A rank that one of these struck is stuck by the fault's doing, and not by its own.
_HOLDING = ("hang", "storage_stall", "kernel_hang", "hold_gil", "freeze", "delay")
_SHORTER = (
    "Set a timeout a few times as long as the longest healthy wait. If one phase needs a long one, "
    "such as loading, give that phase a group of its own."
)
_WATCHDOG = (
    "Give each rank a watchdog of its own, from before init until it exits: call "
    "faulthandler.dump_traceback_later(1800, exit=True) at the start, and again at each step."
)


@dataclass(frozen=True)
class _Stall:
    """Why nothing ended a hang."""

    cause: str
    where: str
    why: str
    advice: str
    stock: bool = False


def silent_hang(
    trial: TrialRun, blow: Blow, patience_s: float, healthy: Callable[[], TrialRun]
) -> Judgement:
    """The job's own part in a hang comes before torch's."""
    stuck = [each for each in trial.traces if each.process.life.ended is None]
    waiting = [it for it in stuck if not (it is blow.trace and blow.fault.fault in _HOLDING)]
    # A rank that waits in no call of torch's is the one that the others wait for.
    waiting.sort(key=lambda each: _wait_of(each, trial) is not None)
    stalls = [_stall(each, trial, blow, patience_s) for each in waiting]
    own = next((each for each in stalls if not each.stock), None)
    stall = own or _left_behind(trial, blow, stuck, healthy) or (*stalls, _tail(blow))[0]
    restart = " The job restarted." * trial.has_restarted_since(blow)
    explanation = (
        f"{told(blow)}{restart} {stall.why} The job was still there "
        f"{format_duration(patience_s)} later."
    )
    return Judgement(
        "silent_hang", stall.cause, stall.where, explanation, stall.advice, stall.stock
    )


def _stall(trace: Trace, trial: TrialRun, blow: Blow, patience_s: float) -> _Stall:
    process, wait = trace.process, _wait_of(trace, trial)
    frames = stack(process, max((time for time, _ in process.stacks), default=inf))
    functions = {frame.function for frame in frames}
    where, who = trace.where(frames) or blow.where, f"Rank {process.rank}"
    has_raised = any(not error.is_logged for error in process.errors)
    if "_shutdown" in functions:
        others = (it for tid, it in process.threads.items() if tid != process.python.pid)
        places = (trace.where(each.stack) for each in others)
        return _Stall(
            "thread",
            next(filter(None, places), where),
            f"{who} came to its end, but a thread that is no daemon kept its process alive.",
            "Make that thread a daemon, or stop it in a finally block.",
        )
    is_done = process.life.leaving and not trace.where(frames)
    # A host runs ahead of its GPU, and may come to its end with collectives still queued.
    is_queued = wait and wait.timeout and (trace.ignored_timeouts or not _has_expired(wait, trial))
    if (is_done or "destroy_process_group" in functions) and not is_queued:
        return _tail(blow)
    if wait and wait.unguarded:
        return _Stall(
            "setting up",
            where,
            f"{who} waited for it in {wait.where}, with no timeout: {wait.unguarded}.",
            _WATCHDOG,
            stock=True,
        )
    is_in_call = wait and not (has_raised and _has_expired(wait, trial))
    if wait and is_in_call and (found := _long_timeout(trace, wait, where, trial, patience_s)):
        return found
    advice = "Give this wait a deadline of minutes, after which the rank exits with a failure."
    if trial.has_restarted_since(blow):
        advice += " A restart must not wait for what a killed attempt has left, such as a lock."
    why = f"{who} waited at {where}, and no timeout ended that."
    return _Stall(f"{where.partition(':')[0]} {where.partition(' ')[2]}", where, why, advice)


def _long_timeout(
    trace: Trace, wait: Wait, where: str, trial: TrialRun, patience_s: float
) -> _Stall | None:
    who = f"Rank {trace.process.rank} waited in {wait.where} at {where}"
    if _has_expired(wait, trial):
        given = trace.ignored_timeouts
        return _Stall(
            "watchdog",
            where,
            f"{who}. Its timeout ran out, and nothing ended the rank.",
            f"Let NCCL's watchdog end the rank: do without {given}." if given else _WATCHDOG,
        )
    timeout = wait.timeout
    name, value_s = (timeout.name, timeout.value_s) if timeout else ("store", None)
    asked = [
        each
        for each in trace.process.timeouts
        if each.value_s == value_s or (value_s is None and each.name == name)
    ]
    if not asked and value_s is None:
        # An init that has not returned has yet to tell its timeout, but that is set on this line.
        why = f"{who}, under the timeout that it gives there."
        return _Stall(f"timeout {where}", where, why, _SHORTER) if wait.where == "init" else None
    latest = min(reversed(asked), key=lambda each: each.name != name, default=None)
    set_at = (latest and trace.where(latest.stack)) or where
    value_s = value_s or (latest.value_s if latest else 0)
    if value_s < patience_s / 2:
        return None  # It has waited many times over, in a loop of the job's own.
    return _Stall(
        f"timeout {set_at}",
        set_at,
        f"{who}, under a timeout of {format_duration(value_s)} from {set_at}.",
        _SHORTER,
    )


def _left_behind(
    trial: TrialRun, blow: Blow, stuck: list[Trace], healthy: Callable[[], TrialRun]
) -> _Stall | None:
    """Some ranks have gone before their work was done, and nothing has ended the rest."""
    gone = [each for each in trial.attempts[-1].values() if each not in stuck]
    if failed := next((each for each in gone if each.process.life.exit_code != 0), None):
        return _Stall(
            "launcher",
            blow.where,
            f"Rank {failed.process.rank} {failed.process.ending}, but the command did not end.",
            "Have the launcher kill every rank, and exit, as soon as one fails. torchrun does.",
        )
    if not stuck:
        why = "Every rank ended, but the command did not."
        return _Stall("launcher", blow.where, why, "Have the command exit when its ranks have.")
    if trial.has_restarted_since(blow):
        return None
    for trace in gone:
        usual = healthy().attempts[0].get(rank := trace.process.rank)
        if usual and sum(it[rank].steps for it in trial.attempts if rank in it) < usual.steps:
            where, deed, advice = quitting(trial, blow)
            why = f"{deed}, and rank {rank} exited 0, so nobody ended the others."
            return _Stall(advice if where == blow.where else where, where, why, advice)
    return None


def _tail(blow: Blow) -> _Stall:
    why = "No other rank had a collective left to time out in."
    return _Stall("after the last collective", blow.where, why, _WATCHDOG, stock=True)


def _wait_of(trace: Trace, trial: TrialRun) -> Wait | None:
    return next((each for each in trial.run.stuck if trace.process.rank in each.ranks), None)


def _has_expired(wait: Wait, trial: TrialRun) -> bool:
    return bool(wait.timeout and wait.since_s + wait.timeout.value_s < trial.run.ended_at_s)
