"""Where a rank was: in which step of a scenario, or at which line of a script."""

from .agent.record import State
from .causes import CAUSAL_SLACK_S
from .job import Job
from .process import Call, Error, Process
from .stacks import Frame, users_frame


def activity(process: Process, at: float) -> Call | None:
    """The latest call that the rank was in."""
    for call in reversed(process.calls.values()):
        has_failed_since = call.state == State.FAILED and (call.ended or 0) < at - CAUSAL_SLACK_S
        if call.is_open(at) and not has_failed_since:
            return call
        if call.began <= at and call.state == State.DONE and call.op != "work":
            break
    return None


def stack(process: Process, at: float) -> list[Frame]:
    """The stack taken nearest to that time."""
    taken = process.stacks + [(error.time, error.stack) for error in process.errors if error.stack]
    return min(taken, key=lambda each: abs(each[0] - at), default=(at, []))[1]


def place(job: Job, process: Process, at: float) -> str | None:
    step = _step(process, at)
    if job.script:
        begun = (call for call in reversed(process.calls.values()) if call.began <= at)
        return step or next((call.label for call in begun), None)
    frame = users_frame(stack(process, at), process.libraries)
    return step if frame is None else f"{step or frame.function} at {frame.place}"


def error_place(job: Job, process: Process, error: Error) -> str | None:
    """An error that was raised knows its own call and stack, wherever the rank went next."""
    frame = users_frame(error.stack, process.libraries)
    if job.script or frame is None:
        return place(job, process, error.time)
    call = process.calls.get(error.call)
    step = call.op if call else _struck_step(process, error.time)
    return f"{step or frame.function} at {frame.place}"


def _step(process: Process, at: float) -> str | None:
    """The call that the rank was in, or that a fault had just kept it from making."""
    if call := activity(process, at):
        return call.label or (None if call.op == "stall" else call.op)
    return _struck_step(process, at)


def _struck_step(process: Process, at: float) -> str | None:
    for time, _, label in sorted(process.faults, key=lambda fault: abs(fault[0] - at)):
        has_gone_on = any(time < call.began <= at for call in process.calls.values())
        if abs(time - at) <= CAUSAL_SLACK_S and not has_gone_on:
            return label or None
    return None
