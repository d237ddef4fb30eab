"""The timeout that costs least: a short one kills healthy runs, and a long one notices late."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import dropwhile

import numpy as np

from hangsim.experiments.advice import timeout_keys
from hangsim.scenarios import Scenario, Timeout, format_duration, load
from hangsim.simulator.studies.itinerary import Itinerary
from hangsim.simulator.studies.odds import Chance, Silences

from ..health import RECOMMENDED_MARGIN, SHORTEST_RECOMMENDED_S, TIGHT_CHANCE, TIGHT_MARGIN
from ..lines import timeout_line
from ..result import Fix, Price
from ..wording import likelihood
from .pricer import Estimate, Pricer

_MINUTES = (2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 60, 90, 120, 180, 240, 360, 480, 720)
_DAYS = (1, 2, 4, 7, 14, 30)
_ROUND_S = (*(60.0 * each for each in _MINUTES), *(86400.0 * each for each in _DAYS))
_MONITOR = "ft_launcher"

Values = dict[Timeout, float]


def round_values(longest_wait_s: float) -> list[float]:
    """Those that leave room for the stalls which a scenario leaves out."""
    least_s = max(SHORTEST_RECOMMENDED_S, RECOMMENDED_MARGIN * longest_wait_s)
    return [each for each in _ROUND_S if each >= least_s]


class GroupTimeouts:
    """The timeouts that a job's groups have in training, set to other values."""

    def __init__(self, pricer: Pricer, scenario: Scenario) -> None:
        self._pricer = pricer
        self._scenario = scenario
        self._health = health = pricer.health
        self._values_s = health.values_in(scenario)
        names = ("process_group", *scenario.all_groups)
        latest = {t.name: t for t in health.fatal(self._values_s) if t.name in names}
        self._timeouts = list(latest.values())
        waits_s = (health.longest(timeout).seconds for timeout in self._timeouts)
        self._choices_s = round_values(max(waits_s)) if self._timeouts else []
        self._estimates: dict[tuple[float, ...], Estimate] = {}

    @property
    def now_s(self) -> float | None:
        """The default group's."""
        return self._values_s[self._timeouts[0]] if self._choices_s else None

    @cached_property
    def best_s(self) -> float | None:
        """As one value for all groups."""
        if not self._choices_s:
            return None
        return self._cheapest(self._timeouts, self._choices_s, self._values_s)

    @cached_property
    def safe_s(self) -> float | None:
        """Like `best_s`, of the values that the next review would not ask to raise."""
        if self.best_s is None:
            return None
        return self._cheapest_safe(self._timeouts, self._choices_s, self._values_s)

    @property
    def best_risk(self) -> float | None:
        if self.best_s is None:
            return None
        return self._health.chance(self._set(self._timeouts, self.best_s, {})).high

    def curve(self) -> list[Price]:
        if self.best_s is None or self.now_s is None:
            return []
        longest_s = max(4 * self.best_s, 4 * self.now_s, self.safe_s or 0)
        shown = [each for each in self._choices_s if each <= longest_s]
        return [self._with(self._timeouts, s, self._values_s).at(s) for s in shown]

    def fixes(self) -> Iterator[tuple[Fix, Estimate]]:
        """Each group gets its cheapest safe value, unless a framework gives all the same."""
        if self.safe_s is None:
            return
        health, job = self._health, self._health.scenario
        chosen = dict.fromkeys(self._timeouts, self.safe_s)
        if not job.stack.framework:
            others = self._set(self._timeouts, self.safe_s, self._values_s)
            for timeout in chosen:
                choices_s = round_values(health.longest(timeout).seconds)
                chosen[timeout] = self._cheapest_safe([timeout], choices_s, others) or self.safe_s
        if not (changed := {t: s for t, s in chosen.items() if s != self._values_s[t]}):
            return
        overrides = self._overrides(changed)
        after = load(self._scenario, overrides)
        estimate, downtime = self._pricer.retimed(after), self._pricer.downtime
        now, then = (format_duration(downtime(each).mean_s()) for each in (self._scenario, after))
        outcome = f"A failure ends the job in {then} on average, not {now}."
        if health.odds:
            chance = health.chance(health.values_in(after))
            outcome += f" A healthy run is then killed with {likelihood(chance)}."
        if (killed := estimate.losses.false_kills) >= 1e-4:
            outcome += f" False kills then take {killed:.2%} of the time."
        values = " and ".join(map(format_duration, sorted(set(changed.values()))))
        fix = Fix(
            title=f"Set the timeout{'s' * (len(changed) > 1)} to {values}",
            lines=list(dict.fromkeys(timeout_line(job, t, s) for t, s in changed.items())),
            overrides=overrides,
            outcome=outcome,
        )
        yield fix, estimate

    def _cheapest_safe(
        self, timeouts: list[Timeout], choices_s: list[float], others: Values
    ) -> float | None:
        def is_safe(value_s: float) -> bool:
            return all(self._health.is_safe(timeout, value_s) for timeout in timeouts)

        cheapest_s = self._cheapest(timeouts, choices_s, others)
        if is_safe(cheapest_s):
            return cheapest_s
        longer_s = [each for each in choices_s if each > cheapest_s]
        safe_s = list(dropwhile(lambda each: not is_safe(each), longer_s))
        return self._cheapest(timeouts, safe_s, others) if safe_s else None

    def _cheapest(self, timeouts: list[Timeout], choices_s: list[float], others: Values) -> float:
        """It goes by the most false kills that the odds allow. Of equals, the one nearest now."""
        harmless = self._with(timeouts, _ROUND_S[-1], others)
        costs: dict[float, float] = {}
        for value_s in choices_s:
            floor = harmless.changed(downtime_s=self._downtime_s(value_s)).bounds[1]
            if costs and round(floor, 6) > min(costs.values()):
                # Even with no false kill it costs more, and so does every longer one.
                break
            costs[value_s] = round(self._with(timeouts, value_s, others).bounds[1], 6)
        now_s = self._values_s[timeouts[0]]
        return min(costs, key=lambda s: (costs[s], abs(s - now_s)))

    def _with(self, timeouts: list[Timeout], value_s: float, others: Values) -> Estimate:
        """As if these were the timeouts that notice a failure."""
        values_s = self._set(timeouts, value_s, others)
        if (key := (value_s, *values_s.values())) not in self._estimates:
            self._estimates[key] = self._pricer.estimate(values_s, self._downtime_s(value_s))
        return self._estimates[key]

    def _set(self, timeouts: list[Timeout], value_s: float, others: Values) -> Values:
        covered = (each for timeout in timeouts for each in self._health.covered_by(timeout))
        return others | dict.fromkeys(covered, value_s)

    def _downtime_s(self, value_s: float) -> float:
        values_s, downtimes_s = self._probed
        slope = (downtimes_s[-1] - downtimes_s[-2]) / (values_s[-1] - values_s[-2])
        first_slope = (downtimes_s[1] - downtimes_s[0]) / (values_s[1] - values_s[0])
        beyond_s = slope * max(0, value_s - values_s[-1]) - first_slope * max(
            0, values_s[0] - value_s
        )
        return max(0.0, float(np.interp(value_s, values_s, downtimes_s)) + beyond_s)

    @cached_property
    def _probed(self) -> tuple[list[float], list[float]]:
        """Downtime rises in a straight line with the timeouts, until another timer comes first."""
        least_s = self._choices_s[0]
        bends = {each.timeout for each in self._scenario.monitors if each.timeout > least_s}
        values_s = sorted({least_s, *bends, 4 * max(least_s, self.now_s or 0, *bends)})
        retimed = (self._overrides(dict.fromkeys(self._timeouts, each)) for each in values_s)
        return values_s, [self._pricer.downtime(load(self._scenario, o)).mean_s() for o in retimed]

    def _overrides(self, values_s: Values) -> dict[str, str]:
        return {
            key: format_duration(value_s)
            for timeout, value_s in values_s.items()
            for key in timeout_keys(self._health.scenario, timeout)
        }


