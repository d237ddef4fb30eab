"""The notes that follow from what a job was seen to do."""

import re
from collections.abc import Iterator

from hangsim.scenarios import LAUNCHER_GRACE_S, RankSet, format_duration
from hangsim.scenarios.pytorch.versions import release

from ..evidence.process import Process
from ..evidence.reading import Attempt, JobEvidence
from ..protocol.record import State
from ..protocol.wording import NO_CUDA
from . import restarts, unfired
from .experiment import Experiment

NEEDS_CUDA = (
    "The script needs CUDA itself, which nccl-emulated alone cannot give it. Add --fake-gpus N, "
    "or run it on a GPU with the backend nccl."
)
NEEDS_NCCL = (
    "The script asks for NCCL, which this host does not have. "
    "The backend nccl-emulated runs it on a CPU and fails as NCCL does; --fake-gpus N adds CUDA."
)
_TOO_FEW_GPUS = "A rank asked for a GPU that is not there. With the backend nccl, ranks share one."
_NO_NCCL = re.compile(r"doesn't have NCCL built in|only supported with GPUs")
#: The oldest release on which the tests of real processes pass.
_OLDEST_TESTED = "2.8"
_DEADLINES = ("deadline", "real deadline")
_STOPS = {
    "interrupt": "The job was interrupted.",
    "orphans": "The command ended, but these ranks lived on until hangsim ended them.",
}


def notes(experiment: Experiment, evidence: JobEvidence, attempts: list[Attempt]) -> list[str]:
    processes = [process for attempt in attempts for process in attempt.values()]
    found = [note for process in processes for note in process.notes]
    found += unfired.notes(experiment, evidence, attempts)
    if evidence.stopped and evidence.stopped[1] in _STOPS:
        found.append(_STOPS[evidence.stopped[1]])
    if not experiment.script:
        found += _on_errors(experiment, attempts)
        found += _on_the_command(experiment, evidence, attempts[-1])
    if warning := restarts.warning(experiment, attempts):
        found.append(warning)
    versions = sorted({process.member.torch for process in processes if process.member.torch})
    found += filter(None, map(untested, versions))
    if experiment.cap_s:
        found.append(_on_the_cap(experiment.cap_s, processes))
    return list(dict.fromkeys(found))


def untested(version: str) -> str | None:
    """What to say of a torch that is older than any which is tested. It is not refused."""
    try:
        is_older = release(version) < release(_OLDEST_TESTED)
    except ValueError:
        return None  # A build from source may call itself anything.
    if not is_older:
        return None
    return f"Real processes are tested on torch {_OLDEST_TESTED} and later, and this is {version}."


def no_ranks(stop_reason: str | None) -> str:
    if stop_reason not in _DEADLINES:
        return "No process called init_process_group."
    return (
        "No process called init_process_group before the deadline. If the job was still starting, "
        "the deadline is too short: it counts from the launch, imports included."
    )


def still_starting(ranks: RankSet, stop_reason: str) -> str:
    said = f"The job was still starting: {ranks.label} had not come to init_process_group."
    if stop_reason not in _DEADLINES:
        return said
    return (
        f"{said} Unless the stacks show a hang, the deadline is too short: it counts from the "
        "launch, imports included."
    )


def was_interrupted(evidence: JobEvidence) -> bool:
    return evidence.stopped is not None and evidence.stopped[1] == "interrupt"


def unseen(evidence: JobEvidence, attempt: Attempt) -> RankSet:
    """The ranks of an attempt's world that left no record."""
    size = max((process.member.world_size for process in attempt.values()), default=0)
    return RankSet(range(size)) - RankSet(process.rank for process in evidence.processes.values())


def last_words(evidence: JobEvidence) -> str:
    """The most telling line that a failed start left."""
    raised = [error.message for each in evidence.processes.values() for error in each.errors]
    logs = [each.log.read_text(errors="replace").strip() for each in evidence.spawned.values()]
    return next(iter(raised + [log[-2000:] for log in logs if log]), "they printed nothing.")


def last_collective(process: Process, at: float) -> str | None:
    """As it stood at `at`. Taking the stacks thaws a frozen rank, which lets its peers finish."""
    for call in reversed(process.calls.values()):
        if call.group and call.is_collective:
            words = {State.DONE: "finished", State.FAILED: "failed", State.QUEUED: "queued"}
            state = State.PENDING if (call.ended or 0) > at else call.state
            members = RankSet(call.group.members).label
            return f"{call.op} #{call.sequence} of {members}, {words.get(state, 'unfinished')}"
    return None


def _on_errors(experiment: Experiment, attempts: list[Attempt]) -> Iterator[str]:
    for attempt in attempts:
        if woken := [rank for rank, it in attempt.items() if it.failures.has_raised_on_waking]:
            yield (
                f"NCCL's abort let {RankSet(woken).label} go on with garbage results. The "
                "user_error that came then follows from the timeout."
            )
        for process in attempt.values():
            for message in (error.message for error in process.errors if error.is_fatal):
                if experiment.backend == "nccl-emulated" and NO_CUDA.search(message):
                    yield NEEDS_CUDA
                elif _NO_NCCL.search(message):
                    yield NEEDS_NCCL
                elif "invalid device ordinal" in message:
                    yield _TOO_FEW_GPUS


def _on_the_command(
    experiment: Experiment, evidence: JobEvidence, attempt: Attempt
) -> Iterator[str]:
    codes = [each.exit_code for each in evidence.spawned.values() if each.exit_code]
    if codes and all(process.fate == "completed" for process in attempt.values()):
        yield f"The command exited with status {codes[0]}."
    if not attempt:
        yield "hangsim cannot see into a Python that runs with -I, -E or -S, or without PYTHONPATH."
        return
    if not any(process.member.torch for process in evidence.processes.values()):
        yield "No rank called init_process_group."
    if missing := unseen(evidence, attempt):
        advice = (
            ""
            if experiment.shares_run_dir
            else " For other nodes, run inject on each with one --run-dir."
        )
        yield f"Nothing was seen of {missing.label}.{advice}"


def _on_the_cap(cap_s: float, processes: list[Process]) -> str:
    spared = ["init_process_group's wait for the other ranks"]
    if any(process.python.under_torchrun for process in processes):
        grace = format_duration(LAUNCHER_GRACE_S)
        spared.append(f"torchrun's rendezvous, exit barrier and {grace} of grace")
    calls = (call for process in processes for call in process.calls.values())
    if any(call.group and "nccl" in call.group.backend for call in calls):
        spared.append("NCCL's heartbeat")
    return f"Timeouts were capped at {format_duration(cap_s)}, except: {'; '.join(spared)}."
