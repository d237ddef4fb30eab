"""A job to run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from hangsim.scenarios import Fault
from hangsim.scenarios.pytorch.versions import NEWEST, OLDEST, release

from ..agent.effects import EFFECTS
from ..evidence.reading import JobEvidence
from ..protocol.plan import BackendName, Strike
from ..protocol.profile import Profile
from ..report.experiment import Experiment, Script
from .launchers import JobLauncher

MOST_RANKS = 64


class JobScheduler(Protocol):
    """What stands where Slurm does: it may give up on a job, or start its command again."""

    def reason_to_stop(self, evidence: JobEvidence) -> str | None: ...

    def requeues(self, evidence: JobEvidence) -> bool:
        """Asked once nothing of the job is left."""


@dataclass(frozen=True)
class JobSpec:
    """What a torchrun command line or an sbatch file would say, and the faults to inject."""

    name: str
    launcher: JobLauncher
    #: None runs a script on whatever it asks for.
    backend: BackendName | None
    fake_gpus: int = 0
    faults: Sequence[Fault] = ()
    #: The faults as the agents take them, in the same order.
    strikes: Sequence[Strike] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    #: Modules for a fork server to load. With none, every process starts afresh.
    preload: tuple[str, ...] = ()
    #: Files for the ranks, by their path in the run directory.
    files: Mapping[str, bytes] = field(default_factory=dict)
    #: The node of each rank, where hangsim starts the ranks.
    nodes: Sequence[int] = ()
    shm_bytes: Sequence[int | None] = (None,)
    #: The release whose words imitated errors have.
    torch: str = NEWEST
    #: A scenario's, for emulated NCCL. Without one, it follows from the job's variables.
    profile: Profile | None = None
    #: Whether the ranks' store keys are to start with their agent's restart count.
    prefixes_keys: bool = False
    cap_s: float | None = None
    #: The watchdog's pause, if `env` shortens it for the cap.
    capped_pause_s: float | None = None
    #: Keep every call, and not just the latest.
    is_recorded: bool = False
    fast_forward: bool = False
    #: Seconds from the launch, on the job's clock and on the real one.
    deadline_s: float | None = None
    real_deadline_s: float | None = None
    #: Shared with the supervisors of the job's other nodes.
    run_dir: Path | None = None
    logs: Path | None = None
    #: Where the job's standard output and error go. None drops them.
    output: tuple[int, int] | None = None
    notes: Sequence[str] = ()
    script: Script | None = None
    scheduler: JobScheduler | None = None
    #: The folder in which each rank writes down the triggers that it comes to.
    survey: Path | None = None
    #: It gets a network of its own, even if no fault needs one.
    is_isolated: bool = False
    #: Where its temporary folder is made, if not in the usual place.
    scratch_in: Path | None = None

    def is_in_force_at_launch(self, strike: Strike) -> bool:
        """A quota on every rank need not wait for a script to say who its ranks are."""
        is_quota = EFFECTS[strike.kind].limits_shm and strike.from_start
        return is_quota and strike.ranks is None and self.script is None

    def experiment(self, host_notes: Sequence[str]) -> Experiment:
        """What its report has to know of it."""
        script = self.script
        is_timed = any(
            each.after_s or EFFECTS[each.kind].private_network == "needs" for each in self.strikes
        )
        at_launch = (each.index for each in self.strikes if self.is_in_force_at_launch(each))
        return Experiment(
            name=self.name,
            backend=self.backend,
            torch=self.torch,
            faults=self.faults,
            strikes=self.strikes,
            struck_at_launch=frozenset(at_launch),
            has_set_times=is_timed or not script or bool(script.horizon_s or script.time_limit_s),
            cap_s=self.cap_s,
            pause_s=self.capped_pause_s,
            shares_run_dir=self.run_dir is not None,
            notes=[*self.notes, *host_notes],
            script=script,
        )


def known_release(version: str | None) -> str:
    """The release in hangsim's table that is nearest to an installed one."""
    nearest = min(max(release(version or NEWEST), release(OLDEST)), release(NEWEST))
    return "{}.{}".format(*nearest)
