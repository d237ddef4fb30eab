"""Works out how this host will carry out a job, from what the effects of its faults declare."""

import os
from collections.abc import Mapping
from pathlib import Path

from hangsim.diagnosis import wording_of
from hangsim.diagnosis.catalogue.messages import CUDA_ERRORS, FORMATS

from .. import host
from ..agent.effects import EFFECTS
from ..errors import UnfitJobError, UnsupportedError
from ..protocol.plan import Plan
from ..protocol.wording import Wording
from . import backends, fastforward
from .job import JobSpec
from .launchers import Command


def make_plan(
    job: JobSpec, env: Mapping[str, str], run_dir: Path, name: str, scratch: Path
) -> tuple[Plan, list[str]]:
    """The plan, and notes on how this host will carry it out. Refuses what it cannot."""
    kinds = sorted({strike.kind for strike in job.strikes})
    if job.fast_forward:
        fastforward.check(job)
    _check_backend(job, kinds)
    notes: list[str] = []
    has_quota = any(EFFECTS[kind].limits_shm for kind in kinds)
    limits_shm = has_quota or any(size is not None for size in job.shm_bytes)
    private_shm = limits_shm and _gets_private_shm(job, notes)
    private_network = job.is_isolated or _gets_private_network(job, kinds, notes)
    is_emulated = job.backend == "nccl-emulated"
    plan = Plan(
        run_dir=os.fspath(run_dir),
        host=name,
        keeper_socket=os.fspath(scratch / "keeper"),
        strikes=list(job.strikes),
        backend=job.backend,
        gpus=host.gpus() if job.backend in (None, "nccl") else 0,
        fake_gpus=job.fake_gpus,
        clock=os.fspath(scratch / "clock") if job.fast_forward else None,
        cap_s=job.cap_s,
        is_recorded=job.is_recorded,
        survey=os.fspath(job.survey) if job.survey else None,
        scripted=job.script is not None,
        prefixes_keys=job.prefixes_keys,
        # A private network has only loopback, and its cuts lead to the store by other addresses.
        stores_on_loopback=not (isinstance(job.launcher, Command) or private_network),
        private_network=private_network,
        private_shm=private_shm,
        nodes=list(job.nodes),
        shm_bytes=list(job.shm_bytes),
        limits_shm=limits_shm,
        wording=_wording(job.torch),
        profile=(job.profile or backends.script_profile(job.torch, env)) if is_emulated else None,
    )
    return plan, notes


def _check_backend(job: JobSpec, kinds: list[str]) -> None:
    effects = [EFFECTS[kind] for kind in kinds]
    # A script that is left to choose may take NCCL wherever there is a GPU.
    possible = {job.backend} if job.backend else {"gloo", "nccl"}
    for effect in effects:
        if effect.backends and possible.isdisjoint(effect.backends):
            raise UnfitJobError(effect.refusal)
    if job.backend == "nccl":
        host.require_nccl()
    if job.backend == "nccl-emulated" and not (ability := host.emulation()):
        raise UnsupportedError(
            f"The backend nccl-emulated cannot run: {ability.obstacle}. The backend gloo can."
        )
    for effect in effects:
        if effect.backends and (job.backend or _best_backend()) not in effect.backends:
            raise UnsupportedError(effect.refusal)


def _best_backend() -> str:
    return "nccl" if host.gpus() else "gloo"


def _gets_private_shm(job: JobSpec, notes: list[str]) -> bool:
    if ability := host.private_shm():
        return True
    if job.backend == "nccl":
        raise UnsupportedError(f"NCCL's /dev/shm cannot be limited: {ability.obstacle}.")
    notes.append(
        f"The /dev/shm quota was kept in-process, as {ability.obstacle}. "
        "It covers torch's shared tensors and emulated NCCL, and nothing else."
    )
    return False


def _gets_private_network(job: JobSpec, kinds: list[str], notes: list[str]) -> bool:
    networked = [kind for kind in kinds if EFFECTS[kind].private_network]
    needy = [kind for kind in networked if EFFECTS[kind].private_network == "needs"]
    # Dropped packets come again by the kernel's timers, which fast-forward does not move.
    if not (needy if job.fast_forward else networked):
        return False
    shared = host.Ability("--run-dir joins nodes, which a private network would keep apart")
    ability = shared if job.run_dir else host.private_network()
    if needy and not ability:
        raise (UnfitJobError if job.run_dir else UnsupportedError)(
            f"The fault {needy[0]} needs a network namespace, but {ability.obstacle}. "
            "To its peers, the fault freeze looks much like a partition."
        )
    if ability and not job.script:
        notes.append(f"For {networked[0]}, the job ran in a network with only loopback in it.")
    return bool(ability)


def _wording(torch: str) -> Wording:
    formats = [wording_of(name, torch) for name in {each.name for each in FORMATS}]
    return Wording(
        formats={each.name: (each.exception, each.template) for each in formats if each},
        cuda_errors=dict(CUDA_ERRORS),
    )
