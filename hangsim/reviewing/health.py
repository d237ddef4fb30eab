"""Sets each timeout against the waits of a healthy run."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from hangsim.experiments.advice import round_up, timeout_keys
from hangsim.scenarios import Scenario, Settings, Timeout, format_duration, walk
from hangsim.scenarios.errors import dotted
from hangsim.scenarios.steps import Checkpoint, has_random_durations, saves_in_background
from hangsim.simulator.studies.itinerary import Itinerary
from hangsim.simulator.studies.odds import Chance, Odds, Silences
from hangsim.simulator.studies.stopwatch import (
    LongestWait,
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
_EVEN_ODDS = 0.5
_FEWEST_SAVES_IN_A_LIMIT = 2
_NO_WAIT = LongestWait(0.0, "", None)


class Health:
    """A job without faults: how long its ranks wait, and whether a timeout would kill it."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.settings = Settings(scenario.stack, scenario.timeouts)
        self.itinerary = Itinerary(scenario)
        self.run, self.waits = self.itinerary.run, dict(self.itinerary.longest)
        self.completes = self.run.status == "completed"
        if self.settings.job:
            self.waits[self.settings.job] = LongestWait(self.run.ended_at_s, "the whole job", None)
        self.silences = Silences(scenario, self.itinerary)
        if step := self.silences.slowest_step:
            silence = LongestWait(self.silences.longest_s, step.label, step)
            self.waits |= dict.fromkeys(scenario.monitor_timeouts, silence)
        timeouts = dict.fromkeys(in_force(scenario))
        self.timeouts = [each for each in timeouts if each != self.planned_end]

    @cached_property
    def planned_end(self) -> Timeout | None:
        """The scheduler's limit, if the job outlasts it and is put back at a checkpoint."""
        limit, length_s = self.settings.job, self.run.ended_at_s
        if not (limit and self.scenario.failures and limit.value_s < length_s):
            return None
        saves = sum(s.visits for s in self.itinerary.stops if isinstance(s.step, Checkpoint))
        return limit if saves * limit.value_s > _FEWEST_SAVES_IN_A_LIMIT * length_s else None

    @cached_property
    def odds(self) -> Odds | None:
        is_random = self.completes and has_random_durations(self.scenario.program)
        return Odds(self.scenario, self.silences) if is_random else None

    def values_in(self, retimed: Scenario) -> dict[Timeout, float]:
        """Each timeout's value in a scenario that has the same program and the same timers."""
        pairs = zip(in_force(self.scenario), in_force(retimed), strict=True)
        return {own: its.value_s for own, its in pairs}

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
        if self.odds and not self.kills_for_certain(values_s):
            chance = self.odds.of_tripping(self.fatal(values_s), thresholds)
            middle = (chance.low + chance.high) / 2
            return chance if chance.is_known else chance._replace(best=middle)
        return Chance(*[float(self.kills_for_certain(values_s))] * 3)

    def fatal(self, values_s: dict[Timeout, float]) -> dict[Timeout, float]:
        return {t: value_s for t, value_s in values_s.items() if t not in self._harmless}

    def exceeded(self, values_s: dict[Timeout, float]) -> list[Timeout]:
        """Those that kill the job at its medians."""
        fatal = self.fatal(values_s).items()
        return [t for t, value_s in fatal if self.waits.get(t, _NO_WAIT).seconds > value_s]

    def kills_for_certain(self, values_s: dict[Timeout, float]) -> bool:
        """The odds know nothing of the exit barrier, nor of waits for a background write."""
        exceeded = self.exceeded(values_s)
        if not self.odds or self.settings.exit_barrier in exceeded:
            return bool(exceeded)
        unseen = (self.odds.of_tripping({t: values_s[t]}).high < _EVEN_ODDS / 2 for t in exceeded)
        return saves_in_background(self.scenario.program) and any(unseen)

    @cached_property
    def chance_as_set(self) -> Chance:
        return self.chance({timeout: timeout.value_s for timeout in self.timeouts})

    def is_safe(self, timeout: Timeout, value_s: float) -> bool:
        """Whether a review of the job with this value would call it neither tight nor too short."""
        covered = dict.fromkeys(self.covered_by(timeout), value_s)
        chance = self.chance(covered, TIGHT_CHANCE)
        at_worst = chance.best if chance.is_sharp else chance.high
        return not _is_tight(timeout, value_s, at_worst, self.rows[timeout].longest_wait_s)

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
        harmless |= {self.planned_end} if self.planned_end else set()
        if settings.uses_nccl and not settings.watchdog.timeout_is_fatal:
            steps = [step for _, step in walk(self.scenario.program)]
            raising = {step.group or "process_group" for step in steps if settings.raises_in(step)}
            named = self.scenario.all_groups
            on_nccl = (name for name in named if self.scenario.stack_of(name).transport == "nccl")
            groups = {"process_group", *on_nccl} - raising
            harmless |= {timeout for timeout in self.timeouts if timeout.name in groups}
        return harmless

    @cached_property
    def _paths(self) -> dict[int, str]:
        """By the step's identity, since equal steps can stand in several places."""
        played = [self.scenario, *([self.odds.rehearsed] if self.odds else [])]
        return {
            id(step): dotted(path) for each in played[::-1] for path, step in walk(each.program)
        }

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
        if typical_s > longest.seconds and timeout not in self.scenario.monitor_timeouts:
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
        is_known = verdict == at_least
        if verdict in ("ok", "too_long") and not self.scenario.has_real_durations:
            verdict, is_known = "ok", False
        return TimeoutRow(
            name=f"{timeout.name} after set_timeout" if is_second else timeout.name,
            value_s=timeout.value_s,
            source=timeout.source,
            longest_wait_s=typical_s,
            step=longest.where or None,
            verdict=verdict,
            recommended_s=timeout.value_s if verdict == "ok" else needed_s,
            verdict_known=is_known,
            recommended_known=verdict == "ok" or most_s <= max(round_up(least_s), 1.1 * least_s),
            path=self._paths.get(id(longest.step)),
        )

    def _verdict(
        self, timeout: Timeout, chance: float, typical_s: float, needed_s: float
    ) -> TimeoutVerdict:
        if chance >= TOO_SHORT_CHANCE:
            return "too_short"
        if _is_tight(timeout, timeout.value_s, chance, typical_s):
            return "tight"
        if timeout.value_s > TOO_LONG_FACTOR * needed_s and timeout.name not in _UNMODELLED_WAITS:
            return "too_long" if self.completes else "ok"
        return "ok"


def in_force(scenario: Scenario) -> Iterator[Timeout]:
    """Every timer of the job. One that several steps set comes once for each."""
    settings = Settings(scenario.stack, scenario.timeouts)
    yield from (settings.process_group, settings.store)
    yield from filter(None, (settings.timeout_set_by(step) for _, step in walk(scenario.program)))
    if scenario.stack.transport == "nccl":
        yield from filter(None, (settings.watchdog.heartbeat, settings.nccl.nonblocking))
    yield from scenario.monitor_timeouts
    if settings.launcher.has_agents:
        yield from (settings.rendezvous, settings.exit_barrier)
    if settings.job:
        yield settings.job


def _is_tight(timeout: Timeout, value_s: float, chance: float, typical_s: float) -> bool:
    margin = JOB_MARGIN if timeout.name == "job" else TIGHT_MARGIN
    return chance > TIGHT_CHANCE or value_s < margin * typical_s


def _longest_of(waits: dict[Timeout, LongestWait], timeouts: list[Timeout]) -> LongestWait:
    return max((waits.get(each, _NO_WAIT) for each in timeouts), key=lambda wait: wait.seconds)
