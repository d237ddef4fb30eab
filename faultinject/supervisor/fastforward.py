"""What a fast-forwarded job needs of its supervisor."""

import os
import re
import time
from collections.abc import Mapping
from itertools import takewhile

from hangsim.scenarios import format_duration

from .. import host
from ..agent.effects import EFFECTS
from ..errors import UnfitJobError, UnsupportedError
from ..evidence.reading import JobEvidence
from ..keeper.clock import library
from ..protocol.clock import JobClock, Word
from ..protocol.profile import CARRIER_TIMEOUT_S
from .job import JobSpec
from .launchers import Command

#: With no deadline, a job that has made no call for so long is hung.
LONGEST_SILENCE_S = 86400.0
_LISTENING_S = 0.0005
_NODES = re.compile(r"(?:^| )--(?:nnodes|num[-_](?:nodes|machines))[= ](\d+)")
_LAUNCHERS = {
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "deepspeed",
}
_ONE_MACHINE = "Fast-forward is for one machine: another would not share its clock"
_REAL_NCCL = (
    "Fast-forward cannot be used with real NCCL: hangsim cannot see whether a GPU is at work, and "
    "would time out ranks that are. Use the backend nccl-emulated, or --fake-gpus."
)


def check(job: JobSpec) -> None:
    """Refuses a job that has a timer or a part which the job's clock does not reach."""
    if job.backend == "nccl":
        raise UnfitJobError(_REAL_NCCL)
    if job.run_dir:
        raise UnfitJobError(f"{_ONE_MACHINE}, and --run-dir joins several.")
    if (nodes := _nodes(job)) > 1:
        raise UnfitJobError(f"{_ONE_MACHINE}, and the command asks for {nodes} nodes.")
    for kind in sorted({strike.kind for strike in job.strikes}):
        if EFFECTS[kind].private_network == "needs" and not EFFECTS[kind].slows_transfers:
            raise UnfitJobError(
                f"The fault {kind} cannot be fast-forwarded: the kernel's own timers decide when "
                "TCP tries again and gives up. Leave fast-forward out, or use the fault freeze."
            )
    if job.backend == "nccl-emulated" and (job.deadline_s or 0) > CARRIER_TIMEOUT_S:
        raise UnfitJobError(
            f"deadline: emulated NCCL can wait for {format_duration(CARRIER_TIMEOUT_S)} at most."
        )
    if not (ability := host.fast_forward()):
        raise UnsupportedError(f"Fast-forward cannot be used: {ability.obstacle}.")


def refuse_real_nccl(job: JobSpec, evidence: JobEvidence) -> None:
    """A script that is left to choose shows its backend only as it runs."""
    histories = (process.history for process in evidence.processes.values())
    backends = (group.backend for history in histories for group in history.groups.values())
    if job.backend != "nccl-emulated" and any("nccl" in each for each in backends):
        raise UnfitJobError(_REAL_NCCL)


def variables(job: JobSpec, env: Mapping[str, str]) -> dict[str, str]:
    """For the keeper too, since a warm rank is a fork of it."""
    return library.variables(env) if job.fast_forward else {}


def _nodes(job: JobSpec) -> int:
    words = job.launcher.command if isinstance(job.launcher, Command) else []
    # What comes after the script is the script's.
    own = list(takewhile(lambda word: not word.endswith(".py"), words))
    if _LAUNCHERS.isdisjoint(map(os.path.basename, own)):
        return 1
    # torchrun takes each option's default from a variable, which Kubeflow sets.
    default = {**os.environ, **job.env}.get("PET_NNODES", 1)
    asked = _NODES.search(" ".join([*own, f"--nnodes={default}"]))
    return int(asked[1]) if asked else 1


class ClockConsent:
    """The keeper jumps only once the supervisor has seen, and acted on, all that has happened."""

    def __init__(self, clock: JobClock) -> None:
        self._clock = clock
        self._words = clock.words
        self._asked = self._words[Word.ASKED]

    def give(self, rest_s: float) -> None:
        """After a look at the job. Returns when the next is wanted, or after `rest_s`."""
        words = self._words
        words[Word.SUPERVISOR_ALARM] = self._clock.take_alarm()
        words[Word.ANSWERED] = self._asked
        rested = time.monotonic() + rest_s
        while words[Word.ASKED] == self._asked and time.monotonic() < rested:
            time.sleep(_LISTENING_S)
        self._asked = words[Word.ASKED]

    def withdraw(self) -> None:
        self._words[Word.SUPERVISOR_ALARM] = 0
