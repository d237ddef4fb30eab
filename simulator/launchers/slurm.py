"""Slurm: srun reports a task's death and by default lets the rest run on, up to the time limit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from hangsim.scenarios import Timeout

from ..arrays import Ints
from ..clock import Phase
from ..journal import Error, timestamp
from .launcher import Launcher

if TYPE_CHECKING:
    from ..job import Job

_SIGNALS = {-6: "Aborted (core dumped)", -9: "Killed", -15: "Terminated"}


class Slurm(Launcher):
    def on_exit(self, ranks: Ints) -> None:
        job, failed = self.job, self.failures(ranks)
        if not failed.size:
            return

        def how(rank: int) -> str:
            code = int(job.ranks.exit_code[rank])
            return _SIGNALS.get(code, f"Exited with exit code {code}")

        text = job.message("srun_failed", host=job.network.host, rank=lambda rank: rank, how=how)
        self.report(failed, text)
        if job.settings.launcher.ends != "nobody":
            self.terminate(np.flatnonzero(job.ranks.alive))


def enforce_time_limit(job: Job, limit: Timeout) -> None:
    """The scheduler's limit holds whatever launches the ranks, and over all attempts."""

    def cancel() -> None:
        ranks = np.flatnonzero(job.ranks.alive)
        job.cancelled = True
        if not job.ranks.running.any():
            return
        time = timestamp(job.clock.now).isoformat(timespec="seconds")
        text = job.message("time_limit", host=job.network.host(0), time=time)
        job.journal.write(ranks[:1], text, "launcher")
        job.journal.note("launcher", ranks, "reached the scheduler's time limit")
        job.ranks.report(
            np.flatnonzero(job.ranks.running), Error("killed", text, limit, outside=True)
        )
        job.launcher.terminate(ranks)

    job.clock.at(job.time_limit, Phase.LAUNCHER, cancel)
