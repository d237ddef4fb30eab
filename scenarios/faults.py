"""The faults: the same words in YAML, on the command line and in Python."""

import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BeforeValidator, Field, model_validator

from .errors import Mistake, quoted
from .fields import (
    Bandwidth,
    Count,
    Duration,
    Model,
    Natural,
    Ranks,
    Size,
    choose,
    spelled,
    squashed,
    tagged,
)
from .ranks import RankSet
from .steps import OPS
from .units import format_duration, format_size

# What `hangsim.faults` exports.
__all__ = [
    "CudaError",
    "Delay",
    "DiskFull",
    "Error",
    "Exit",
    "Fault",
    "Freeze",
    "Hang",
    "HoldGil",
    "KernelHang",
    "Kill",
    "Nan",
    "NodeLoss",
    "Oom",
    "Partition",
    "ShmQuota",
    "Signal",
    "Skip",
    "SlowLink",
    "StorageStall",
    "StoreLoss",
    "StoreStall",
    "TornWrite",
    "WatchdogStall",
]

CudaErrorKind = Literal["assert", "ecc", "unhandled", "illegal_access"]
SignalTarget = Literal["rank", "launcher", "all"]

#: Signals that end a process which does not handle them, with their numbers on Linux.
SIGNALS = {
    "HUP": 1,
    "INT": 2,
    "QUIT": 3,
    "ABRT": 6,
    "BUS": 7,
    "KILL": 9,
    "USR1": 10,
    "SEGV": 11,
    "USR2": 12,
    "ALRM": 14,
    "TERM": 15,
    "XCPU": 24,
}

_TRIGGERS = ("at", "after", "optimizer_step")
TRIGGER_WORDS = (*OPS, "rendezvous", "dataloader", "file")
_TRIGGER_WORDS = {squashed(word): word for word in TRIGGER_WORDS}


def _group(value: object) -> str:
    return value if isinstance(value, str) else str(RankSet.parse(value))


def _signal(value: object) -> str:
    """`TERM`, `sigterm`, `15` and `signal.SIGTERM` are one signal."""
    by_number = {str(number): name for name, number in SIGNALS.items()}
    word = str(getattr(value, "name", value)).strip().upper().removeprefix("SIG")
    return choose(by_number.get(word, word), SIGNALS, "a signal that ends a process")


def _fraction(value: object) -> float:
    text = str(value).strip()
    try:
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        fraction = -1
    if not 0 <= fraction <= 1:
        raise ValueError(f"{quoted(value)} is not a fraction from 0 to 1. Try 0.5 or 50%.")
    return fraction


class Fault(Model):
    """Strikes `ranks` (all, if left out) at its trigger (from the start, if it has none).

    `at` strikes just before the rank's `nth` step with that op or name, within `group` if one is
    given: a group's name in a scenario, a set of ranks in a script. With `repeat` it also strikes
    before every later such step, and again after each restart. In a script, `attempt` keeps it to
    one attempt: 2 is the first restart.
    """

    needs_nccl: ClassVar[bool] = False
    """Whether it strikes something that gloo does not have."""

    fault: str
    ranks: Ranks | None = None
    at: str | None = None
    nth: Count = 1
    group: Annotated[str, BeforeValidator(_group)] | None = None
    after: Duration | None = None
    optimizer_step: Natural | None = None
    repeat: bool = False
    attempt: Count | None = None

    @model_validator(mode="after")
    def _one_trigger(self) -> "Fault":
        given = [key for key in _TRIGGERS if getattr(self, key) is not None]
        if len(given) > 1:
            raise Mistake((given[1],), f"{' and '.join(given)} are both triggers. Keep one.")
        if self.at is None and (self.nth != 1 or self.group is not None):
            key = "nth" if self.nth != 1 else "group"
            raise Mistake((key,), f'{key} narrows "at", which is missing. Add at=all_reduce, say.')
        return self

    @property
    def at_op(self) -> str | None:
        """The op (or `rendezvous`, `dataloader` or `file`) that `at` spells, if it spells one."""
        return _TRIGGER_WORDS.get(squashed(self.at))

    def __str__(self) -> str:
        """The fault as `--fault` takes it."""
        words = [self.fault]
        for key, value in self.model_dump(exclude_defaults=True, exclude={"fault"}).items():
            if key in ("after", "duration", "grace"):
                value = format_duration(value)
            elif key in ("size", "bandwidth"):
                value = format_size(value) + ("/s" if key == "bandwidth" else "")
            words.append(f"{key}={'true' if value is True else shlex.quote(str(value))}")
        return " ".join(words)


class Delay(Fault):
    """The rank is late."""

    fault: Literal["delay"] = "delay"
    duration: Duration


class Hang(Fault):
    """The rank never goes on; its other threads stay alive."""

    fault: Literal["hang"] = "hang"


class Freeze(Fault):
    """The rank is stopped whole, as by SIGSTOP: for `duration`, or for good."""

    fault: Literal["freeze"] = "freeze"
    duration: Duration | None = None


class HoldGil(Fault):
    """The rank is stuck in C with the GIL held, so that its Python threads stop too."""

    fault: Literal["hold_gil"] = "hold_gil"
    duration: Duration | None = None


