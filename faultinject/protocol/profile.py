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

_PREFIXES = ("NCCL_", "TORCH_NCCL_")
_POLL_S = 0.002


@dataclass(frozen=True)
class WatchdogProfile:
    """The fields of `WatchdogRules` that the emulation acts on, in real seconds."""

    runs: bool
    raises_in_wait: bool
    logs: bool
    signals_dump: bool
    pause_s: float
    ends: Literal["nothing", "communicator", "process"]
    heartbeat_s: float | None


@dataclass(frozen=True)
class Profile:
    """ProcessGroupNCCL's settings for one release and one cluster, in real seconds."""

    nccl_version: str
    default_timeout_s: float
    watchdog: WatchdogProfile
    nonblocking_timeout_s: float | None
    bootstrap_retry_s: float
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
        return cls(**{**fields, "watchdog": WatchdogProfile(**fields["watchdog"])})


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
