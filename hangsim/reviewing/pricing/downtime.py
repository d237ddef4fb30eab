"""How long it takes from a failure until the job is gone, wherever and however it strikes."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from hangsim.scenarios import Scenario, parse_fault, walk
from hangsim.scenarios.steps import Communication, MonitoredBarrier
from hangsim.simulator.studies.itinerary import Stop
from hangsim.simulator.studies.probe import Trial, probe

from ..health import Health

ASSUMED_LIMIT_S = 86400.0
"""For a job that nothing ends, if the scenario has no `timeouts.job`."""
_ALIKE_WITHIN_S = 20
_LEAST_SHARE = 0.005
"""Of the time, for a step in a loop. Elsewhere a hang may go unnoticed, so far less matters."""
_LEAST_SHARE_OUTSIDE_LOOPS = 1e-4
_MOST_MOMENTS = 24


@dataclass(frozen=True)
class Moment:
    """A time in the healthy job and a rank, which stand for a share of all failures."""

    share: float
    least_share: float
    """Of a kind of failure that is worth a probe here."""
    rank: int
    time: int


QuickEnds = dict[tuple[str, Moment], float]
"""By fault and moment: how long the failures take that end the job before any timer could."""


def moments(health: Health, training_from: int) -> list[Moment]:
    """The middle of each kind of step, on rank 0 and on the last, which stands for the others.

    Start-up, which ends at `training_from` in the program, comes again with every restart.
    """
    scenario = health.scenario
    assert scenario.failures
    starts = 1 + health.run.ended_at_s * scenario.failures.rate(scenario.cluster.nodes)
    size, found = scenario.world_size, []
    for rank, of_ranks in ({size - 1: 1 - 1 / size} | {0: 1 / size}).items():
        for alike in _kinds_of_step(health, rank):
            sums_s = list(
                accumulate(
                    stop.spent_s[rank] * (starts if int(stop.path[1]) < training_from else 1)
                    for stop in alike
                )
            )
            middle = next(s for s, so in zip(alike, sums_s, strict=True) if 2 * so >= sums_s[-1])
            time = (middle.arrivals[rank][-1] + middle.departures[rank]) // 2
            least = _LEAST_SHARE if middle.visits > 1 else _LEAST_SHARE_OUTSIDE_LOOPS
            found.append(Moment(of_ranks * sums_s[-1], least, rank, time))
    whole_s = sum(each.share for each in found)
    found.sort(key=lambda each: -each.share / each.least_share)
    return [replace(each, share=each.share / whole_s) for each in found[:_MOST_MOMENTS]]


def _kinds_of_step(health: Health, rank: int) -> Iterator[list[Stop]]:
    """Steps are alike if they are in one loop, about as long, and lead to calls guarded alike."""
    guards: dict[str | None, tuple[object, ...]] = {}
    for _, step in walk(health.scenario.program):
        if timeout := health.settings.timeout_set_by(step):
            backend = health.scenario.stack_of(step.group).transport
            guards[step.group] = (*guards.get(step.group, (backend,)), timeout.value_s)
    kinds: dict[Hashable, list[Stop]] = {}
    guard = None
    for stop in reversed([stop for stop in health.itinerary.stops if rank in stop.departures]):
        if isinstance(stop.step, Communication | MonitoredBarrier):
            # A call that is made once may have a communicator to build.
            guard = (guards.get(stop.step.group), stop.visits == 1 and stop.path)
        if spent_s := stop.spent_s[rank]:
            length = spent_s / stop.visits // _ALIKE_WITHIN_S
            kinds.setdefault((stop.path[:-1], guard, length), []).append(stop)
    return iter(kinds.values())


@dataclass(frozen=True)
class Downtime:
    """Shares of all failures, each with how long it takes them to end the job by its own means."""

    outcomes: list[tuple[float, float]]
    limit_s: float | None
    rate: float

    @classmethod
    def of(
        cls, scenario: Scenario, when: list[Moment], quick: QuickEnds, headroom_s: float
    ) -> "Downtime":
        """No timer can fire within `headroom_s` of a failure. What ends by then joins `quick`."""
        assert scenario.failures
        shares, trials, keys = [], [], []
        for name, of_mix in scenario.failures.shares.items():
            most = max((each.share for each in when), default=0.0)
            probed = [e for e in when if of_mix * e.share >= e.least_share or e.share == most]
            for moment in probed:
                shares.append(of_mix * moment.share / sum(each.share for each in probed))
                trials.append(Trial(parse_fault(f"{name} ranks={moment.rank}"), moment.time))
                keys.append((name, moment))
        unlimited = scenario.timeouts.model_copy(update={"job": None})
        gone_s = {n: quick[k] for n, k in enumerate(keys) if quick.get(k, math.inf) < headroom_s}
        left = [index for index in range(len(trials)) if index not in gone_s]
        job = scenario.model_copy(update={"timeouts": unlimited})
        for place, each in probe(job, [trials[index] for index in left]):
            gone_s[left[place]] = math.inf if each.gone_after_s is None else each.gone_after_s
        quick |= {keys[index]: each_s for index, each_s in gone_s.items() if each_s < headroom_s}
        total = sum(shares[index] for index in sorted(gone_s))
        outcomes = [(shares[index] / total, gone_s[index]) for index in sorted(gone_s)]
        return cls(outcomes, scenario.timeouts.job, scenario.failures.rate(scenario.cluster.nodes))

    @property
    def endless_share(self) -> float:
        """Of failures, those after which only the scheduler ends the job."""
        return sum(share for share, gone_s in self.outcomes if math.isinf(gone_s))

    def mean_s(self, at_most_s: float = math.inf) -> float:
        left_s = self._left_s
        return sum(
            share * min(gone_s, at_most_s, left_s if self.limit_s or gone_s == math.inf else gone_s)
            for share, gone_s in self.outcomes
        )

    @property
    def _left_s(self) -> float:
        """What a failure leaves of the scheduler's limit, which starts anew with each restart."""
        limit_s = self.limit_s or ASSUMED_LIMIT_S
        failures = limit_s * self.rate
        if failures < 1e-6:
            return limit_s / 2
        return limit_s * (1 / -math.expm1(-failures) - 1 / failures)
