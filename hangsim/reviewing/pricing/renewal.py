"""The shares of wall time, for a job that trains, fails, ends and restarts, over and over.

Failures come at random, at a steady rate. Those that come while the job is ending change nothing,
and one during a restart starts it again. This is Daly's model (2006), with the time that it takes
to end the job, background writes, and timeouts that kill healthy runs.
"""

import math
from dataclasses import dataclass, replace

from ..result import Losses

_RAREST = 1e-18
_SUREST = 50.0
"""A hazard that leaves no chance. A greater one would only overflow."""
_AS_GOOD = 1e-3
"""A difference of ETTR that is not worth acting on."""


@dataclass(frozen=True)
class FalseKills:
    """Hazards of a timeout's killing a healthy run."""

    per_start: float = 0.0
    per_checkpoint: float = 0.0
    per_second: float = 0.0
    wait_s: float = 0.0
    """From the wait that it ends until the job is gone."""


@dataclass(frozen=True)
class Renewal:
    """One life of the job, from the end of a restart to the end of the next."""

    rate: float
    """Failures a second."""
    downtime_s: float
    """From a failure until the job is gone."""
    restart_s: float
    interval_s: float
    pause_s: float
    write_s: float
    false_kills: FalseKills

    @property
    def losses(self) -> Losses:
        rate, kills = max(self.rate, _RAREST), self.false_kills
        either = rate + kills.per_second
        period_s = max(self.interval_s + self.pause_s, self.write_s)
        of_period = min(either * period_s, _SUREST)
        of_checkpoint = min(kills.per_checkpoint, _SUREST)
        periods = 1 / -math.expm1(-of_period - of_checkpoint)
        up_s = periods * -math.expm1(-of_period) / either
        saved = periods * math.exp(-of_period - of_checkpoint - either * self.write_s)
        failed = min(1.0, rate * up_s)
        killed_saving = periods * math.exp(-of_period) * -math.expm1(-of_checkpoint)
        redone_s = max(0.0, up_s - saved * period_s)
        of_failures_s = max(0.0, redone_s - killed_saving * period_s) * rate / either

        of_restart, of_start = min(rate * self.restart_s, _SUREST), min(kills.per_start, _SUREST)
        failed_starts = math.exp(of_start) * math.expm1(of_restart)
        restarting_s = failed_starts / rate
        failures = failed + failed_starts
        false_kills = 1 - failed + math.expm1(of_start)
        for_failures = failures / (failures + false_kills)
        lost_s = {
            "detection": failures * self.downtime_s,
            "restart": restarting_s * for_failures,
            "redone_work": of_failures_s,
            "checkpoints": saved * (period_s - self.interval_s),
            "false_kills": false_kills * kills.wait_s
            + restarting_s * (1 - for_failures)
            + (redone_s - of_failures_s),
        }
        life_s = saved * self.interval_s + sum(lost_s.values())
        return Losses(**{cause: each_s / life_s for cause, each_s in lost_s.items()})

    def best_interval_s(self, shortest_s: float, longest_s: float) -> float:
        """Young's, the root of twice the pause times the time between failures, where it holds."""

        def lost(interval_s: float) -> float:
            return replace(self, interval_s=interval_s).losses.total

        shortest_s = min(max(shortest_s, self.write_s), longest_s)
        steps = math.ceil(50 * math.log(longest_s / shortest_s))
        best_s = min(
            (longest_s * math.exp(-step / 50) for step in range(steps)), key=lost, default=0
        )
        best_s = min(shortest_s, best_s or shortest_s, key=lost)
        rate = max(self.rate + self.false_kills.per_second, _RAREST)
        young_s = min(max(math.sqrt(2 * self.pause_s / rate), shortest_s), longest_s)
        return young_s if lost(young_s) < lost(best_s) + _AS_GOOD else best_s
