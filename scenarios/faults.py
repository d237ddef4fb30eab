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
    "Error",
    "Exit",
    "Fault",
    "Freeze",
    "Hang",
    "KernelHang",
    "Kill",
    "Oom",
    "Partition",
    "ShmQuota",
    "Skip",
    "SlowLink",
    "StoreLoss",
    "StoreStall",
    "WatchdogStall",
]

CudaErrorKind = Literal["assert", "ecc", "unhandled", "illegal_access"]

_TRIGGER_WORDS = {squashed(word): word for word in (*OPS, "rendezvous")}


def _group(value: object) -> str:
    return value if isinstance(value, str) else str(RankSet.parse(value))


class Fault(Model):
    """Strikes `ranks` (all, if left out) at its trigger (from the start, if it has none).

    `at` strikes just before the rank's `nth` step with that op or name, within `group` if one is
    given: a group's name in a scenario, a set of ranks in a script. With `repeat` it also strikes
    before every later such step, and again after each restart.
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

    @model_validator(mode="after")
    def _one_trigger(self) -> "Fault":
        given = [key for key in ("at", "after", "optimizer_step") if getattr(self, key) is not None]
        if len(given) > 1:
            raise Mistake((given[1],), f"{' and '.join(given)} are both triggers. Keep one.")
        if self.at is None and (self.nth != 1 or self.group is not None):
            key = "nth" if self.nth != 1 else "group"
            raise Mistake((key,), f'{key} narrows "at", which is missing. Add at=all_reduce, say.')
        return self

    @property
    def at_op(self) -> str | None:
        """The op (or `rendezvous`) that `at` spells, if it spells one."""
        return _TRIGGER_WORDS.get(squashed(self.at))

    def __str__(self) -> str:
        """The fault as `--fault` takes it."""
        words = [self.fault]
        for key, value in self.model_dump(exclude_defaults=True, exclude={"fault"}).items():
            if key in ("after", "duration"):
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
