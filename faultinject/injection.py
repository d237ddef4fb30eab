"""Runs the user's own code with faults in it: a command, or a function on several ranks."""

import dataclasses
import inspect
import os
import pickle
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from hangsim.scenarios import (
    Fault,
    RankSet,
    ScenarioError,
    parse_duration,
    parse_fault,
)
from hangsim.scenarios.errors import quoted, way_out
from hangsim.scenarios.faults import TRIGGER_WORDS

from . import host
from .errors import UnfitJobError, UnsupportedError
from .protocol.plan import Strike
from .report import ObservedRun, remarks
from .supervisor import backends, fakegpus, observe
from .supervisor.job import MOST_RANKS, JobSpec, known_release
from .supervisor.launchers import Command, ImitatedLauncher, JobLauncher, RankProgram, RealTorchrun
from .supervisor.pickling import pickled
from .supervisor.strikes import strike_of

Duration = str | float | timedelta
Target = Callable[[], Any] | Sequence[str | os.PathLike[str]]

#: Building DDP or an optimizer imports the compiler, which takes longer than torch itself.
PRELOAD = ("torch", "torch._dynamo", "torch.distributed.run", "cloudpickle")
_TRIGGERS = [op for op in TRIGGER_WORDS if op not in ("work", "loop", "sync")]
_FUNCTION = re.compile(r"[\w.]+:[\w.]+")
_OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


def inject(
    target: Target,
    *,
    ranks: int | None = None,
    faults: Iterable[Fault | str] = (),
    backend: str | None = None,
    launcher: str = "none",
    max_restarts: int = 0,
    deadline: Duration | None = None,
    cap_timeouts: Duration | None = None,
    env: Mapping[str, object] | None = None,
    logs: str | os.PathLike[str] | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    preload: Sequence[str] = (),
    output: tuple[int, int] | None = None,
    fake_gpus: int | None = None,
    fast_forward: bool = False,
    real_deadline: Duration | None = None,
) -> ObservedRun:
    """Runs a function or a command with faults in it, and returns what was observed.

    With `ranks`, hangsim starts that many copies, each with the variables that torchrun would give
    it. A command without `ranks` is run once, and starts its own. With `fake_gpus`, each node
    seems to have that many GPUs, and NCCL is emulated.

    With `fast_forward`, the job's clock jumps ahead whenever all of it waits. Every time is then
    in the job's seconds, `deadline` too. `real_deadline` is by the wall clock.
    """
    parsed = parse_faults(faults)
    strikes = strikes_of(parsed, ranks)
    cap_s = seconds("cap_timeouts", cap_timeouts)
    given = {name: str(value) for name, value in (env or {}).items()}
    if callable(target):
        host.require_torch()
        _check_callable(target)
        program = RankProgram("call")
        job = _job(getattr(target, "__name__", "function"), [], backend, fake_gpus, deadline)
        files = {"function.pickle": pickle.dumps(sys.path) + pickled(target)}
    else:
        program = RankProgram(command=_command(target, {**os.environ, **given}))
        job = command_job(program.command, backend=backend, fake_gpus=fake_gpus, deadline=deadline)
        files = {}
    variables = (backends.LOCAL if ranks else {}) | backends.variables(job.backend, cap_s)
    variables |= {**job.env, **given}
    notes = list(job.notes)
    if max_restarts and job.backend and _OWN_STORE not in {**os.environ, **variables}:
        variables[_OWN_STORE] = "1"
        notes.append(
            f"torchrun ran with {_OWN_STORE}=1. Your job needs that too, with the c10d "
            "rendezvous: without it, stock torch's restarted ranks dial processes that are gone."
        )
    # A fork cannot use CUDA safely, and a command needs no torch in its keeper.
    is_warm = (callable(target) or launcher == "torchrun") and job.backend != "nccl"
    quotas = [each for each in strikes if job.is_in_force_at_launch(each)]
    job = dataclasses.replace(
        job,
        launcher=_launcher(launcher, program, ranks, max_restarts),
        faults=parsed,
        strikes=strikes,
        env=variables,
        preload=(*PRELOAD, *preload) if is_warm else (),
        files=files,
        shm_bytes=[min((each.parameters["size"] for each in quotas), default=None)],
        cap_s=cap_s,
        capped_pause_s=backends.capped_pause_s(job.torch, cap_s, given),
        fast_forward=bool(fast_forward),
        real_deadline_s=seconds("real_deadline", real_deadline),
        run_dir=None if run_dir is None else Path(run_dir),
        logs=None if logs is None else Path(logs),
        output=output,
        notes=notes,
    )
    run, _ = observe(job)
    refuse_missing_gpu(run)
    return run


def command_job(
    command: Sequence[str],
    *,
    backend: str | None,
    deadline: Duration | None,
    fake_gpus: int | None = None,
) -> JobSpec:
    """A job that runs the command as it is."""
    words = _command(command, os.environ)
    return _job(job_name(words), words, backend, fake_gpus, deadline)


def job_name(words: Sequence[str]) -> str:
    line = shlex.join([os.path.basename(words[0]), *words[1:]])
    # Bytes that the locale could not decode would not go into JSON.
    return os.fsencode(line).decode(errors="replace")


def command_words(target: object) -> list[str]:
    if isinstance(target, str) or not isinstance(target, Sequence) or not target:
        raise ScenarioError(
            f"{quoted(target)} is neither a function nor a command. "
            'Write a command as a list: ["torchrun", "--nproc-per-node=2", "train.py"].'
        )
    return [str(word) for word in target]


def parse_faults(faults: Iterable[Fault | str]) -> list[Fault]:
    listed = [faults] if isinstance(faults, Fault | str) else faults
    return [parse_fault(each) if isinstance(each, str) else each for each in listed]


