"""The price of a job as it is, and with other timers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hangsim.experiments.advice import round_up, timeout_keys
from hangsim.scenarios import Scenario, Timeout, load
from hangsim.simulator.studies.odds import CERTAIN, NO_HAZARD, Hazard, When

from ..health import Health
from ..pace import Pace
from ..result import Losses, Price
from .downtime import Downtime, QuickEnds, moments
from .renewal import FalseKills, Renewal

HOURS_A_MONTH = 30 * 24
_KNOWN_WITHIN = 0.01
"""Of ETTR, either way."""


@dataclass(frozen=True)
class Estimate:
    """A job's life with the fewest, the likeliest and the most false kills that its odds allow."""

    lives: tuple[Renewal, ...]
    gpus: int

    def changed(self, **changes: Any) -> "Estimate":
        return Estimate(tuple(replace(life, **changes) for life in self.lives), self.gpus)

    @property
    def likeliest(self) -> Renewal:
        return self.lives[1]

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """Of the share of the time that is lost."""
        totals = [life.losses.total for life in self.lives]
        return min(totals), max(totals)

    @property
    def is_known(self) -> bool:
        return all(abs(self.likeliest.losses.total - end) <= _KNOWN_WITHIN for end in self.bounds)

    @cached_property
    def losses(self) -> Losses:
        """If they are not known, the middle of their bounds."""
        if self.is_known:
            return self.likeliest.losses
        least, most = (dict(self.lives[end].losses) for end in (0, -1))
        return Losses(**{cause: (least[cause] + most[cause]) / 2 for cause in least})

    @property
    def gpu_hours(self) -> float:
        """Lost in a month."""
        return self.losses.total * self.gpus * HOURS_A_MONTH

    def at(self, value_s: float) -> Price:
        least, most = (share * self.gpus * HOURS_A_MONTH for share in self.bounds)
        return Price(
            value_s=value_s, gpu_hours_lost_per_month=self.gpu_hours, at_least=least, at_most=most
        )


class Pricer:
    """Prices the variants of a job that wait as it does: those with other timeouts or monitors."""

    def __init__(self, health: Health) -> None:
        assert health.scenario.failures
        self.health = health
        self.failures = health.scenario.failures
        self.pace = Pace(health, in_the_mean=True)
        self._moments = moments(health, self.pace.training_from)
        self._downtimes: dict[str, Downtime] = {}
        self._quick: dict[str, QuickEnds] = {}

    def retimed(self, scenario: Scenario) -> Estimate:
        return self.estimate(self.health.values_in(scenario), self.downtime(scenario).mean_s())

    def downtime(self, scenario: Scenario, silence_s: float = 0.0) -> Downtime:
        """A timeout that would kill the job before any failure could is lengthened for this.

        `silence_s` is the longest between two heartbeats, if only this variant has a monitor.
        """
        health, key = self.health, scenario.model_dump_json()
        if key not in self._downtimes:
            same_timers = scenario.model_copy(update={"monitors": health.scenario.monitors})
            longer = {
                name: round_up(2 * health.longest(timeout).seconds)
                for timeout in health.exceeded(_but_the_limit(health.values_in(same_timers)))
                if timeout not in health.scenario.monitor_timeouts
                for name in timeout_keys(health.scenario, timeout)
            }
            silence_s = max(silence_s, health.silences.longest_s)
            short = (each for each in scenario.monitor_timeouts if each.value_s < silence_s)
            longer |= {each.source: round_up(2 * silence_s) for each in short}
            probed = load(scenario, longer)
            quick = self._quick.setdefault(probed.stack.model_dump_json(), {})
            headroom_s = self._headroom_s(probed, silence_s)
            self._downtimes[key] = Downtime.of(probed, self._moments, quick, headroom_s)
        return self._downtimes[key]

    def _headroom_s(self, scenario: Scenario, silence_s: float) -> float:
        """The least time that any timer has left when a failure strikes."""
        health = self.health
        values_s = health.values_in(
            scenario.model_copy(update={"monitors": health.scenario.monitors})
        )
        left_s = (s - health.longest(t).seconds for t, s in values_s.items() if t.name != "job")
        return min([*left_s, *(each.value_s - silence_s for each in scenario.monitor_timeouts)])

    def estimate(
        self,
        values_s: dict[Timeout, float],
        downtime_s: float,
        more: Iterable[tuple[When, Hazard, float]] = (),
    ) -> Estimate:
        """`more` holds the hazards of a timer that the job does not have, each with its value."""
        pace, scenario = self.pace, self.health.scenario
        hazards: dict[When, Hazard] = dict.fromkeys(("start", "checkpoint", "training"), NO_HAZARD)
        waited_s = weights = 0.0
        for when, hazard, wait_s in (*self._hazards(_but_the_limit(values_s)), *more):
            hazards[when] = hazards[when].plus(hazard)
            waited_s, weights = waited_s + hazard.high * wait_s, weights + hazard.high
        checkpoints = pace.training_s / pace.interval_s
        lives = (
            Renewal(
                self.failures.rate(scenario.cluster.nodes),
                downtime_s,
                self.failures.restart,
                pace.interval_s,
                pace.pause_s,
                pace.write_s,
                FalseKills(
                    per_start=start,
                    per_checkpoint=saving / checkpoints,
                    per_second=training / pace.training_s,
                    wait_s=waited_s / weights if weights else 0.0,
                ),
            )
            for start, saving, training in zip(*hazards.values(), strict=True)
        )
        return Estimate(tuple(lives), scenario.world_size)

    def killing_after_training(self, values_s: dict[Timeout, float]) -> list[Timeout]:
        """The timeouts that let a healthy job train to its end, and then kill it."""
        until_then = self.health.itinerary.longest_until_trained
        return [
            timeout
            for timeout in self.health.exceeded(_but_the_limit(values_s))
            if timeout not in until_then or until_then[timeout].seconds <= values_s[timeout]
        ]

    def _hazards(self, values_s: dict[Timeout, float]) -> Iterator[tuple[When, Hazard, float]]:
        too_late = self.killing_after_training(values_s)
        values_s = {t: value_s for t, value_s in values_s.items() if t not in too_late}
        health, fatal = self.health, self.health.fatal(values_s)
        if health.kills_for_certain(values_s):
            # A restart comes to the same wait, and is killed again.
            yield "start", Hazard(CERTAIN, CERTAIN, CERTAIN), min(fatal.values())
        elif health.odds and fatal:
            start = self.pace.training_from
            alone = {
                timeout: sum(
                    each.high for _, each in health.odds.hazards({timeout: value_s}, start)
                )
                for timeout, value_s in fatal.items()
            }
            likeliest = max(alone, key=alone.__getitem__)
            pauses = health.settings.uses_nccl and likeliest not in health.scenario.monitor_timeouts
            wait_s = fatal[likeliest] + health.settings.watchdog.pause_s * pauses
            yield from ((when, each, wait_s) for when, each in health.odds.hazards(fatal, start))


def _but_the_limit(values_s: dict[Timeout, float]) -> dict[Timeout, float]:
    """The scheduler's limit is a planned end, and the exit barrier comes after all training."""
    return {t: value_s for t, value_s in values_s.items() if t.name not in ("job", "exit_barrier")}
