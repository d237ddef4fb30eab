"""What a restarted job ran into, of all that stock torch leaves in its way."""

from hangsim.diagnosis.reasons import restart_warning
from hangsim.scenarios import Settings, Stack, Timeouts
from hangsim.scenarios.pytorch.restarts import OWN_STORE

from ..evidence.ledger import is_nccl
from ..evidence.process import Process
from ..evidence.reading import Attempt
from ..protocol.record import State
from .experiment import Experiment


def warning(experiment: Experiment, attempts: list[Attempt]) -> str | None:
    """A script may guard itself in ways that cannot be seen, so it is told only what befell it."""
    if len(attempts) < 2:
        return None
    if experiment.script:
        return experiment.script.restart_warning
    process = next(iter(attempts[-1].values()))
    if not (process.python.under_torchrun and _has_stumbled(attempts)):
        return None
    variables = process.member.variables
    has_agents_store = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    stack = Stack(
        backend="nccl" if any(map(is_nccl, process.calls.values())) else "gloo",
        torch=experiment.torch,
        rendezvous="static" if variables.get("TORCHELASTIC_RUN_ID", "none") == "none" else "c10d",
        env={} if has_agents_store else {OWN_STORE: "1"},
    )
    agents = {(each.python.host, each.python.parent) for each in attempts[0].values()}
    return restart_warning(Settings(stack, Timeouts()), len(agents))


def took_old_id(attempt: Attempt) -> bool:
    """Whether a rank was refused as it built a communicator."""
    return any(
        is_nccl(call) and call.sequence == 1 and error.symptom in ("peer_lost", "network_error")
        for process in attempt.values()
        for error in process.errors
        if (call := process.calls.get(error.call))
    )


def _has_stumbled(attempts: list[Attempt]) -> bool:
    """A restart left nodes out, never got through its set-up, or was aborted with no error."""
    if all(process.fate == "completed" for process in attempts[-1].values()):
        return False
    return any(
        len(attempt) < len(attempts[0])
        or took_old_id(attempt)
        or any(map(_failed_for_no_reason_of_its_own, attempt.values()))
        for attempt in attempts[1:]
    ) and not any(process.faults.struck for process in attempts[-1].values())


def _failed_for_no_reason_of_its_own(process: Process) -> bool:
    set_up = (
        call
        for call in process.calls.values()
        if call.op in ("init", "new_group") or (is_nccl(call) and call.sequence == 1)
    )
    never_joined = any(call.state in (State.INSIDE, State.FAILED) for call in set_up)
    return never_joined or (process.fate == "aborted" and not process.errors)
