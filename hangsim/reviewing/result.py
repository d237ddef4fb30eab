"""What a review finds."""

from typing import Any, Literal

from hangsim.diagnosis.reasons import Words
from hangsim.diagnosis.run import Record
from hangsim.scenarios import Symptom

TimeoutVerdict = Literal["too_short", "tight", "ok", "too_long"]
TOO_SHORT_CHANCE = 1e-2


class TimeoutRow(Record):
    """One of the job's timeouts, set against the longest wait that it has to allow."""

    name: str
    value_s: float
    source: str
    longest_wait_s: float
    """In a healthy run; with random durations, in the typical one."""
    step: str | None
    """Where that wait is."""
    verdict: TimeoutVerdict
    recommended_s: float
    verdict_known: bool = True
    """If not, `verdict` is the worst that the bounds on the chance allow."""
    recommended_known: bool = True
    """If not, `recommended_s` is enough, and less may be."""
    path: str | None = None
    """Of that step in the scenario."""


class Probe(Record):
    """One rank hangs or dies just before one step. Times count from then; None is never."""

    step: str
    group: str | None
    path: str
    first_pass: bool
    """Whether this is a loop's first iteration. Other probes in a loop strike its second."""
    fault: Literal["hang", "kill"]
    rank: int
    noticed_after_s: float | None
    gone_after_s: float | None
    gpu_hours_lost: float | None
    symptom: Symptom | None
    timeout: str | None
    """The name of the timeout that noticed."""
    reason: Words | None
    """Why no timer would ever fire, if none would."""
    work_lost_s: float = 0.0
    """The training since the last checkpoint, in the mean over all the times of this step."""
    gpu_hours_redone: float = 0.0


class Trap(Record):
    """A setting that does not do what its author will have expected."""

    kind: Literal[
        "subgroup_timeout",
        "ignored_variable",
        "shm",
        "watchdog_off",
        "restart",
        "never_completes",
        "timer_order",
    ]
    text: str


class Fix(Record):
    """A change to the training script or its launch, which was seen to work."""

    title: str
    lines: list[str]
    """To paste: Python, or shell after `$ `."""
    overrides: dict[str, Any]
    """The same change to the scenario as reviewed, as for `--set`."""
    outcome: str
    simulated: bool = True
    """If not, the outcome follows from the goodput's formula."""
    gpu_hours_saved_per_month: float | None = None
    """Beyond what the fix that it builds on saves, if there is one. None without `failures`."""
    saving_known: bool = True
    """If not, the odds of a false kill are unknown, and it is between the middles of two ranges."""


class Trade(Record):
    """One value of a timeout: what it risks, and what it costs."""

    timeout: str
    value_s: float
    false_timeout_probability: float
    gpu_hours_lost: float
    """In one hang."""
    false_timeout_known: bool = True
    false_timeout_error: float = 0.0


class Losses(Record):
    """Shares of wall time."""

    detection: float
    """From a failure until the job is gone."""
    restart: float
    redone_work: float
    checkpoints: float
    false_kills: float
    """The wait, the restart and the work done again, when a timeout kills a healthy run."""

    @property
    def total(self) -> float:
        return (
            self.detection + self.restart + self.redone_work + self.checkpoints + self.false_kills
        )


class Price(Record):
    """What a job loses with one value of a setting, and the bounds that its odds put on that."""

    value_s: float
    gpu_hours_lost_per_month: float
    at_least: float
    at_most: float


class MonitorWorth(Record):
    """What a job would lose more without one of its monitors."""

    name: str
    gpu_hours_saved_per_month: float


class Goodput(Record):
    """What failures and checkpoints cost a job that runs for a month of 30 days."""

    ettr: float
    """Productive time over wall time."""
    failures_per_month: float
    gpu_hours_lost_per_month: float
    best_checkpoint_interval_s: float | None
    """Of training between two. None if the job has no checkpoint to take the cost from."""
    lost_to: Losses
    known: bool
    doubts: list[str]
    """Why the figures may be off by more than a point, if they are not `known`."""
    ettr_at_least: float
    ettr_at_most: float
    """By the bounds on the odds of a false kill."""
    downtime_s: float
    """From a failure until the job is gone, in the mean."""
    checkpoint_interval_s: float | None
    timeout_s: float | None
    """The default group's in training. None if no group's timeout ends the job."""
    best_timeout_s: float | None
    """As one value for all groups."""
    by_timeout: list[Price]
    by_interval: list[Price]
    monitors: list[MonitorWorth]
    best_timeout_risk: float | None = None
    """At most: the chance that `best_timeout_s` kills a healthy run."""
    safe_timeout_s: float | None = None
    """The one that costs least of those that are neither tight nor too short."""


class Review(Record):
    """Whether a job's timeouts are right, what a hang or a death costs, and what to change."""

    version: Literal[1] = 1
    scenario: str
    world_size: int
    summary: str
    timeouts: list[TimeoutRow]
    false_timeout_probability: float
    """The chance that a timeout kills a healthy run."""
    false_timeout_error: float
    """How far off it may be, either way."""
    false_timeout_known: bool = True
    """Whether it is within a point or a tenth. If not, it is only the middle of its bounds."""
    probes: list[Probe]
    unguarded: list[Probe]
    """The probes that no timer would ever notice."""
    traps: list[Trap]
    fixes: list[Fix]
    trade: list[Trade]
    notes: list[str]
    goodput: Goodput | None = None

    @property
    def is_in_doubt(self) -> bool:
        """Whether it cannot tell if a timeout is too short."""
        short = [row.verdict_known for row in self.timeouts if row.verdict == "too_short"]
        return not any(short) and (bool(short) or not self.false_timeout_known)

    @property
    def failures(self) -> list[str]:
        """What `--check` fails on: timeouts that may be too short, and a job that cannot end."""
        short = [
            f"{row.name} {'is' if row.verdict_known else 'may be'} too short"
            for row in self.timeouts
            if row.verdict == "too_short"
        ]
        at_most = self.false_timeout_probability + self.false_timeout_error
        if not self.false_timeout_known and at_most >= TOO_SHORT_CHANCE:
            short.append(
                "the chance that a timeout kills a healthy run is unknown, and may be 1% or more"
            )
        return short + [trap.text for trap in self.traps if trap.kind in ("shm", "never_completes")]

    def to_json(self) -> str:
        return self.model_dump_json(indent=2)
