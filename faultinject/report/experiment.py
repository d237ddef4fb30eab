"""What a report has to know of a job, beside the evidence."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from hangsim.scenarios import Fault, Timeout

from ..protocol.plan import BackendName, Strike


@dataclass(frozen=True)
class Script:
    """What is known of a job that plays a scenario."""

    #: The scenario's number for each real rank.
    kept: Sequence[int]
    time_scale: float
    #: In the scenario's seconds, as are the next two.
    horizon_s: float | None
    #: Without a horizon, how long to go on looking after the latest call.
    patience_s: float
    time_limit_s: float | None
    #: The real ranks that set each key of the store.
    setters: Mapping[str, Sequence[int]]
    #: Why a restart may fail on its stack, and the cure. None if it is sound.
    restart_warning: str | None
    #: The timeout of a name (`store`, `heartbeat`, a group's) that has this real value.
    timeout: Callable[[str, float], Timeout | None]


@dataclass(frozen=True)
class Experiment:
    """What was asked of a job: its backend, its faults and its limits. Not how it was started."""

    name: str
    backend: BackendName | None
    #: The release whose words imitated errors have.
    torch: str
    faults: Sequence[Fault]
    #: The faults as the agents took them, in the same order.
    strikes: Sequence[Strike]
    #: The indexes of those that held from the launch, so that no rank recorded them.
    struck_at_launch: frozenset[int]
    #: Whether anything went by the supervisor's clock, or by how long a transfer took.
    has_set_times: bool
    cap_s: float | None
    #: How long NCCL's watchdog really pauses before it aborts, if the cap has cut that.
    pause_s: float | None
    shares_run_dir: bool
    notes: Sequence[str]
    script: Script | None

    def reported(self, rank: int) -> int:
        """The number that a real rank has in the Run."""
        return self.script.kept[rank] if self.script else rank
