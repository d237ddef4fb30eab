"""The errors that one process raised or logged."""

import re
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from hangsim.diagnosis import classify
from hangsim.scenarios import Symptom

from .stacks import Frame, frames

#: Errors that no Python code sees: those of native threads, and of a DataLoader's feeder thread.
_LOGGED_ERROR = re.compile(
    r"^(?:(?:\[rank\d+\]:)?\[[EF][^\]\n]*ProcessGroupNCCL\.cpp:\d+\] |  what\(\): +"
    r"|(?=RuntimeError: unable to allocate shared memory))"
    r"(.*(?:\n(?:nccl\w+Error|Last error|socket|NET/|Error while).*)*)",
    re.MULTILINE,
)
#: A rank has about a second before the abort, and on a busy machine that takes longer.
_WAKING_S = 10.0


@dataclass(frozen=True)
class RecordedError:
    """An exception that a rank raised, or a failure that one of torch's threads logged."""

    time: float
    symptom: Symptom
    message: str
    call: int = 0
    #: It reached the top of the script.
    is_fatal: bool = False
    #: It was logged, not raised, so the script could not have caught it.
    is_logged: bool = False
    stack: list[Frame] = field(default_factory=list)


@dataclass
class ErrorHistory:
    """Each error of a process once, though it is reported at its call and again at the top."""

    errors: list[RecordedError] = field(default_factory=list)
    #: By the number that the agent gave the exception object.
    _raised: dict[int, RecordedError] = field(default_factory=dict)
    #: When a `finally` destroyed the group, with an exception on its way up.
    _unwinding: float | None = None
    #: When NCCL's watchdog first aborted a communicator, and so let the rank go on.
    _woken: float = inf

    @property
    def fatal(self) -> list[RecordedError]:
        return [error for error in self.errors if error.is_fatal]

    @property
    def has_raised_on_waking(self) -> bool:
        """Whether the script's own code failed as soon as the watchdog's abort had let it go on."""
        own = (error for error in self.fatal if error.symptom == "user_error")
        return any(0 <= error.time - self._woken < _WAKING_S for error in own)

    def take(self, event: str, time: float, fields: dict[str, Any]) -> None:
        if event == "unwinding":
            self._unwinding = time
        elif event == "woken":
            self._woken = min(self._woken, time)
        else:
            self._take_error(time, **fields)

    def take_output(self, text: str, time: float) -> None:
        for match in _LOGGED_ERROR.finditer(text):
            if symptom := classify(match[1]):
                self.errors.append(RecordedError(time, symptom, match[1].strip(), is_logged=True))

    def forget_after(self, cutoff: float, ended: float | None) -> None:
        # Output is stamped when it is read, which may be after the process has ended.
        latest = ended - 0.001 if ended else inf
        errors = [replace(e, time=min(e.time, latest)) if e.is_logged else e for e in self.errors]
        # Or after the watchdog, which logs first, has woken the rank, and that has raised.
        if first := next((error for error in errors if error.is_logged), None):
            errors[errors.index(first)] = replace(first, time=min(first.time, self._woken - 0.001))
        self.errors = sorted((e for e in errors if e.time <= cutoff), key=lambda e: e.time)

    def _take_error(
        self, time: float, type: str, text: str, identity: int, call: int, fatal: bool, stack: Any
    ) -> None:
        message = f"{type}: {text}" if text else type
        # torch appends its C++ stack to some messages, and in one case goes on after it.
        message = re.sub(
            r"\nException raised from .*\n(?:(?:frame #|<omitting).*\n?)*", "", message
        )
        symptom = classify(message)
        if symptom is None and call and not fatal:
            return  # A refused argument, say. It matters only if the script does not catch it.
        twins = (each for each in reversed(self.errors) if each.message == message.strip())
        same = self._raised.get(identity) or next(twins, None)
        if fatal and same in self.errors and same and same.symptom == (symptom or same.symptom):
            self.errors.remove(same)
            time, call = same.time, same.call
        elif fatal and self._unwinding:
            time = self._unwinding
        if symptom is None and "store->get(" in message:
            symptom = "store_lost"
        in_init = any(frame[2] == "init_process_group" for frame in stack)
        fallback: Symptom = "setup_error" if in_init and "injected" not in text else "user_error"
        self.errors.append(
            RecordedError(
                time, symptom or fallback, message.strip(), call, fatal, stack=frames(stack)
            )
        )
        self._raised[identity] = self.errors[-1]


def distinct(errors: list[RecordedError]) -> list[RecordedError]:
    """A watchdog logs one failure several times on its way down."""
    logged: set[str] = set()
    kept = []
    for error in errors:
        if not (error.is_logged and error.symptom in logged):
            kept.append(error)
        logged.add(error.symptom)
    return kept
