"""Run: what became of a job, from whichever engine played it."""

from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hangsim.scenarios import (
    Expectation,
    Fault,
    RankSet,
    Status,
    Symptom,
    Timeout,
    format_duration,
    parse_expectation,
)
from hangsim.scenarios.errors import ScenarioError, dotted, quoted

from .grammar import predicate
from .reasons import Words

Mode = Literal["simulated", "gloo", "nccl", "nccl-emulated"]
EndedBy = Literal["exit", "deadlock", "horizon"]
Fate = Literal["completed", "exited", "raised", "aborted", "killed", "terminated", "stuck"]

NOTHING_SEEN = (
    "no rank was seen, so nothing can be checked. Either no process had RANK and WORLD_SIZE or "
    "called init_process_group, or its Python ran with -I, -E or -S, without PYTHONPATH, in a "
    "container or on another host"
)


class DamagedResult(ValidationError, ScenarioError):
    """Bad JSON, for callers that catch pydantic's error and for those that catch hangsim's."""

    def __str__(self) -> str:
        first, *rest = self.errors()
        if first["type"] == "missing":
            problem = "this key is missing"
        elif first["type"] == "json_invalid":
            problem = f"it is not JSON, or is cut short ({first['ctx']['error']})"
        elif first["type"] == "value_error":
            problem = str(first["ctx"]["error"]).rstrip(".")
        else:
            problem = f"{quoted(first['input'])} does not fit here. {first['msg']}"
        place = f"{dotted(first['loc'])}: " * bool(first["loc"])
        more = f" There are {len(rest) + 1} such places." * bool(rest)
        return (
            f"This is no saved {self.title}: {place}{problem}.{more} "
            f"Give all of what {self.title}.to_json() wrote."
        )

    __repr__ = __str__


_Result = TypeVar("_Result", bound=BaseModel)


def read_saved(kind: type[_Result], text: str | bytes) -> _Result:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        details: Any = error.errors()
        raise DamagedResult.from_exception_data(error.title, details, "json") from None


class Record(BaseModel):
    """A part of a result. Its validator is built on first use, to keep start-up short."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class RankRow(Record):
    """Ranks that ended alike. The time and the message are the lowest rank's."""

    ranks: RankSet
    fate: Fate
    symptom: Symptom | None = None
    exit_code: int | None = None
    at_s: float | None = None
    """When it raised, else when it ended. None if it is stuck."""
    where: str | None = None
    message: str | None = None


class FaultRow(Record):
    """The fault's own keys, and when it first struck."""

    model_config = ConfigDict(extra="allow")

    fault: str
    fired_at_s: float | None = None

    @classmethod
    def of(cls, fault: Fault, fired_at_s: float | None) -> "FaultRow":
        return cls(**fault.model_dump(mode="json", exclude_none=True), fired_at_s=fired_at_s)


class Wait(Record):
    """An edge of the wait-for graph: `ranks`, in the step `where`, cannot go on without `on`."""

    ranks: RankSet
    on: RankSet
    """Empty when what they wait for is no rank: a store that does not answer, say."""
    where: str
    what: str | None = None
    """What they need, if it is not simply that the others come: "NCCL id", "key 'ready'"."""
    group: str | None = None
    since_s: float = 0.0
    timeout: Timeout | None = None
    """The timer that covers this wait."""
    unguarded: Words | None = None
    """Why no timer will end this wait, as a clause."""


class Event(Record):
    """A line of the timeline. `text` follows the ranks: "rank 2" + "is killed"."""

    at_s: float
    kind: Literal["step", "fault", "wait", "error", "launcher", "end"]
    ranks: RankSet
    text: Words

    def __str__(self) -> str:
        return predicate(self.ranks, self.text) if self.ranks else self.text


class Span(Record):
    """What one rank's main thread did for a while. `loop` stands for iterations not shown."""

    rank: int
    start_s: float
    end_s: float
    label: str
    kind: Literal["work", "call", "stalled", "loop"]


class Attempt(Record):
    """An attempt that failed and was followed by a restart."""

    started_at_s: float
    detected_at_s: float | None
    ended_at_s: float
    symptom: Symptom | None
    culprits: list[int]
    explanation: str
    ranks: list[RankRow]


