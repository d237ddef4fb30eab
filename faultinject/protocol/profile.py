"""How emulated NCCL is to behave, as resolved by the supervisor from `scenarios.pytorch`.

A launcher or a script may set NCCL's variables after the plan is written. The rank then leaves them
in a folder, and the supervisor, which has the rules loaded, leaves the new profile beside them.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

_PREFIXES = ("NCCL_", "TORCH_NCCL_", "TORCH_FR_", "TORCH_DISTRIBUTED_DEBUG")
#: The timeout of the gloo groups that carry emulated NCCL's data, which is never meant to run out.
CARRIER_TIMEOUT_S = 20 * 86400.0
_POLL_S = 0.002


@dataclass(frozen=True)
class WatchdogProfile:
    """The fields of `WatchdogRules` that the emulation acts on, in real seconds."""

    runs: bool
    raises_in_wait: bool
    logs: bool
    needs_gil: bool
    signals_dump: bool
    pause_s: float
    aborts_communicators: bool
    ends: Literal["nothing", "communicator", "process"]
    heartbeat_s: float | None
    monitor_aborts: bool
    dump_s: float
    dump_poll_s: float


@dataclass(frozen=True)
class BackendProfile:
    """The fields of `BackendRules` that the emulation acts on, in real seconds."""

    default_timeout_s: float
    gloo_beside_nccl: bool
    barrier_on_gloo: bool
    has_monitored_barrier: bool


@dataclass(frozen=True)
class AlgorithmProfile:
    """What decides which links a collective takes."""

    #: The value of NCCL_ALGO.
    asked: str
    #: By op, for those that it leaves no choice. With None, the call fails.
    forced: dict[str, str | None]
    #: The rows of `SOCKET_TUNING`: op, hosts, least and first excluded size, algorithm.
    over_sockets: list[tuple[str, int, int, int, str]]
    most_tuned_hosts: int
    #: For each small number of hosts, from 0: each host's neighbours in the trees.
    trees: list[list[list[int]]]


@dataclass(frozen=True)
class RecorderProfile:
    """What the Flight Recorder keeps, and how the path of a rank's dump begins."""

    entries: int
    #: The job's own choice, if it has made one.
    asked_prefix: str | None
    #: Otherwise, within the folder of logs.
    own_prefix: str
    #: Whether it can tell that a GPU has begun a call.
    is_timed: bool = False


@dataclass(frozen=True)
class Profile:
    """ProcessGroupNCCL's settings for one release and one cluster, in real seconds."""

    nccl_version: str
    #: By `backend_key`.
    backends: dict[str, BackendProfile]
    watchdog: WatchdogProfile
    algorithms: AlgorithmProfile
    recorder: RecorderProfile
    #: One on whose value init raises.
    rejected_variable: str | None
    nonblocking_timeout_s: float | None
    bootstrap_retry_s: float
    #: The format of what NCCL then returns.
    refusal_result: str
    #: How far ahead of the others a restarted first rank must be, to replace the old id in time.
    head_start_s: float
    #: Ranks that do things within this time of each other count as doing them at once.
    skew_s: float
    runtime_connect: bool
    eager_p2p_shares_communicator: bool
    shm_pool_bytes: int
    ib_retry_s: float | None
    intra_node: str
    inter_node: str
    #: Those that it was resolved from. None for a scenario's, which no later variable changes.
    variables: dict[str, str] | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Profile:
        parts = {
            "backends": {key: BackendProfile(**each) for key, each in fields["backends"].items()},
            "watchdog": WatchdogProfile(**fields["watchdog"]),
            "algorithms": AlgorithmProfile(**fields["algorithms"]),
            "recorder": RecorderProfile(**fields["recorder"]),
        }
        return cls(**{**fields, **parts})


def backend_name(given: object) -> str:
    """A backend string as scenarios spell it. torch takes the devices in any order."""
    return ",".join(sorted(str(given or "undefined").lower().split(","), reverse=True))


def backend_key(name: str, *, is_eager: bool) -> str:
    return f"{name} with a device_id" if is_eager else name


def nccl_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name.startswith(_PREFIXES)}


def brought_up_to_date(profile: Profile, folder: Path) -> Profile:
    """In a rank: the profile for its environment as that stands now."""
    variables = nccl_variables(os.environ)
    if profile.variables is None or profile.variables == variables:
        return profile
    folder.mkdir(parents=True, exist_ok=True)
    answer = folder / f"{os.getpid()}.answer"
    _write_whole(answer.with_suffix(".question"), variables)
    while not answer.exists():
        time.sleep(_POLL_S)
    return Profile.from_json(_take(answer))


def answer_questions(folder: Path, resolve: Callable[[dict[str, str]], Profile]) -> None:
    """In the supervisor: resolves the variables of each rank that waits for that."""
    for question in folder.glob("*.question"):
        _write_whole(question.with_suffix(".answer"), asdict(resolve(_take(question))))


def _write_whole(path: Path, content: object) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(content))
    draft.replace(path)


def _take(path: Path) -> Any:
    content = json.loads(path.read_text())
    path.unlink()
    return content
