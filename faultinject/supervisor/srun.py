"""An imitated srun around real torchruns."""

from dataclasses import dataclass

from ..evidence.reading import JobEvidence
from ..keeper.process import Spawn
from .launchers import Countdown, ImitatedLauncher, LaunchSite, Order, RealTorchrun


@dataclass
class SrunAroundTorchrun:
    """srun watches only its own tasks, the agents, but signals every process of the step."""

    srun: ImitatedLauncher
    agents: RealTorchrun

    def spawns(self, site: LaunchSite) -> list[Spawn]:
        return self.agents.spawns(site)

    def react(self, evidence: JobEvidence) -> list[Order]:
        orders = self.srun.react(evidence)
        signals = dict.fromkeys(number for _, number in orders)
        return orders + [(each.python.pid, n) for n in signals for each in evidence.living]

    def countdown(self, evidence: JobEvidence) -> Countdown | None:
        return self.srun.countdown(evidence)
