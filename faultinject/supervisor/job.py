"""A job to run, and the plan for its agents that follows from it on this host."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hangsim.diagnosis import wording_of
from hangsim.diagnosis.catalogue.messages import FORMATS
from hangsim.scenarios import Fault
from hangsim.scenarios.pytorch.versions import NEWEST, OLDEST, release

from .. import host
from ..errors import UnsupportedError
from ..protocol.plan import BackendName, Plan, Strike
from ..report.experiment import Experiment, Script
from .launchers import JobLauncher

MOST_RANKS = 64

_NEEDS_NETWORK = ("partition", "slow_link")
_PREFERS_NETWORK = ("store_loss", "store_stall")


@dataclass(frozen=True)
class JobSpec:
    name: str
    launcher: JobLauncher
    #: None runs a script on whatever it asks for.
    backend: BackendName | None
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
    emulation: Mapping[str, Any] = field(default_factory=dict)
    cap_s: float | None = None
    #: Keep every call, and not just the latest.
    is_recorded: bool = False
    #: Real seconds from the launch.
    deadline_s: float | None = None
    #: Shared with the supervisors of the job's other nodes.
    run_dir: Path | None = None
    logs: Path | None = None
    #: Where the job's standard output and error go. None drops them.
    output: tuple[int, int] | None = None
    notes: Sequence[str] = ()
    script: Script | None = None

    def is_in_force_at_launch(self, strike: Strike) -> bool:
        """A quota on every rank need not wait for a script to say who its ranks are."""
        is_quota = strike.kind == "shm_quota" and strike.from_start
        return is_quota and strike.ranks is None and self.script is None

    def experiment(self, host_notes: Sequence[str]) -> Experiment:
        """What its report has to know of it."""
        script = self.script
        is_timed = any(each.after_s or each.kind in _NEEDS_NETWORK for each in self.strikes)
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
            shares_run_dir=self.run_dir is not None,
            notes=[*self.notes, *host_notes],
            script=script,
        )


def known_release(version: str | None) -> str:
    """The release in hangsim's table that is nearest to an installed one."""
    nearest = min(max(release(version or NEWEST), release(OLDEST)), release(NEWEST))
    return "{}.{}".format(*nearest)


def strike_of(index: int, fault: Fault, **changes: Any) -> Strike:
    given = fault.model_dump()
    fields = {
        "ranks": None if fault.ranks is None else list(fault.ranks),
        "at": fault.at_op or fault.at,
        "nth": fault.nth,
        "after_s": fault.after,
        "optimizer_step": fault.optimizer_step,
        "repeat": fault.repeat,
        "duration_s": given.get("duration"),
        "code": given.get("code", 0),
        "size_bytes": given.get("size", 0),
        "bytes_per_s": given.get("bandwidth", 0),
        "cuda_error": given.get("kind", "assert"),
    }
    return Strike(index, fault.fault, **(fields | changes))


def make_plan(job: JobSpec, run_dir: Path, name: str, scratch: Path) -> tuple[Plan, list[str]]:
    """The plan, and notes on how this host will carry it out. Refuses what it cannot."""
    kinds = {strike.kind for strike in job.strikes}
    _check_backend(job, kinds)
    notes = []
    private_shm = False
    if "shm_quota" in kinds or any(size is not None for size in job.shm_bytes):
        private_shm = bool(ability := host.private_shm())
        if not private_shm and job.backend == "nccl":
            raise UnsupportedError(f"NCCL's /dev/shm cannot be limited: {ability.obstacle}.")
        if not private_shm:
            notes.append(
                f"The /dev/shm quota was kept in-process, as {ability.obstacle}. "
                "It covers torch's shared tensors and emulated NCCL, and nothing else."
            )
    private_network = False
    if networked := sorted(kinds.intersection(_NEEDS_NETWORK + _PREFERS_NETWORK)):
        shared = host.Ability("--run-dir joins nodes, which a private network would keep apart")
        private_network = bool(ability := shared if job.run_dir else host.private_network())
        if not private_network and (needy := kinds.intersection(_NEEDS_NETWORK)):
            raise UnsupportedError(
                f"The fault {min(needy)} needs a network namespace, but {ability.obstacle}. "
                "To its peers, the fault freeze looks much like a partition."
            )
        if private_network and not job.script:
            notes.append(f"For {networked[0]}, the job ran in a network with only loopback in it.")
    formats = [wording_of(each, job.torch) for each in {each.name for each in FORMATS}]
    plan = Plan(
        run_dir=os.fspath(run_dir),
        host=name,
        keeper_socket=os.fspath(scratch / "keeper"),
        strikes=list(job.strikes),
        backend=job.backend,
        gpus=host.gpus() if job.backend in (None, "nccl") else 0,
        cap_s=job.cap_s,
        is_recorded=job.is_recorded,
        scripted=job.script is not None,
        own_keys=job.script is not None or job.backend == "nccl-emulated",
        private_network=private_network,
        private_shm=private_shm,
        nodes=list(job.nodes),
        shm_bytes=list(job.shm_bytes),
        wording={each.name: (each.exception, each.template) for each in formats if each},
        emulation=dict(job.emulation),
    )
    return plan, notes


def _check_backend(job: JobSpec, kinds: set[str]) -> None:
    if job.backend == "nccl":
        host.require_nccl()
    if job.backend == "nccl-emulated" and not (ability := host.emulation()):
        raise UnsupportedError(
            f"The backend nccl-emulated cannot run: {ability.obstacle}. The backend gloo can."
        )
    has_stream = job.backend in ("nccl", "nccl-emulated") or (not job.backend and host.gpus())
    if "kernel_hang" in kinds and not has_stream:
        raise UnsupportedError(
            "gloo has no kernels, so no kernel_hang. Use the backend nccl-emulated."
        )
    if "watchdog_stall" in kinds and job.backend != "nccl-emulated":
        raise UnsupportedError(
            "gloo has no watchdog, and NCCL's cannot be stalled from outside. "
            "For watchdog_stall, use the backend nccl-emulated."
        )
