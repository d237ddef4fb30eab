"""What a scenario or a test expects of a Run, and the words for how a job can end."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from .errors import quoted
from .fields import Duration, Model, Natural, spelled, squashed
from .ranks import RankSet

Status = Literal["completed", "failed", "hung"]
Symptom = Literal[
    "store_timeout",
    "rendezvous_timeout",
    "store_lost",
    "collective_timeout",
    "heartbeat_timeout",
    "peer_lost",
    "network_error",
    "shm_exhausted",
    "cuda_error",
    "oom",
    "mismatch",
    "killed",
    "setup_error",
    "user_error",
]
_SymptomOrNone = Literal[Symptom, "none"]


def _culprits(value: object) -> object:
    return [] if squashed(value) in ("none", "[]") else value


def _code(value: object) -> int:
    text = str(value).strip()
    if not (re.fullmatch(r"[-+]?\d{1,3}", text) and -64 <= int(text) <= 255):
        raise ValueError(f"{quoted(value)} is not an exit code. Try 42, or -9 for SIGKILL.")
    return int(text)


def _exit_codes(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(RankSet.parse(ranks)): _code(code) for ranks, code in value.items()}
    listed = re.split(r"[,\s]+", value.strip()) if isinstance(value, str) else value
    codes = [_code(each) for each in (listed if isinstance(listed, list | tuple) else [listed])]
    if not codes:
        raise ValueError("this names no code. Try 42, or [0, -9] for a code of each rank.")
    return codes[0] if len(codes) == 1 else codes


class Expectation(Model):
    """Keys left out are not checked. `symptom: null` expects that the job reports no error.

    Each `_within` counts from the first fault, else from the start. `steps_lost` is the most
    optimizer steps that may be done twice. `exit_codes` is one for all ranks, a list with one for
    each, or a map from some ranks to theirs.
    """

    status: Annotated[Status, spelled(Status, "a status")] | None = None
    symptom: Annotated[_SymptomOrNone, spelled(_SymptomOrNone, "a symptom")] | None = None
    culprits: Annotated[RankSet, BeforeValidator(_culprits)] | None = None
    restarts: Natural | None = None
    detected_within: Duration | None = None
    ended_within: Duration | None = None
    recovered_within: Duration | None = None
    steps_lost: Natural | None = None
    exit_codes: Annotated[int | list[int] | dict[str, int], BeforeValidator(_exit_codes)] | None = (
        None
    )

    @model_validator(mode="before")
    @classmethod
    def _null_symptom_is_checked(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and given.get("symptom", "") is None:
            return {**given, "symptom": "none"}
        return given
