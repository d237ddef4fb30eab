"""When a job noticed a failure by its own means, and when it was back at work."""

from collections.abc import Iterator

from ..evidence.failures import RecordedError
from ..evidence.process import Process
from ..evidence.reading import Attempt
from ..protocol.record import State
from . import restarts
from .causes import ended_itself, first_error, surrenders


def own_detection(attempt: Attempt) -> float | None:
    """When a rank first ended itself: in a wait for others, or with a failure after a fault."""
    struck = min((t for each in attempt.values() for t, _, _ in each.faults.struck), default=None)
    failing = (each for each in attempt.values() if each.life.exit_code and not each.life.signals)
    ends = [time for time in map(ended_itself, failing) if time and struck and time > struck]
    return min([*ends, *surrenders(attempt).values()], default=None)


def recovered_at(attempts: list[Attempt], final: Attempt) -> float | None:
    """After a restart, when all were through init. Without one, see `_in_process`."""
    if len(attempts) == 1:
        return _in_process(final)
    inits = [
        call.ended
        for process in attempts[-1].values()
        for call in list(process.calls.values())
        if call.op == "init" and call.sequence == 1 and call.state == State.DONE and call.ended
    ]
    # A lazy NCCL init is no recovery if the first call then goes by an old id.
    is_recovery = len(inits) == len(final) and not restarts.took_old_id(attempts[-1])
    return max(inits) if is_recovery else None


def restart_failure(attempts: list[Attempt]) -> tuple[Process, RecordedError] | None:
    """The first error of the last attempt, if that is a restart and did not complete."""
    last = attempts[-1]
    if len(attempts) == 1 or all(each.fate == "completed" for each in last.values()):
        return None
    cause = first_error(last, None)
    return (cause.process, cause.error) if cause and cause.process else None


def _in_process(attempt: Attempt) -> float | None:
    """When the last survivor went on after its error, if all of them did and then finished."""
    cause = first_error(attempt, None)
    survivors = [each for each in attempt.values() if each.fate == "completed"]
    lost = [each for each in attempt.values() if each.fate != "completed"]
    if not (cause and survivors) or any(_is_victim(each) for each in lost):
        return None
    times = [next(_work_after(each, cause.error.time), None) for each in survivors]
    return max(filter(None, times)) if all(times) else None


def _is_victim(process: Process) -> bool:
    """It went down with the failure, and not as its cause."""
    return not process.faults.struck and (bool(process.errors) or process.fate != "killed")


def _work_after(process: Process, failed_at: float) -> Iterator[float]:
    """When it was through init again, and else when each later collective or step was done."""
    since = max([failed_at, *(error.time for error in process.errors)])
    done = [call for call in process.calls.values() if call.state == State.DONE and call.ended]
    inits = [call for call in done if call.op == "init"]
    again = [call for call in inits[1:] if (call.ended or 0) > failed_at][-1:]
    work = (call for call in done if call.is_collective or call.op == "optimizer_step")
    for call in again or (call for call in work if call.began > since):
        yield call.ended or call.began
