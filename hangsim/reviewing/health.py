"""Sets each timeout against the waits of a healthy run."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from hangsim.experiments.advice import round_up, timeout_keys
from hangsim.scenarios import Scenario, Settings, Timeout, format_duration, walk
from hangsim.scenarios.steps import is_drawn
from hangsim.simulator.studies.odds import odds
from hangsim.simulator.studies.stopwatch import (
    LongestWait,
    longest_waits,
    survives_exit_barrier,
    waits_for_a_straggler,
)

from .result import TimeoutRow, TimeoutVerdict

TOO_SHORT_CHANCE = 1e-2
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

    def __init__(self, scenario: Scenario, tick: Callable[[float], None] = lambda _: None) -> None:
        self.scenario = scenario
        self.settings = Settings(scenario.stack, scenario.timeouts)
        self.run, self.waits = longest_waits(scenario)
        self.completes = self.run.status == "completed"
        if self.settings.job:
            self.waits[self.settings.job] = LongestWait(self.run.ended_at_s, "the whole job", None)
        self.odds = odds(scenario, tick) if self.completes and is_drawn(scenario.program) else None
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
            following = {"verdict": verdict, "recommended_s": rows[group].recommended_s}
            rows[store] = rows[store].model_copy(update=following)
        return rows

    def covered_by(self, timeout: Timeout) -> list[Timeout]:
        """The timeouts that setting this one sets."""
        inherits = timeout == self.settings.process_group and self.scenario.timeouts.store is None
        return [timeout, self.settings.store] if inherits else [timeout]

    def chance(self, values_s: dict[Timeout, float]) -> tuple[float, float]:
        """That one of these timeouts kills a healthy run at these values, and the error bar."""
        fatal = {t: value_s for t, value_s in values_s.items() if t not in self._harmless}
        exceeded = {
            t for t, value_s in fatal.items() if self.waits.get(t, _NO_WAIT).seconds > value_s
        }
        if self.odds and self.settings.exit_barrier not in exceeded:
            return self.odds.of_tripping(fatal)
        return float(bool(exceeded)), 0.0

    @property
    def chance_as_set(self) -> tuple[float, float]:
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
        return self.waits | waits_for_a_straggler(self.scenario)

    def _row(self, timeout: Timeout) -> TimeoutRow:
        covered, longest = self.covered_by(timeout), self.longest(timeout)
        typical_s = rare_s = longest.seconds
        if self.odds:
            typical_s = max(typical_s, self.odds.value_for(covered, 0.5))
            rare_s = self.odds.value_for(covered, TIGHT_CHANCE)
        if typical_s > longest.seconds:
            longest = _longest_of(self._waits_with_a_straggler, covered)
        margin, tight_margin = RECOMMENDED_MARGIN, TIGHT_MARGIN
        if timeout.name == "job":
            margin = tight_margin = JOB_MARGIN
        needed_s = round_up(max(margin * typical_s, rare_s, SHORTEST_RECOMMENDED_S))
        chance, _ = self.chance(dict.fromkeys(covered, timeout.value_s))
        verdict: TimeoutVerdict = "ok"
        if chance >= TOO_SHORT_CHANCE:
            verdict = "too_short"
        elif chance > TIGHT_CHANCE or timeout.value_s < tight_margin * typical_s:
            verdict = "tight"
        elif timeout.value_s > TOO_LONG_FACTOR * needed_s and timeout.name not in _UNMODELLED_WAITS:
            verdict = "too_long" if self.completes else "ok"
        is_second = timeout.is_changed
        return TimeoutRow(
            name=f"{timeout.name} after set_timeout" if is_second else timeout.name,
            value_s=timeout.value_s,
            source=timeout.source,
            longest_wait_s=typical_s,
            step=longest.where or None,
            verdict=verdict,
            recommended_s=timeout.value_s if verdict == "ok" else needed_s,
        )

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
