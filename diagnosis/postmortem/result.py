"""Diagnosis: what a failed job's logs and dumps show."""

import json
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from hangsim.scenarios import RankSet, Symptom
from hangsim.scenarios.scenario import Backend, Launcher

Confidence = Literal["high", "medium", "low", "none"]
CulpritCause = Literal["failed", "mismatch", "absent", "cycle", "unknown"]
Hint = Literal[
    "first_collective",
    "one_call_ahead",
    "maybe_ahead",
    "stuck_gpu",
    "all_enqueued",
    "no_dump",
    "crashed",
    "aborted",
    "bus_error",
    "terminated",
]


class Evidence(BaseModel):
    """A line of a log, or an entry of a dump."""

    model_config = ConfigDict(frozen=True)

    file: str
    line: int | None
    """None in a dump."""
    rank: int | None
    text: str
    shows: str


class Diagnosis(BaseModel):
    """What failed first in a job, and which ranks caused it.

    A field is None where the input does not show it. Ranks are global.
    """

    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    symptom: Symptom | None
    """The first failure, in causal order. None if there is no failure."""
    culprits: list[int] = []
    """Empty where the input cannot tell."""
    confidence: Confidence = "none"
    """In the culprits."""
    cause: CulpritCause = "unknown"
    """What the culprits did."""
    explanation: str
    timeout_s: float | None = None
    """The timeout whose expiry was the first failure."""
    op: str | None = None
    seq: int | None = None
    world_size: int | None = None
    """As given, or else the least that fits the input."""
    backend: Backend | None = None
    launcher: Launcher | None = None
    hosts: list[str] = []
    """Where the first failure was, if the logs say so and it was not everywhere."""
    evidence: list[Evidence] = []
    echoes: list[Symptom] = []
    """The other symptoms, which followed from the first."""
    next_steps: list[str] = []
    notes: list[str] = []
    signs: frozenset[str] = Field(frozenset(), exclude=True, repr=False)
    """The catalogue's names for the first failure's messages. Not saved."""
    torch: str | None = Field(None, exclude=True, repr=False)
    """The newest release that words them so, where the wording rules any out. Not saved."""

    def to_json(self) -> str:
        """All ASCII, so that no text from a log can steer the terminal that shows it."""
        return json.dumps(self.model_dump(mode="json"), indent=2)


@dataclass(frozen=True)
class Verdict:
    """Who is to blame, or why that cannot be told."""

    reason: str
    culprits: RankSet = field(default_factory=RankSet)
    confidence: Confidence = "none"
    cause: CulpritCause = "unknown"
    evidence: tuple[Evidence, ...] = ()
    hint: Hint | None = None
    """A pattern in the ranks' states, or a way to die, that has advice of its own."""
