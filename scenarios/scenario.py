"""A scenario: a cluster, a software stack, a program that every rank runs, and faults."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, WithJsonSchema

from .errors import quoted
from .expectation import Expectation
from .failures import Failures
from .faults import AnyFault
from .fields import Count, Duration, Limit, Model, Natural, Size, choose, spelled, squashed
from .groups import GroupSpec, Layout, Parallel, families
from .hardware import Hardware
from .pytorch.frameworks import FRAMEWORKS
from .pytorch.launchers import LAUNCHERS
from .pytorch.timeouts import Timeout
from .pytorch.versions import NEWEST, parse_version
from .ranks import RankSet
from .steps import NewGroup, Step

FORMAT_VERSION = 1

Backend = Literal["nccl", "gloo", "cuda:nccl,cpu:gloo", "cuda:nccl", "cpu:gloo", "undefined"]
"""What is passed to init_process_group. `undefined` is what torch makes of none."""
if TYPE_CHECKING:
    Launcher = str
    Framework = str
else:
    # Made of the table, so that a new row there is a new word of the language.
    Launcher = Literal[tuple(LAUNCHERS)]
    Framework = Literal[tuple(FRAMEWORKS)]
Rendezvous = Literal["static", "c10d"]
IntraNode = Literal["nvlink", "shm", "socket"]
InterNode = Literal["infiniband", "socket"]
MonitorScope = Literal["thread", "rank"]
MonitorAction = Literal["exit", "restart"]


def _format_version(value: object) -> int:
    if not re.fullmatch(rf"{FORMAT_VERSION}(\.0*)?", str(value).strip()):
        raise ValueError(
            f"this hangsim reads version {FORMAT_VERSION}, not {quoted(value)}. "
            "A newer file needs a newer hangsim."
        )
    return FORMAT_VERSION


def _backend(value: object) -> str:
    """torch takes the devices in any order."""
    in_order = ",".join(sorted(squashed(value).split(","), reverse=True))
    is_known = in_order in get_args(Backend)
    return choose(in_order if is_known else value, get_args(Backend), "a backend")


def _torch(value: object) -> str:
    if value == 2.1:
        raise ValueError('the number 2.1 could be "2.1" or "2.10". Give the version as text.')
    return "{}.{}".format(*parse_version(str(value)))


def _variables(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    return {
        name: str(int(value) if isinstance(value, bool) else value)
        if isinstance(value, int | float)
        else value
        for name, value in given.items()
        if value is not None
    }


_SCALAR = {"type": ["string", "number", "boolean"]}


class Cluster(Model):
    """The machines that the job runs on, with one rank for each GPU."""

    nodes: Count = 1
    ranks_per_node: Count = 1
    intra_node: Annotated[IntraNode, spelled(IntraNode, "a link within a node")] = "nvlink"
    inter_node: Annotated[InterNode, spelled(InterNode, "a link between nodes")] = "infiniband"
    shm: Size | None = Field(None, description="Each node's /dev/shm. Unlimited if left out.")
    hardware: Hardware = "h100"


class Stack(Model):
    """The software: torch's release, its backend, the launcher and their variables."""

    backend: Annotated[Backend, BeforeValidator(_backend)] = "nccl"
    torch: Annotated[str, BeforeValidator(_torch), WithJsonSchema(_SCALAR)] = NEWEST
    launcher: Annotated[Launcher, spelled(Launcher, "a launcher")] = "torchrun"
    framework: Annotated[Framework, spelled(Framework, "a framework")] | None = Field(
        None, description="What calls init_process_group. It only words a review's lines to paste."
    )
    rendezvous: Annotated[Rendezvous, spelled(Rendezvous, "a rendezvous")] = "static"
    eager_init: bool = Field(False, description="Whether init gets a device_id.")
    max_restarts: Annotated[Natural, Field(le=1000)] = 0
    keys_per_attempt: bool = Field(
        False, description="Whether the script puts TORCHELASTIC_RESTART_COUNT in a PrefixStore."
    )
    env: Annotated[
        dict[str, str],
        BeforeValidator(_variables),
        WithJsonSchema({"type": "object", "additionalProperties": _SCALAR}),
    ] = Field(default_factory=dict)

    @property
    def transport(self) -> Literal["nccl", "gloo"]:
        """What carries the job's tensors. They are on the GPU, unless there is only gloo."""
        return "gloo" if self.backend in ("gloo", "cpu:gloo") else "nccl"


