"""Runs a job undisturbed, and describes it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hangsim.diagnosis.run import NOTHING_SEEN
from hangsim.scenarios import Settings, Stack, Timeouts, format_duration
from hangsim.scenarios.units import MAX_DURATION_S

from ..evidence.ledger import is_nccl
from ..evidence.process import Process
from ..evidence.reading import Attempt
from ..injection import Duration, command_job, refuse_missing_gpu
from ..report import ObservedRun
from ..supervisor import observe
from ..supervisor.job import known_release
from .folding import fold
from .groups import default_group, name_groups
from .merging import merge
from .naming import framework_in
from .writing import timeout, write


@dataclass(frozen=True)
class Recording:
    """A job's Run, and the scenario that repeats it."""

    run: ObservedRun
    #: The scenario's YAML. None if the job was not fit to be recorded.
    text: str | None
    #: What the scenario leaves out, or why there is none.
    notes: list[str]


def record(
    command: Sequence[str],
    name: str = "job",
    *,
    backend: str | None = None,
    deadline: Duration | None = None,
    run_dir: Path | None = None,
    output: tuple[int, int] | None = None,
    fake_gpus: int | None = None,
    fast_forward: bool = False,
) -> Recording:
    """Runs a command that starts a healthy job, and returns the job as a scenario's text."""
    job = command_job(command, backend=backend, fake_gpus=fake_gpus, deadline=deadline)
    run, evidence = observe(
        dataclasses.replace(
            job, is_recorded=True, run_dir=run_dir, output=output, fast_forward=fast_forward
        )
    )
    refuse_missing_gpu(run)
    attempt = evidence.attempts()[0]
    if obstacle := _obstacle(run, attempt):
        return Recording(run, None, [obstacle])
    notes = _keep_first_life(attempt)
    groups = name_groups(attempt)
    first = attempt[0]
    world = default_group(attempt)
    per_node = int(first.member.variables.get("LOCAL_WORLD_SIZE", len(attempt)))
    per_node = per_node if len(attempt) % per_node == 0 else len(attempt)
    header = {
        "version": 1,
        "name": name,
        "description": f"Recorded from: {job.name}",
        "recorded": {"ranks": len(attempt), "took": format_duration(_took_s(attempt))},
        "cluster": {"nodes": len(attempt) // per_node, "ranks_per_node": per_node},
        "stack": _stack(first, "nccl" if "nccl" in world.backend else "gloo"),
        "timeouts": {"process_group": timeout(world.timeouts[0][1])},
        "groups": {each.name: each.spec for each in groups.values()},
    }
    notes += _omissions(attempt, world.backend)
    return Recording(run, write(header, fold(merge(attempt, groups))), notes)


def _obstacle(run: ObservedRun, attempt: Attempt) -> str | None:
    if not attempt:
        return f"There is no job to record: {NOTHING_SEEN}."
    if not all(process.member.torch for process in attempt.values()):
        return "Not every process called init_process_group, so there is no job to record."
    if run.status != "completed" or run.restarts:
        return "Only a healthy job can be recorded, and this one did not simply complete."
    if len(attempt) < attempt[min(attempt)].member.world_size:
        return "Some ranks were on other nodes. Run record on each, with one --run-dir."
    if any(len(process.calls) < max(process.calls) for process in attempt.values()):
        return "The job made calls faster than they could be read. Record it on a less busy host."
    return None


def _took_s(attempt: Attempt) -> float:
    """With the start-up, which a Run's times leave out."""
    lives = [process.life for process in attempt.values()]
    return max(life.ended or life.started for life in lives) - min(life.started for life in lives)


def _keep_first_life(attempt: Attempt) -> list[str]:
    """A scenario calls init once. Returns a note, if anything had to go."""
    notes = []
    for process in attempt.values():
        inits = [call.number for call in process.calls.values() if call.op == "init"]
        if len(inits) > 1:
            process.history.calls = {n: call for n, call in process.calls.items() if n < inits[1]}
            groups = process.history.groups.items()
            process.history.groups = {
                n: group
                for n, group in groups
                if not group.key[0].isdigit() or group.key.startswith("1 ")
            }
            notes = ["The job called init_process_group again; what followed is left out."]
    return notes


def _stack(process: Process, transport: str) -> dict[str, object]:
    variables = dict(process.member.variables)
    is_static = variables.get("TORCHELASTIC_RUN_ID", "none") == "none"
    if process.python.under_torchrun and variables.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "1":
        del variables["TORCH_NCCL_ASYNC_ERROR_HANDLING"]  # torchrun's own doing.
    init = next(call for call in process.calls.values() if call.op == "init")
    stack: dict[str, object] = {
        "backend": _backend(process.member.backend, transport),
        "torch": known_release(process.member.torch),
        # mp.spawn too ends the other ranks when one fails.
        "launcher": "torchrun" if process.life.is_reported else "none",
        "framework": framework_in(process.history.sites.get(init.number, [])),
        "rendezvous": None if is_static else "c10d",
        "max_restarts": int(variables.get("TORCHELASTIC_MAX_RESTARTS", 0)) or None,
        "eager_init": (process.member.is_eager and transport == "nccl") or None,
    }
    try:
        settings = Settings(Stack.model_validate({**stack, "env": variables}), Timeouts())
    except ValueError:
        return stack
    unused = settings.unused_variables
    return {**stack, "env": {name: each for name, each in variables.items() if name not in unused}}


def _backend(asked: str, transport: str) -> str:
    """The job's own string, which decides its default timeouts, if it says what carried the job."""
    with contextlib.suppress(ValueError):
        if Stack.model_validate({"backend": asked}).transport == transport:
            return asked
    return transport


def _omissions(attempt: Attempt, backend: str) -> Iterator[str]:
    groups = [group for each in attempt.values() for group in each.history.groups.values()]
    if "nccl" not in backend and any("nccl" in group.backend for group in groups):
        yield "The default group is on gloo, so the NCCL groups are on gloo in the scenario too."
    if any(seconds > MAX_DURATION_S for group in groups for _, seconds in group.timeouts):
        yield "A timeout of over a year is written as a year."
    calls = [call for process in attempt.values() for call in process.calls.values()]
    if any(call.op == "recv" and call.peer is None for call in calls):
        yield "A recv from any rank is written as one from the rank before. Check its peer."
    if any(is_nccl(call) for call in calls) and "emulated" not in backend:
        yield "Work is timed on the host, so the GPU's share counts where the host waits for it."
