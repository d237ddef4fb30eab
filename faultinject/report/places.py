"""Where a rank was: in which step of a scenario, or at which line of a script."""

from ..evidence.calls import RecordedCall
from ..evidence.failures import RecordedError
from ..evidence.process import Process
from ..evidence.stacks import Frame, users_frame
from ..protocol.record import State
from .causes import CAUSAL_SLACK_S


def activity(process: Process, at: float) -> RecordedCall | None:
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


def is_importing(process: Process, at: float) -> bool:
    return any(frame.file.startswith("<frozen importlib") for frame in stack(process, at))


def awaits_worker(process: Process, at: float) -> bool:
    return any(
        frame.function == "_try_get_data" and frame.file.endswith("dataloader.py")
        for frame in stack(process, at)
    )


def place(process: Process, at: float, scripted: bool) -> str | None:
    step = _step(process, at)
    if scripted:
        begun = (call for call in reversed(process.calls.values()) if call.began <= at)
        return step or next((call.label for call in begun), None)
    frame = users_frame(stack(process, at), process.python.folders)
    return step if frame is None else f"{step or frame.function} at {frame.place}"


def error_place(process: Process, error: RecordedError, scripted: bool) -> str | None:
    """An error that was raised knows its own call and stack, wherever the rank went next."""
    frame = users_frame(error.stack, process.python.folders)
    if scripted or frame is None:
        return place(process, error.time, scripted)
    call = process.calls.get(error.call)
    step = call.op if call else _struck_step(process, error.time)
    return f"{step or frame.function} at {frame.place}"


def strike_place(process: Process, at: float, label: str, scripted: bool) -> str | None:
    """A fault may strike a worker or a side thread, or a rank with other calls on their way."""
    if not label:
        return place(process, at, scripted)
    frame = None if scripted else users_frame(process.faults.stacks[at], process.python.folders)
    return f"{label} at {frame.place}" if frame else label


def _step(process: Process, at: float) -> str | None:
    """The call that the rank was in, or that a fault had just kept it from making."""
    if call := activity(process, at):
        is_earlier = call.state in (State.PENDING, State.QUEUED, State.UNSTARTED) and any(
            call.began < time <= at for time, _, _ in process.faults.struck
        )
        name = call.label or (None if call.op == "stall" else call.op)
        return (is_earlier and _struck_step(process, at)) or name
    return _struck_step(process, at)


def _struck_step(process: Process, at: float) -> str | None:
    for time, _, label in sorted(process.faults.struck, key=lambda fault: abs(fault[0] - at)):
        has_gone_on = any(time < call.began <= at for call in process.calls.values())
        if abs(time - at) <= CAUSAL_SLACK_S and not has_gone_on:
            return label or None
    return None
