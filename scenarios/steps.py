"""The steps of a program."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from .errors import Mistake, Path, quoted
from .fields import Count, Duration, Limit, Model, Natural, Ranks, Size, choose, spelled, tagged
from .pytorch.schedules import ScheduleName

DTYPE_BYTES = {
    "float32": 4,
    "float64": 8,
    "float16": 2,
    "bfloat16": 2,
    "int64": 8,
    "int32": 4,
    "int8": 1,
    "uint8": 1,
}
_DTYPE_ALIASES = {"fp32": "float32", "fp64": "float64", "fp16": "float16", "bf16": "bfloat16"}
_Z_OF_P99 = 2.3263478740408408

Algorithm = Literal["ring", "tree"]
GroupBackend = Literal["nccl", "gloo"]


def _dtype(word: object) -> str:
    name = str(word).lower().removeprefix("torch.")
    return choose(_DTYPE_ALIASES.get(name, name), DTYPE_BYTES, "a dtype")


def _peer(value: object) -> int | str:
    word = str(value).strip().lower()
    if word in ("next", "previous", "prev"):
        return "next" if word == "next" else "previous"
    if not word.isdecimal() or len(word) > 9:
        raise ValueError(f"{quoted(value)} is not a peer. Give a rank, next or previous.")
    return int(word)


class Spread(Model):
    """A log-normal duration, random for each rank and each time."""

    median: Limit
    p99: Limit

    @model_validator(mode="after")
    def _ordered(self) -> "Spread":
        if self.p99 < self.median:
            raise Mistake(("p99",), "p99 is below the median. Make it at least as long.")
        return self

    @property
    def sigma(self) -> float:
        """The standard deviation of the duration's logarithm."""
        return math.log(self.p99 / self.median) / _Z_OF_P99


Takes = Annotated[
    Annotated[Duration, Tag("<fixed>")] | Annotated[Spread, Tag("<spread>")],
    Discriminator(lambda value: "<spread>" if isinstance(value, Mapping | Spread) else "<fixed>"),
]


class BaseStep(Model):
    """A line of the training script. It runs on `ranks`, on the members of `group`, or on all."""

    op: str
    name: str | None = None
    ranks: Ranks | None = None
    group: str | None = None

    @property
    def label(self) -> str:
        """What reports call the step."""
        return self.name or self.op


class Init(BaseStep):
    """`init_process_group`."""

    op: Literal["init"]


class Destroy(BaseStep):
    """`destroy_process_group`: of `group`, or of everything."""

    op: Literal["destroy"]


class NewGroup(BaseStep):
    """`new_group`, called on every rank. Without `timeout` the group gets the backend's default."""

    op: Literal["new_group"]
    group: str
    timeout: Limit | None = None
    backend: Annotated[GroupBackend, spelled(GroupBackend, "a group's backend")] | None = None


class SetTimeout(BaseStep):
    """Changes the timeout of a group's later collectives."""

    op: Literal["set_timeout"]
    timeout: Limit


class Work(BaseStep):
    """Time spent alone."""

    op: Literal["work"]
    takes: Takes


class Checkpoint(BaseStep):
    """Work that a restart resumes after."""

    op: Literal["checkpoint"]
    takes: Takes = 0.0
    is_async: bool = Field(
        False, alias="async", description="Written in the background, and usable once done."
    )


class Loop(BaseStep):
    """A `for` loop of the script."""

    op: Literal["loop"]
    times: Natural
    body: "tuple[Step, ...]" = Field(min_length=1)


