"""What the supervisor tells every agent of a job."""

from __future__ import annotations

import contextlib
import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from .profile import Profile
from .wording import Wording

PLAN_VARIABLE = "HANGSIM_PLAN"
#: For a fork server, which has no plan. Frameworks look for GPUs as they are imported.
FAKE_GPUS_VARIABLE = "HANGSIM_FAKE_GPUS"

BackendName = Literal["gloo", "nccl", "nccl-emulated"]


@dataclass(frozen=True)
class Strike:
    """One fault, in real seconds and in the ranks' own numbering."""

    index: int
    kind: str
    ranks: list[int] | None = None
    at: str | None = None
    nth: int = 1
    group: list[int] | None = None
    after_s: float | None = None
    optimizer_step: int | None = None
    repeat: bool = False
    #: The fault's own fields, by their names in the scenario language: `duration`, `code`, ...
    parameters: dict[str, Any] = field(default_factory=dict)
    #: The only one of its rank's processes that it strikes, counted from 1.
    attempt: int | None = None

    @property
    def names_function(self) -> bool:
        return ":" in (self.at or "")

    @property
    def from_start(self) -> bool:
        return self.at is None and self.after_s is None and not self.optimizer_step


@dataclass(frozen=True)
class Plan:
    """All that an agent knows before its rank starts. Every value in it is already resolved."""

    run_dir: str
    #: Names the supervisor among those that share the run directory.
    host: str
    keeper_socket: str
    strikes: list[Strike] = field(default_factory=list)
    #: None leaves the choice to the script.
    backend: BackendName | None = None
    gpus: int = 0
    #: How many each node pretends to have. With any, NCCL is emulated.
    fake_gpus: int = 0
    #: The file of the clock that the job shares, if it is fast-forwarded.
    clock: str | None = None
    cap_s: float | None = None
    #: The ranks play a scenario: its steps trigger the faults, and not torch's calls.
    scripted: bool = False
    #: The job is being written down as a scenario.
    is_recorded: bool = False
    #: The folder in which each rank writes down the triggers that it comes to.
    survey: str | None = None
    #: The scenario's script, or its release, starts each store key with the agent's restart count.
    prefixes_keys: bool = False
    #: hangsim chose the job's addresses, so no store need listen beyond loopback.
    stores_on_loopback: bool = False
    private_network: bool = False
    private_shm: bool = False
    #: The node of each rank. Ranks beyond the list are on node 0.
    nodes: list[int] = field(default_factory=list)
    #: Bytes of /dev/shm that each node starts with; None is no limit.
    shm_bytes: list[int | None] = field(default_factory=list)
    #: Whether a node has a limit there, or a fault may give it one.
    limits_shm: bool = False
    wording: Wording = field(default_factory=Wording)
    #: None unless NCCL is emulated.
    profile: Profile | None = None

    @property
    def questions(self) -> Path:
        """The folder in which ranks ask their supervisor for another profile."""
        return Path(self.run_dir, "questions", self.host)

    @property
    def refusal(self) -> Path:
        """The file in which a process says what fake GPUs could not do."""
        return Path(self.run_dir, "refusal.json")

    def node_of(self, rank: int) -> int:
        return self.nodes[rank] if rank < len(self.nodes) else 0

    def path(self, *parts: str) -> Path:
        """A file in the run directory, with its folder made."""
        path = Path(self.run_dir, *parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def claim(self, *parts: str) -> bool:
        """True for exactly one caller among all the processes of the job, restarts included."""
        try:
            self.path(*parts).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def clock_origin(self) -> float:
        """When the first rank asked this: the time that `after` counts from."""
        path = self.path("origin")
        with contextlib.suppress(FileExistsError):
            # A link is made whole or not at all, so no rank reads half a number.
            path.symlink_to(repr(time.time()))
        return float(os.readlink(path))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: str) -> Plan:
        fields = json.loads(Path(path).read_text())
        fields["strikes"] = [Strike(**strike) for strike in fields["strikes"]]
        fields["wording"] = Wording(**fields["wording"])
        fields["profile"] = fields["profile"] and Profile.from_json(fields["profile"])
        return cls(**fields)