def new_monitor(pricer: Pricer, scenario: Scenario) -> Iterator[tuple[Fix, Estimate]]:
    """A heartbeat monitor beside each rank, with the safe timeout that costs least."""
    if scenario.monitors or _MONITOR in scenario.all_groups:
        return
    watched = load(scenario, {"monitors": [{"name": _MONITOR, "timeout": SHORTEST_RECOMMENDED_S}]})
    silences, (timer,) = Silences(watched, Itinerary(watched)), watched.monitor_timeouts
    values_s, downtime = pricer.health.values_in(scenario), pricer.downtime(scenario)

    def estimate(value_s: float, downtime_s: float) -> Estimate:
        own = ((when, each, value_s) for when, each in silences.hazards({timer: value_s}))
        return pricer.estimate(values_s, downtime_s, own)

    def risk(value_s: float) -> float:
        return -math.expm1(-sum(each.high for _, each in silences.hazards({timer: value_s})))

    def is_tight(value_s: float) -> bool:
        return risk(value_s) > TIGHT_CHANCE or risk(value_s / TIGHT_MARGIN) > 0.5

    if not (choices_s := list(dropwhile(is_tight, round_values(silences.longest_s)))):
        return
    best_s = min(choices_s, key=lambda s: round(estimate(s, downtime.mean_s(s)).bounds[1], 6))
    overrides = {"monitors": [{"name": _MONITOR, "timeout": format_duration(best_s)}]}
    after_s = pricer.downtime(load(scenario, overrides), silences.longest_s).mean_s()
    now, then = format_duration(downtime.mean_s()), format_duration(after_s)
    # The first heartbeat comes after all of a restart, which the program may leave out.
    limits_s = {"initial-rank": max(best_s, 2 * pricer.failures.restart), "rank": best_s}
    flags = (f"--ft-{kind}-heartbeat-timeout={each_s:.0f}" for kind, each_s in limits_s.items())
    outcome = f"A failure ends the job in {then} on average, not {now}."
    if pricer.health.odds:
        outcome += f" It kills a healthy run with {likelihood(Chance(0, 0, risk(best_s)))}."
    fix = Fix(
        title=f"Add a heartbeat monitor of {format_duration(best_s)}",
        lines=[
            f"$ ft_launcher {' '.join(flags)} ...",
            "client.send_heartbeat()  # after each step: nvidia-resiliency-ext's RankMonitorClient",
        ],
        overrides=overrides,
        outcome=outcome,
    )
    yield fix, estimate(best_s, after_s)
