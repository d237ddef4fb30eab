"""srun around one torchrun on each node. It sees the agents exit, and never their workers."""

import numpy as np

from ..time.arrays import Ints
from ..time.clock import Phase, ticks
from .torchrun import Torchrun


class TorchrunUnderSrun(Torchrun):
    """The agents as srun's tasks, which `--kill-on-bad-exit` and `--wait` act on."""

    def _give_up(self, nodes: Ints) -> None:
        srun = self._rules.outer
        assert srun is not None
        has_failed = self._stopping[nodes].any()
        if has_failed and srun.ends == "job":
            self._cancel_step()
            alive = np.flatnonzero(self._ranks.alive)
            self._ranks.thaw(alive)
            self.terminate(alive)
            return
        super()._give_up(nodes)
        if srun.wait_s and not self._has_seen_an_exit:
            self.clock.at(self.clock.now + ticks(srun.wait_s), Phase.LAUNCHER, self._wait_is_over)
        self._has_seen_an_exit = True

    def _wait_is_over(self) -> None:
        assert self._rules.outer is not None
        self._cancel_step()
        self._stop_waiting(self._rules.outer)

    def _cancel_step(self) -> None:
        """The agents get the signal too, so none reports or restarts anything more."""
        self._stopping[:] = self._has_left[:] = True
