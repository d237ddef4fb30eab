"""Sets each timeout against the waits of a healthy run."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from hangsim.experiments.advice import round_up, timeout_keys
from hangsim.scenarios import Scenario, Settings, Timeout, format_duration, walk
from hangsim.scenarios.steps import has_random_durations
from hangsim.simulator.studies.odds import Chance, Odds
from hangsim.simulator.studies.stopwatch import (
    LongestWait,
    longest_waits,
    survives_exit_barrier,
    waits_for_a_straggler,
)

from .result import TOO_SHORT_CHANCE, TimeoutRow, TimeoutVerdict

TIGHT_CHANCE = 1e-4
TIGHT_MARGIN = 1.5
RECOMMENDED_MARGIN = 2.0
JOB_MARGIN = 1.1
SHORTEST_RECOMMENDED_S = 120.0
"""A scenario leaves out stalls of the file system, the data loader and the garbage collector."""
TOO_LONG_FACTOR = 5

_UNMODELLED_WAITS = ("rendezvous", "exit_barrier", "heartbeat", "nonblocking")
"""Their healthy waits are mostly outside a scenario, so the model cannot call them too long."""
_NO_WAIT = LongestWait(0.0, "", None)


class Health:
    """A job without faults: how long its ranks wait, and whether a timeout would kill it."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.settings = Settings(scenario.stack, scenario.timeouts)
        self.run, self.waits = longest_waits(scenario)
        self.completes = self.run.status == "completed"
        if self.settings.job:
            self.waits[self.settings.job] = LongestWait(self.run.ended_at_s, "the whole job", None)
        self.odds = (
            Odds(scenario) if self.completes and has_random_durations(scenario.program) else None
        )
        self.timeouts = list(dict.fromkeys(self._in_force()))

    @cached_property
    def rows(self) -> dict[Timeout, TimeoutRow]:
        rows = {timeout: self._row(timeout) for timeout in self.timeouts}
        store, group = self.settings.store, self.settings.process_group
        if store in self.covered_by(group):
            # One value serves both, so the store can only follow the group.
            verdict = rows[store].verdict
            if verdict == "too_long" and rows[group].verdict != "too_long":
                verdict = "ok"
            following = {
                "verdict": verdict,
                "recommended_s": rows[group].recommended_s,
                "recommended_known": rows[group].recommended_known,
            }
            rows[store] = rows[store].model_copy(update=following)
        return rows

    def covered_by(self, timeout: Timeout) -> list[Timeout]:
        """The timeouts that setting this one sets."""
        inherits = timeout == self.settings.process_group and self.scenario.timeouts.store is None
        return [timeout, self.settings.store] if inherits else [timeout]

    def chance(self, values_s: dict[Timeout, float], *thresholds: float) -> Chance:
        """That one of these timeouts kills a healthy run at these values."""
        fatal = {t: value_s for t, value_s in values_s.items() if t not in self._harmless}
        exceeded = {
            t for t, value_s in fatal.items() if self.waits.get(t, _NO_WAIT).seconds > value_s
        }
        if self.odds and self.settings.exit_barrier not in exceeded:
            chance = self.odds.of_tripping(fatal, thresholds)
            middle = (chance.low + chance.high) / 2
            return chance if chance.is_known else chance._replace(best=middle)
        return Chance(*[float(bool(exceeded))] * 3)

    @cached_property
    def chance_as_set(self) -> Chance:
        return self.chance({timeout: timeout.value_s for timeout in self.timeouts})

    def longest(self, timeout: Timeout) -> LongestWait:
        return _longest_of(self.waits, self.covered_by(timeout))

    def overrides(self, *verdicts: TimeoutVerdict) -> dict[str, Any]:
        """What to `--set` so that the timeouts with these verdicts get their recommended values."""
        return {
            key: format_duration(row.recommended_s)
            for timeout, row in self.rows.items()
            if row.verdict in verdicts
            for key in timeout_keys(self.scenario, timeout)
        }

    @cached_property
    def _harmless(self) -> set[Timeout]:
        """The timeouts whose expiry ends nothing in this job."""
        settings, barrier = self.settings, self.settings.exit_barrier
        is_exceeded = self.waits.get(barrier, _NO_WAIT).seconds > barrier.value_s
        harmless = {barrier} if not is_exceeded or survives_exit_barrier(self.scenario) else set()
        if settings.uses_nccl and not settings.watchdog.timeout_is_fatal:
            steps = [step for _, step in walk(self.scenario.program)]
            raising = {step.group or "process_group" for step in steps if settings.raises_in(step)}
            groups = {"process_group", *self.scenario.groups} - raising
            harmless |= {timeout for timeout in self.timeouts if timeout.name in groups}
        return harmless

    @cached_property
    def _waits_with_a_straggler(self) -> dict[Timeout, LongestWait]:
        # One rank that is always late keeps a long loop from ever repeating itself.
        return self.waits | waits_for_a_straggler(self.odds.rehearsed) if self.odds else self.waits

    def _row(self, timeout: Timeout) -> TimeoutRow:
        covered, longest = self.covered_by(timeout), self.longest(timeout)
        chance = self.chance(
            dict.fromkeys(covered, timeout.value_s), TIGHT_CHANCE, TOO_SHORT_CHANCE
        )
        typical_s = least_rare_s = rare_s = longest.seconds
        if self.odds:
            typical_s = max(typical_s, self.odds.wait_exceeded(covered, 0.5, "best"))
            least_rare_s = self.odds.wait_exceeded(covered, TIGHT_CHANCE, "low")
            rare_s = self.odds.wait_exceeded(covered, TIGHT_CHANCE, "high")
        if typical_s > longest.seconds:
            longest = _longest_of(self._waits_with_a_straggler, covered)
        margin = JOB_MARGIN if timeout.name == "job" else RECOMMENDED_MARGIN
        least_s, most_s = (
            max(margin * typical_s, each_s, SHORTEST_RECOMMENDED_S)
            for each_s in (least_rare_s, rare_s)
        )
        needed_s = round_up(most_s)
        at_least, verdict = (
            self._verdict(timeout, chance.best if chance.is_sharp else each, typical_s, needed_s)
            for each in (chance.low, chance.high)
        )
        is_second = timeout.is_changed
        return TimeoutRow(
            name=f"{timeout.name} after set_timeout" if is_second else timeout.name,
            value_s=timeout.value_s,
            source=timeout.source,
            longest_wait_s=typical_s,
            step=longest.where or None,
            verdict=verdict,
            recommended_s=timeout.value_s if verdict == "ok" else needed_s,
            verdict_known=verdict == at_least,
            recommended_known=verdict == "ok" or most_s <= max(round_up(least_s), 1.1 * least_s),
        )

    def _verdict(
        self, timeout: Timeout, chance: float, typical_s: float, needed_s: float
    ) -> TimeoutVerdict:
        margin = JOB_MARGIN if timeout.name == "job" else TIGHT_MARGIN
        if chance >= TOO_SHORT_CHANCE:
            return "too_short"
        if chance > TIGHT_CHANCE or timeout.value_s < margin * typical_s:
            return "tight"
        if timeout.value_s > TOO_LONG_FACTOR * needed_s and timeout.name not in _UNMODELLED_WAITS:
            return "too_long" if self.completes else "ok"
        return "ok"

    def _in_force(self) -> Iterator[Timeout]:
        settings, stack = self.settings, self.scenario.stack
        yield from (settings.process_group, settings.store)
        yield from filter(
            None, (settings.timeout_set_by(s) for _, s in walk(self.scenario.program))
        )
        if stack.transport == "nccl":
            yield from filter(None, (settings.watchdog.heartbeat, settings.nccl.nonblocking))
        if stack.launcher == "torchrun":
            yield from (settings.rendezvous, settings.exit_barrier)
        if settings.job:
            yield settings.job


def _longest_of(waits: dict[Timeout, LongestWait], timeouts: list[Timeout]) -> LongestWait:
    return max((waits.get(each, _NO_WAIT) for each in timeouts), key=lambda wait: wait.seconds)
