"""When each fault strikes, and whom."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from hangsim.scenarios import Fault, Step, matches
from hangsim.scenarios.faults import Skip, StorageFault
from hangsim.scenarios.steps import Checkpoint

from ..processes.ranks import Ranks
from ..time.arrays import NOBODY, Action, Ints, Mask, joined, without
from ..time.clock import NEVER, Phase, Timer, ticks
from ..time.state import Counts, Part
from .effects import Effects, outlasts_restart
from .triggers import FaultHistory, Trigger


class Faults(Part):
    """The triggers of a scenario's faults, in one attempt.

    A step has at most two instructions for them, so that a job of many faults is no slower
    between them.
    """

    def __init__(self, histories: list[FaultHistory], ranks: Ranks, effects: Effects) -> None:
        super().__init__(ranks.clock)
        self.histories = histories
        self._ranks = ranks
        self._effects = effects
        self._strikes: Ints = np.zeros(1, np.int64)
        alike: dict[tuple[str, str | None], list[FaultHistory]] = {}
        for each in histories:
            if each.fault.at:
                alike.setdefault((each.fault.at, each.fault.group), []).append(each)
        self._triggers = tuple(Trigger(self.clock, same, ranks.all) for same in alike.values())
        timed = (each for each in histories if each.fault.at is None)
        self._timed = tuple(each for each in timed if each.armed(ranks.all).size)
        self._may_pend = any(effects.needs_main_thread(each.fault) for each in self._timed)
        self._pending: dict[FaultHistory, Mask] = {}
        """Those whose time came while a rank was in a call. They strike before its next step."""
        self._turn = np.zeros(ranks.size, np.int32)
        """For a rank that is being struck before a step, the last fault that has had its turn."""
        self._timer: Timer | None = None

    @property
    def strikes(self) -> int:
        return int(self._strikes[0])

    @property
    def is_pending(self) -> bool:
        return bool(self._pending)

    def start(self) -> None:
        for each in self.histories:
            if outlasts_restart(each.fault) and each.struck.any():
                self._effect(each, np.flatnonzero(each.struck), None)
        if self._timed:
            start, faults = self.clock.start, (each.fault for each in self._timed)
            due = [max(start, start * each.repeat + ticks(each.after or 0)) for each in faults]
            self._timer = Timer(self.clock, len(due), Phase.TIMED_FAULT, self._times_have_come)
            self._timer.set(np.arange(len(due)), np.array(due))

    def at_rendezvous(self) -> list[Action]:
        triggers = [each for each in self._triggers if each.fault.at_op == "rendezvous"]
        return self._instructions(triggers, None, None) if triggers else []

    def before(self, step: Step, skip: Action) -> list[Action]:
        triggers = [each for each in self._triggers if matches(each.fault, step)]
        return self._instructions(triggers, skip, step) if triggers or self._may_pend else []

    def count_quietly(self, visits: list[tuple[Step, Mask, int]]) -> bool:
        """Counts each step so many times on its ranks, unless a fault would strike at one."""
        if self._pending:
            return False
        rises = []
        for each in self._triggers:
            rise = each.rise(
                [(on, times) for step, on, times in visits if matches(each.fault, step)]
            )
            if rise is None:
                return False
            rises.append((each, rise))
        for each, rise in rises:
            each.add(rise)
        return True

    def iterations_to_next(self) -> int:
        """At most how many iterations of the running loop are left before an `nth` is reached."""
        return min((each.visits_left for each in self._triggers), default=NEVER)

    @property
    def next_timed(self) -> int:
        return int(self._timer.due.min()) if self._timer else NEVER

    def moving(self) -> list[Counts]:
        return [Counts(self._strikes)]

    def strike(self, each: FaultHistory, ranks: Ints, skip: Action | None = None) -> Ints:
        """Strikes ranks that are in an instruction. Returns those that go straight on."""
        self._strikes += 1
        if each.fired_at is None:
            each.fired_at = self.clock.now
        each.struck[ranks] = True
        self._ranks.journal.note("fault", ranks, f"was struck by {_summary(each.fault)}")
        if each.fault.at is None or self._effects.needs_main_thread(each.fault):
            return self._effect(each, ranks, skip)
        # Others feel it too, so all who run in this instant first get as far as they would.
        self._ranks.later(
            ranks, 0, lambda due: self._ranks.resume(self._effect(each, due, None)), Phase.SETTLE
        )
        return NOBODY

    def strike_at_once(self, each: FaultHistory, among: Ints) -> Ints:
        """Returns the ranks that it has to wait for: a main thread is not struck inside a call."""
        targets, waiting = each.armed(among[self._ranks.running[among]]), NOBODY
        if self._effects.needs_main_thread(each.fault):
            at_once = self._ranks.at_work[targets] & (
                not isinstance(each.fault, Skip | StorageFault)
            )
            targets, waiting = targets[at_once], targets[~at_once]
        if targets.size:
            self.strike(each, targets)
        return waiting

    def _instructions(
        self, triggers: Sequence[Trigger], skip: Action | None, step: Step | None
    ) -> list[Action]:
        def count(ranks: Ints) -> Ints:
            for each in triggers:
                each.count(ranks)
            return ranks

        return [count, partial(self._strike_due, triggers, skip, isinstance(step, Checkpoint))]

    def _strike_due(
        self, triggers: Sequence[Trigger], skip: Action | None, writes: bool, cohort: Ints
    ) -> Ints:
        due = [found for each in triggers for found in each.due(cohort)]
        if skip:
            due += (
                (each, cohort[waiting[cohort]])
                for each, waiting in self._pending.items()
                if writes or not isinstance(each.fault, StorageFault)
            )
        if not due and not self.strikes:
            return cohort
        for each, hit in sorted(due, key=lambda found: self._turn_of(found[0])):
            hit = hit[_among(hit, cohort) & (self._turn[hit] < self._turn_of(each))]
            if not hit.size:
                continue
            self._has_struck(each, hit)
            going_on = self.strike(each, hit, skip)
            if not isinstance(each.fault, Skip):
                # Whoever is held up comes back to this instruction, for the faults that follow.
                held = without(hit, going_on)
                self._turn[held] = self._turn_of(each)
                self._ranks.position[held] -= 1
            else:
                self._turn[hit] = 0
            cohort = joined(without(cohort, hit), going_on)
        self._turn[cohort] = 0
        return cohort

    def _turn_of(self, each: FaultHistory) -> int:
        """Skips come last, so that the others strike first."""
        return self._number(each) + len(self.histories) * isinstance(each.fault, Skip)

    def _number(self, each: FaultHistory) -> int:
        return 1 + self.histories.index(each) if each in self.histories else 1

    def _has_struck(self, each: FaultHistory, ranks: Ints) -> None:
        if each in self._pending:
            self._pending[each][ranks] = False
            if not self._pending[each].any():
                del self._pending[each]

    def _times_have_come(self, numbers: Ints) -> None:
        for each in (self._timed[number] for number in numbers.tolist()):
            targets = each.armed(self._ranks.all)
            waits = self._ranks.frozen[targets] & self._effects.needs_main_thread(each.fault)
            at_thaw = partial(self._strike_or_wait, each)
            self._ranks.later(targets[waits], 0, at_thaw, Phase.TIMED_FAULT)
            self._strike_or_wait(each, targets[~waits])

    def _strike_or_wait(self, each: FaultHistory, ranks: Ints) -> None:
        if (waiting := self.strike_at_once(each, ranks)).size:
            self._pending.setdefault(each, np.zeros_like(each.targets))[waiting] = True

    def _effect(self, each: FaultHistory, ranks: Ints, skip: Action | None) -> Ints:
        # Ranks cut off together still reach each other, unless that would cut nothing.
        island = -1 - ranks if each.targets.all() else self._number(each)
        return self._effects.apply(each.fault, ranks, island, skip)


def _among(ranks: Ints, cohort: Ints) -> Mask:
    return cohort.searchsorted(ranks) < cohort.searchsorted(ranks, "right")


def _summary(fault: Fault) -> str:
    return str(fault.model_copy(update={"ranks": None}))