class Communication(BaseStep):
    """`size` is the tensor that each rank passes in; for gather and scatter, one rank's piece."""

    size: Size = 4096
    dtype: Annotated[str, BeforeValidator(_dtype)] = "float32"
    wait: bool = True

    @property
    def numel(self) -> int:
        return max(1, self.size // DTYPE_BYTES[self.dtype])


class Collective(Communication):
    """A collective in which all members play the same part."""

    op: Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"]
    algorithm: Annotated[Algorithm, spelled(Algorithm, "an algorithm")] | None = None
    uneven: bool = Field(False, description="Whether an all_to_all's size may differ by rank.")


RootedOp = Literal["broadcast", "reduce", "gather", "scatter"]
ROOTED = get_args(RootedOp)
"""A rank can finish one of these, and go on, while others are still in it."""


class Rooted(Communication):
    """A collective to or from `root`: by default, the group's first member."""

    op: RootedOp
    root: Natural | None = None
    algorithm: (
        Annotated[Literal["ring"], spelled(Literal["ring"], "this op's algorithm")] | None
    ) = None


class Transfer(Communication):
    """Point to point. The rank at the end of the group skips `next` or `previous`."""

    op: Literal["send", "recv"]
    peer: Annotated[int | Literal["next", "previous"], BeforeValidator(_peer)]


class Pass(NamedTuple):
    """One microbatch going through one stage of a pipeline, forward or backward."""

    recv: Transfer
    work: Work
    send: Transfer


class Pipeline(Communication):
    """One step of a pipeline whose stages are the group's members. `size` is one activation's."""

    op: Literal["pipeline"]
    schedule: Annotated[ScheduleName, spelled(ScheduleName, "a schedule")] = "1f1b"
    microbatches: Annotated[Count, Field(le=4096)]
    forward: Duration
    backward: Duration

    def passes(self) -> tuple[Pass, Pass]:
        """The forward and the backward pass, as plain steps."""
        where = {"group": self.group, "ranks": self.ranks}
        message = {"name": self.label, "size": self.size, "dtype": self.dtype, "wait": False}

        def one(name: str, takes: float, source: str, target: str) -> Pass:
            return Pass(
                Transfer.model_validate({"op": "recv", "peer": source, **where, **message}),
                Work.model_validate({"op": "work", "name": name, "takes": takes, **where}),
                Transfer.model_validate({"op": "send", "peer": target, **where, **message}),
            )

        return (
            one("forward", self.forward, "previous", "next"),
            one("backward", self.backward, "next", "previous"),
        )


class MonitoredBarrier(BaseStep):
    """gloo's barrier that names who is missing. Without `timeout` it waits gloo's default."""

    op: Literal["monitored_barrier"]
    timeout: Limit | None = None


class StoreCall(BaseStep):
    """`store.set` or `store.get`, on the default group's TCPStore."""

    op: Literal["store_set", "store_get"]
    key: str


class Sync(BaseStep):
    """Waits for everything that the rank has queued."""

    op: Literal["sync"]


AnyStep = (
    Init
    | Destroy
    | NewGroup
    | SetTimeout
    | Work
    | Checkpoint
    | Loop
    | Collective
    | Rooted
    | Transfer
    | Pipeline
    | MonitoredBarrier
    | StoreCall
    | Sync
)
OPS: tuple[str, ...] = tuple(
    op for step in get_args(AnyStep) for op in get_args(step.model_fields["op"].annotation)
)
Step = Annotated[AnyStep, Field(discriminator="op"), BeforeValidator(tagged("op", OPS, "an op"))]


def walk(steps: Sequence[Step], path: Path = ("program",)) -> Iterator[tuple[Path, Step]]:
    """Every step with its place in the scenario, in the order written, loops before their body."""
    for index, step in enumerate(steps):
        yield (*path, index), step
        if isinstance(step, Loop):
            yield from walk(step.body, (*path, index, "body"))


def transfers(steps: Sequence[Step]) -> Iterator[Transfer]:
    """Every send and recv, those within a pipeline too."""
    for _, step in walk(steps):
        if isinstance(step, Transfer):
            yield step
        elif isinstance(step, Pipeline):
            yield from (end for each in step.passes() for end in (each.recv, each.send))


def triggers(steps: Sequence[Step]) -> Iterator[Step]:
    """All that a fault's `at` can name: every step, and a pipeline's forward and backward."""
    for _, step in walk(steps):
        yield step
        if isinstance(step, Pipeline):
            yield from (each.work for each in step.passes())


def has_random_durations(steps: Sequence[Step]) -> bool:
    """Whether one of these steps, or of those inside them, has a random duration."""
    return any(isinstance(getattr(step, "takes", None), Spread) for _, step in walk(steps))


def saves_in_background(steps: Sequence[Step]) -> bool:
    return any(isinstance(step, Checkpoint) and step.is_async for _, step in walk(steps))


def calls_wait(step: Step) -> bool:
    """Whether `work.wait()` is called for a step: by the script, or inside send and recv."""
    is_queued = isinstance(step, Communication) and not step.wait
    return is_queued or isinstance(step, Transfer | Pipeline)


def repeats_after_restart(step: Step) -> bool:
    """Whether a restarted job takes a step again on its way to the checkpoint that it resumes at.

    A script sets itself up anew, and that includes the keys that it publishes in the store.
    """
    return step.op in ("init", "new_group", "set_timeout", "store_set")