def strikes_of(faults: Sequence[Fault], ranks: int | None = None) -> list[Strike]:
    return [_strike(index, fault, ranks) for index, fault in enumerate(faults)]


def refuse_missing_gpu(run: ObservedRun) -> None:
    """A script that failed for want of CUDA or NCCL has shown nothing about itself."""
    for need in (remarks.NEEDS_CUDA, remarks.NEEDS_NCCL):
        if need in run.notes:
            said = next(row for row in run.errors if row.symptom in ("user_error", "setup_error"))
            # Emulation hides the GPUs of any host.
            is_hosts = need == remarks.NEEDS_NCCL and not host.nccl()
            error = UnsupportedError if is_hosts else UnfitJobError
            raise error(f"{need}\nRank {said.rank}, in {said.where}: {said.message}")


def _job(
    name: str,
    command: list[str],
    backend: str | None,
    fake_gpus: int | None,
    deadline: Duration | None,
) -> JobSpec:
    host.require_linux()
    chosen = None if backend is None else backends.parse(backend)
    if fake_gpus is not None:
        fakegpus.check(fake_gpus, chosen)
        chosen = "nccl-emulated"
    torch = known_release(host.torch_version())
    return JobSpec(
        name=name,
        launcher=Command(command),
        backend=chosen,
        fake_gpus=fake_gpus or 0,
        env=backends.variables(chosen) | fakegpus.variables(fake_gpus),
        torch=torch,
        deadline_s=seconds("deadline", deadline),
        notes=backends.notes(chosen, torch) + fakegpus.notes(fake_gpus),
    )


def _strike(index: int, fault: object, ranks: int | None) -> Strike:
    if not isinstance(fault, Fault):
        raise ScenarioError(
            f"faults[{index}]: {quoted(fault)} is not a fault. Write it like Kill(ranks=2), "
            "with the class from hangsim.faults."
        )
    place = f"the fault '{fault}'"
    at = fault.at_op or fault.at
    if at is not None and at not in _TRIGGERS and not _FUNCTION.fullmatch(at):
        raise ScenarioError(
            f"{place}: at: {quoted(at)} is no call that a script makes. {way_out(at, _TRIGGERS)} "
            "A function of your own is package.module:function."
        )
    if fault.ranks and ranks and fault.ranks.last >= ranks:
        problem = (
            f"rank {fault.ranks.last} is out of range. The job has {RankSet(range(ranks)).label}."
        )
        raise ScenarioError(f"{place}: {problem}")
    try:
        members = None if fault.group is None else list(RankSet.parse(fault.group))
    except ValueError:
        raise ScenarioError(
            f"{place}: group: {quoted(fault.group)} is not a set of ranks. A script's groups have "
            "no names, so give the members: group=0-3."
        ) from None
    return dataclasses.replace(strike_of(index, fault), group=members)


def _launcher(name: str, program: RankProgram, ranks: int | None, max_restarts: int) -> JobLauncher:
    if name not in ("none", "torchrun"):
        raise ScenarioError(
            f"launcher: {quoted(name)} is not known. {way_out(name, ['none', 'torchrun'])}"
        )
    if max_restarts and name != "torchrun":
        raise ScenarioError('max_restarts: the launcher "none" restarts nothing. Use "torchrun".')
    if ranks is None:
        if program.entry or name != "none":
            raise ScenarioError("ranks: say how many processes to start, as in ranks=4.")
        return Command(program.command)
    if not isinstance(ranks, int) or not 1 <= ranks <= MOST_RANKS:
        raise ScenarioError(f"ranks: {quoted(ranks)} is not a number from 1 to {MOST_RANKS}.")
    if name == "torchrun":
        return RealTorchrun(program, [0] * ranks, max_restarts, rendezvous="c10d")
    # A launcher in the command makes its own ranks; `ranks` copies of it would each do so.
    words = [os.path.basename(word) for word in program.command[:3]]
    if {"torchrun", "torch.distributed.run", "accelerate", "deepspeed"}.intersection(words):
        return Command(program.command)
    return ImitatedLauncher(program, [0] * ranks)


def _check_callable(function: Callable[..., Any]) -> None:
    name = getattr(function, "__name__", "the function")
    if inspect.iscoroutinefunction(function):
        raise ScenarioError(f"{name} is async. Pass lambda: asyncio.run({name}()).")
    try:
        inspect.signature(function, follow_wrapped=False).bind()
    except TypeError as error:
        raise ScenarioError(
            f"{name} is called with no arguments: {error}. "
            'Read the rank from os.environ["RANK"], and bind the rest with functools.partial.'
        ) from None
    except ValueError:
        pass  # A builtin may not say what it takes.


def _command(target: object, env: Mapping[str, str]) -> list[str]:
    words = command_words(target)
    # An environment that is not activated still has its own python and torchrun.
    path = f"{env.get('PATH', os.defpath)}{os.pathsep}{os.path.dirname(sys.executable)}"
    found = shutil.which(words[0], path=path)
    if found is None:
        hint = "Put python before it." if words[0].endswith(".py") else "Check its name and PATH."
        raise ScenarioError(f"{words[0]}: no such command. {hint}")
    return [found, *words[1:]]


def seconds(option: str, value: Duration | None) -> float | None:
    try:
        length_s = None if value is None else parse_duration(value)
    except ValueError as error:
        raise ScenarioError(f"{option}: {error}") from None
    if length_s is not None and length_s < 0.001:
        raise ScenarioError(f"{option}: {quoted(value)} is too short. Try 3s or 2m.")
    return length_s