class Signal(Fault):
    """A preemption: this signal, and SIGKILL after `grace` if one is given.

    It goes `to` the rank, to its launcher, or to `all` of its node: the launcher and every rank.
    """

    fault: Literal["signal"] = "signal"
    name: Annotated[str, BeforeValidator(_signal)] = "TERM"
    grace: Duration | None = None
    to: Annotated[SignalTarget, spelled(SignalTarget, "one that a signal goes to")] = "rank"


class NodeLoss(Fault):
    """The rank dies with its node's other ranks and launcher."""

    fault: Literal["node_loss"] = "node_loss"


class Kill(Fault):
    """The rank gets SIGKILL."""

    fault: Literal["kill"] = "kill"


class Exit(Fault):
    """The rank leaves by itself."""

    fault: Literal["exit"] = "exit"
    code: Annotated[Natural, Field(le=255)] = 0


class Error(Fault):
    """The rank raises."""

    fault: Literal["error"] = "error"


class Skip(Fault):
    """The rank leaves the step out."""

    fault: Literal["skip"] = "skip"


class Nan(Fault):
    """The rank puts a NaN into its tensor before the call."""

    fault: Literal["nan"] = "nan"


class Oom(Fault):
    """The rank runs out of GPU memory."""

    fault: Literal["oom"] = "oom"


class CudaError(Fault):
    """The rank's device fails. An `illegal_access` happens inside the next collective."""

    fault: Literal["cuda_error"] = "cuda_error"
    kind: Annotated[CudaErrorKind, spelled(CudaErrorKind, "a kind of CUDA error")] = "assert"


class KernelHang(Fault):
    """The rank queues a collective that never runs."""

    needs_nccl = True

    fault: Literal["kernel_hang"] = "kernel_hang"


class WatchdogStall(Fault):
    """The rank's watchdog thread is stuck."""

    needs_nccl = True

    fault: Literal["watchdog_stall"] = "watchdog_stall"


class ShmQuota(Fault):
    """The rank shares a `/dev/shm` of this size with its node."""

    fault: Literal["shm_quota"] = "shm_quota"
    size: Size


class Partition(Fault):
    """The rank is cut off: for `duration`, or for good."""

    fault: Literal["partition"] = "partition"
    duration: Duration | None = None


class SlowLink(Fault):
    """The rank's link is throttled to `bandwidth`, in bytes a second."""

    fault: Literal["slow_link"] = "slow_link"
    bandwidth: Bandwidth


class StoreLoss(Fault):
    """The rank finds the store gone."""

    fault: Literal["store_loss"] = "store_loss"


class StoreStall(Fault):
    """The rank gets no answer from the store: for `duration`, or for good."""

    fault: Literal["store_stall"] = "store_stall"
    duration: Duration | None = None


class StorageFault(Fault):
    """Strikes the first write of a checkpoint from its trigger on: by default `at=checkpoint`."""

    @model_validator(mode="before")
    @classmethod
    def _at_checkpoint(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and all(given.get(key) is None for key in _TRIGGERS):
            return {**given, "at": "checkpoint"}
        return given


class TornWrite(StorageFault):
    """The rank is killed when it has written this `fraction` of a file."""

    fault: Literal["torn_write"] = "torn_write"
    fraction: Annotated[float, BeforeValidator(_fraction)] = 0.5


class DiskFull(StorageFault):
    """The rank gets ENOSPC from a write."""

    fault: Literal["disk_full"] = "disk_full"


class StorageStall(StorageFault):
    """The rank waits in a write: for `duration`, or for good."""

    fault: Literal["storage_stall"] = "storage_stall"
    duration: Duration | None = None


_AnyFault = (
    Delay
    | Hang
    | Freeze
    | Kill
    | Exit
    | Error
    | Skip
    | Oom
    | CudaError
    | KernelHang
    | WatchdogStall
    | ShmQuota
    | Partition
    | SlowLink
    | StoreLoss
    | StoreStall
    | HoldGil
    | Signal
    | NodeLoss
    | Nan
    | TornWrite
    | DiskFull
    | StorageStall
)
FAULTS: tuple[str, ...] = tuple(kind.model_fields["fault"].default for kind in get_args(_AnyFault))


def split_spec(spec: str) -> dict[str, str]:
    """The keys and values of `delay ranks=0 duration=45s`; a value may hold spaces."""
    words = shlex.split(re.sub(r"\s*=\s*", "=", spec))
    if not words:
        raise ValueError("the fault is empty. Write it like 'hang ranks=2 at=all_reduce'.")
    key = "fault"
    fields = {key: words[0].removeprefix("fault=")}
    for word in words[1:]:
        if "=" in word:
            key, _, value = word.partition("=")
            if key in fields:
                raise ValueError(f"{quoted(key)} is given twice. Keep one.")
            fields[key] = value
        elif key == "fault":
            raise ValueError(f"{quoted(word)} is not key=value. Write it like ranks=2.")
        else:
            fields[key] += f" {word}"
    return {key: re.sub(r"^\[(.*)\]$", r"\1", value) for key, value in fields.items()}


def _as_mapping(given: Any) -> Mapping[str, Any]:
    fields = split_spec(given) if isinstance(given, str) else given
    normalised: Mapping[str, Any] = tagged("fault", FAULTS, "a fault")(fields)
    return normalised


AnyFault = Annotated[_AnyFault, Field(discriminator="fault"), BeforeValidator(_as_mapping)]
