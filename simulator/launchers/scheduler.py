"""The scheduler's time limit, which holds whatever launches the ranks, and over all attempts."""

import numpy as np

from hangsim.scenarios import Timeout
from hangsim.scenarios.pytorch.launchers import SCHEDULER

from ..cluster.network import Network
from ..processes.journal import timestamp
from ..processes.messages import Trouble
from ..processes.ranks import Ranks
from ..time.clock import NEVER, Phase, ticks
from .launcher import Launcher


class Scheduler:
    """Slurm's controller, as far as `--time` goes."""

    def __init__(self, ranks: Ranks, network: Network, launcher: Launcher) -> None:
        self.cancelled_at = NEVER
        self._ranks = ranks
        self._network = network
        self._launcher = launcher

    def enforce(self, limit: Timeout) -> None:
        self._ranks.clock.at(ticks(limit.value_s), Phase.LAUNCHER, lambda: self._cancel(limit))

    def _cancel(self, limit: Timeout) -> None:
        ranks, journal = self._ranks, self._ranks.journal
        alive = np.flatnonzero(ranks.alive)
        self.cancelled_at = ranks.clock.now
        if not ranks.remaining.any():
            return
        time = timestamp(ranks.clock.now).isoformat(timespec="seconds")
        text = journal.message("time_limit", host=self._network.host(0), time=time)
        journal.write(alive[:1], text, "launcher")
        journal.note("launcher", alive, "reached the scheduler's time limit")
        ranks.report(np.flatnonzero(ranks.remaining), Trouble("killed", text, limit, outside=True))
        if SCHEDULER.continues_first:
            ranks.thaw(alive)
        self._launcher.terminate(alive)