class Run(Record):
    """What became of one job: how it ended, its first error, and the ranks that caused it.

    After restarts, `ranks` are the last attempt's; the first error is the first attempt's.
    """

    # A real Run has more fields, and must not lose them when it is read back as a Run.
    model_config = ConfigDict(extra="allow")

    version: Literal[1] = 1
    scenario: str
    mode: Mode
    status: Status
    symptom: Symptom | None
    culprits: list[int]
    explanation: Words
    detected_at_s: float | None
    ended_at_s: float
    ended_by: EndedBy
    restarts: int = 0
    recovered_at_s: float | None = None
    """When every rank of a restart was through init, or the survivors were back at work."""
    steps_lost: int | None = None
    """How many optimizer steps the job went back on. None if that was not seen."""
    faults: list[FaultRow] = []
    attempts: list[Attempt] = []
    notes: list[str] = []
    ranks: list[RankRow]
    message: str | None = None
    """The first error, in the words of the lowest rank that had it."""
    reported_by: int | None = None
    timeout: Timeout | None = None
    """The timeout whose expiry was the first error."""
    waits: list[Wait] = []
    """Who waited for whom at the first error (else at the end), nearest to the culprits first."""
    stuck: list[Wait] = []
    """The waits that remain at the end of a hung job."""
    timeline: list[Event] = []
    time_scale: float = 1.0
    """Real seconds for each second of this Run's times."""
    spans: list[Span] = Field([], exclude=True, repr=False)
    """For pictures, of some ranks or none. Not saved."""
    results: list[Any] = Field([], exclude=True, repr=False)
    """What each rank's function returned. Not saved."""

    @property
    def world(self) -> RankSet:
        """The ranks that were played."""
        return RankSet.union(row.ranks for row in self.ranks)

    @property
    def world_size(self) -> int:
        return sum(len(row.ranks) for row in self.ranks)

    def rank(self, rank: int) -> RankRow:
        """The row that a rank is in."""
        for row in self.ranks:
            if rank in row.ranks:
                return row
        raise IndexError(f"there is no rank {rank}; the job has {self.world_size} ranks")

    def to_json(self) -> str:
        return self.model_dump_json(indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Run":
        return read_saved(cls, text)

    def agrees_with(self, other: "Run") -> bool:
        """Whether status, symptom and culprits are the same, but for races that real jobs have.

        A real Run may have played only some of the ranks; the others' blame is then not compared.
        """
        if not (self.ranks and other.ranks):
            return False
        alike = self.symptom == other.symptom or self._races_with(other.symptom)
        shared = self.world & other.world
        own, others = (
            RankSet(run.culprits) & shared or RankSet(run.culprits) for run in (self, other)
        )
        return alike and (self.status, own) == (other.status, others)

    def expect(self, **expected: Any) -> None:
        """Raises AssertionError, with the story of the job, unless it ended as expected.

        Takes `status`, `symptom`, `culprits`, `restarts`, `detected_within`, `ended_within`,
        `recovered_within`, `steps_lost` and `exit_codes`.
        """
        __tracebackhide__ = True
        if unmet := self.unmet(parse_expectation(expected)):
            raise AssertionError("\n".join([*unmet, "", self.story()]))

    def unmet(self, expected: Expectation) -> list[str]:
        """A line for each part of an expectation that does not hold."""
        if not self.ranks:
            return [NOTHING_SEEN]
        culprits = None if expected.culprits is None else list(expected.culprits)
        compared = (
            ("status", expected.status, self.status),
            ("symptom", expected.symptom, self.symptom or "none"),
            ("culprits", culprits, self.culprits),
            ("restarts", expected.restarts, self.restarts),
        )
        raced = self.mode != "simulated" and self._races_with(expected.symptom)
        lines = [
            f"expected {key} {wanted}, got {actual}"
            for key, wanted, actual in compared
            if wanted is not None and wanted != actual and not (key == "symptom" and raced)
        ]
        ended_at_s = None if self.status == "hung" else self.ended_at_s
        has_failed_again = self.restarts > 0 and self.status != "completed"
        recovered_at_s = None if has_failed_again else self.recovered_at_s
        never = "its restart did not complete" if has_failed_again else "it did not recover"
        return [
            *lines,
            *self._late(
                "detected", expected.detected_within, self.detected_at_s, "nothing was detected"
            ),
            *self._late("ended", expected.ended_within, ended_at_s, "it hung"),
            *self._late("recovered", expected.recovered_within, recovered_at_s, never),
            *self._too_many_lost(expected.steps_lost),
            *self._other_codes(expected.exit_codes),
        ]

    def story(self) -> str:
        """Plain text: the verdict, the timeline and each rank's last words."""
        lines = [f"{self.status}: {self.explanation}"]
        lines += [f"{format_duration(event.at_s):>10}  {event}" for event in self.timeline]
        for row in self.ranks:
            where = f" in {row.where}" if row.where else ""
            words = f": {row.message}" if row.message else ""
            lines.append(f"{row.ranks.label} {row.fate}{where}{words}")
        return "\n".join(lines + self.notes)

    def _races_with(self, symptom: str | None) -> bool:
        pair = {symptom, self.symptom}
        in_init = any(wait.where == "init" for wait in self.waits)
        # A launcher's report of a death races the survivors' own errors.
        reported = "user_error" if any(row.fate == "exited" for row in self.ranks) else "killed"
        return pair in ({"killed", "peer_lost"}, {reported, "peer_lost"}) or (
            in_init and pair == {"rendezvous_timeout", "store_timeout"}
        )

    def _late(self, verb: str, within_s: float | None, at_s: float | None, never: str) -> list[str]:
        if within_s is None:
            return []
        wanted = f"expected {verb} within {format_duration(within_s)}"
        if at_s is None:
            return [f"{wanted}, but {never}"]
        fired = [fault.fired_at_s for fault in self.faults if fault.fired_at_s is not None]
        took_s = at_s - min(fired, default=0.0)
        slack_s = 1e-9 if self.time_scale == 1 else 1 / self.time_scale
        return [f"{wanted}, took {format_duration(took_s)}"] if took_s > within_s + slack_s else []

    def _too_many_lost(self, most: int | None) -> list[str]:
        if most is None or (self.steps_lost is not None and self.steps_lost <= most):
            return []
        wanted = f"expected steps_lost at most {most}"
        if self.steps_lost is not None:
            return [f"{wanted}, got {self.steps_lost}"]
        return [
            f"{wanted}, but that is unknown: no step of a torch.optim optimizer was seen, or its "
            "weights do not show where it resumed"
        ]

    def _other_codes(self, codes: int | list[int] | dict[str, int] | None) -> list[str]:
        if codes is None:
            return []
        if isinstance(codes, int):
            wanted = [(self.world, codes)]
        elif isinstance(codes, dict):
            wanted = [(RankSet.parse(ranks), code) for ranks, code in codes.items()]
        elif len(codes) == self.world_size:
            wanted = [(RankSet([rank]), code) for rank, code in zip(self.world, codes, strict=True)]
        else:
            return [f"expected {len(codes)} exit codes, one for each rank of {self.world_size}"]
        lines = []
        for ranks, code in wanted:
            got = [(ranks - self.world, "no such rank")]
            got += [
                (ranks & row.ranks, "none" if row.exit_code is None else str(row.exit_code))
                for row in self.ranks
                if row.exit_code != code
            ]
            lines += [f"expected exit code {code} of {on.label}, got {it}" for on, it in got if on]
        return lines


def first_error_row(run: Run) -> RankRow | None:
    """The first error, as a row of the rank that had it."""
    if run.message is not None and run.reported_by is not None:
        own = {"ranks": RankSet([run.reported_by]), "symptom": run.symptom, "message": run.message}
        return run.rank(run.reported_by).model_copy(update=own)
    rows = [row for attempt in run.attempts for row in attempt.ranks] + run.ranks
    return next((row for row in rows if row.message and row.symptom == run.symptom), None)


def status_of(rows: Iterable[RankRow]) -> Status:
    fates = {row.fate for row in rows}
    if "stuck" in fates:
        return "hung"
    return "completed" if fates == {"completed"} else "failed"


def fold(rows: Iterable[RankRow]) -> list[RankRow]:
    """Lets ranks that ended alike share a row."""
    alike: dict[tuple[object, ...], list[RankRow]] = {}
    for row in sorted(rows, key=lambda row: row.ranks.first):
        alike.setdefault((row.fate, row.symptom, row.exit_code, row.where), []).append(row)
    return [
        same[0].model_copy(update={"ranks": RankSet.union(row.ranks for row in same)})
        for same in alike.values()
    ]