class Timeouts(Model):
    """Those left out take the real stack's default."""

    process_group: Limit | None = None
    store: Limit | None = None
    heartbeat: Limit | None = None
    rendezvous: Limit | None = None
    exit_barrier: Limit | None = None
    job: Limit | None = Field(None, description="The scheduler's time limit.")


class ProgressMonitor(Model):
    """A timer outside c10d, which runs from the start of the script. Each loop pass resets it."""

    name: str = "monitor"
    timeout: Limit
    scope: Annotated[MonitorScope, spelled(MonitorScope, "a monitor's scope")] = Field(
        "rank", description="A thread in the rank, which stops with it, or a process beside it."
    )
    then: Annotated[MonitorAction, spelled(MonitorAction, "what a monitor does")] = "exit"


class Recorded(Model):
    """The size of the run whose durations a scenario still has."""

    ranks: Count
    took: Duration


class Scenario(Model):
    """One job and what goes wrong in it. Durations are in seconds, sizes in bytes."""

    version: Annotated[int, BeforeValidator(_format_version)] = FORMAT_VERSION
    name: str = "scenario"
    description: str = ""
    recorded: Recorded | None = Field(None, description="Remove it once the durations are real.")
    guessed: bool = Field(False, description="Whether the program is only a stand-in.")
    cluster: Cluster
    stack: Stack = Field(default_factory=Stack)
    timeouts: Timeouts = Field(default_factory=Timeouts)
    monitors: tuple[ProgressMonitor, ...] = ()
    failures: Failures | None = None
    parallel: Parallel = Field(default_factory=dict)
    groups: dict[str, GroupSpec] = Field(default_factory=dict)
    program: tuple[Step, ...] = Field(min_length=1)
    faults: tuple[AnyFault, ...] = ()
    horizon: Limit | None = Field(None, description="When to stop looking.")
    seed: Natural = 0
    expect: Expectation | None = None
    cure: dict[str, Any] = Field({}, description="Overrides under which the job completes.")

    @property
    def world_size(self) -> int:
        return self.cluster.nodes * self.cluster.ranks_per_node

    @property
    def world(self) -> RankSet:
        return RankSet(range(self.world_size))

    @property
    def has_real_durations(self) -> bool:
        """If not, nothing follows from its waits being short."""
        return not (self.recorded or self.guessed)

    @property
    def all_groups(self) -> dict[str, GroupSpec]:
        """Those of `parallel`, and those of `groups`."""
        return {**families(self.parallel, self.world_size), **self.groups}

    @property
    def monitor_timeouts(self) -> dict[Timeout, ProgressMonitor]:
        return {
            Timeout(monitor.name, monitor.timeout, f"monitors[{index}].timeout"): monitor
            for index, monitor in enumerate(self.monitors)
        }

    def stack_of(self, group: str | None) -> Stack:
        """The stack as one group has it, which may have a backend of its own."""
        for step in self.program if self.stack.transport == "nccl" else ():
            if isinstance(step, NewGroup) and step.group == group and step.backend:
                return self.stack.model_copy(update={"backend": step.backend})
        return self.stack

    def layout(self, group: str | None) -> Layout:
        """The members of a named group or family; None is the default group."""
        return Layout.of(self.world if group is None else self.all_groups[group], self.world_size)

    def ranks_of(self, step: Step) -> RankSet:
        """The ranks that run a step when they come to it."""
        members = self.world if step.op == "new_group" else self.layout(step.group).ranks
        return members if step.ranks is None else members & step.ranks
