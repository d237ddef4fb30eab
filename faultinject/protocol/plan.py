"""What the supervisor tells every agent of a job."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

PLAN_VARIABLE = "HANGSIM_PLAN"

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
    duration_s: float | None = None
    code: int = 0
    size_bytes: int = 0
    bytes_per_s: float = 0
    cuda_error: str = "assert"

    @property
    def from_start(self) -> bool:
        return self.at is None and self.after_s is None and not self.optimizer_step


@dataclass(frozen=True)
class Plan:
    run_dir: str
    #: Names the supervisor among those that share the run directory.
    host: str
    keeper_socket: str
    strikes: list[Strike] = field(default_factory=list)
    #: None leaves the choice to the script.
    backend: BackendName | None = None
    gpus: int = 0
    cap_s: float | None = None
    #: The ranks play a scenario: its steps trigger the faults, and not torch's calls.
    scripted: bool = False
    #: The job is being written down as a scenario.
    is_recorded: bool = False
    #: Each attempt keeps to store keys of its own, which stock torch does not.
    own_keys: bool = False
    private_network: bool = False
    private_shm: bool = False
    #: The node of each rank. Ranks beyond the list are on node 0.
    nodes: list[int] = field(default_factory=list)
    #: Bytes of /dev/shm that each node starts with; None is no limit.
    shm_bytes: list[int | None] = field(default_factory=list)
    #: The class and the template of each message, in the words of the torch version asked for.
    wording: dict[str, tuple[str | None, str]] = field(default_factory=dict)
    #: The fields of `emulation.profile.Profile`.
    emulation: dict[str, Any] = field(default_factory=dict)

    @property
    def limits_shm(self) -> bool:
        has_quota = any(strike.kind == "shm_quota" for strike in self.strikes)
        return has_quota or any(size is not None for size in self.shm_bytes)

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

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: str) -> Plan:
        fields = json.loads(Path(path).read_text())
        return cls(**{**fields, "strikes": [Strike(**strike) for strike in fields["strikes"]]})
