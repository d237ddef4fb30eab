"""Refuses a simulation that would run for too long, as soon as that can be told."""

from typing import NoReturn

from hangsim.scenarios import Scenario, ScenarioError, walk
from hangsim.scenarios.steps import Communication

from ...c10d.streams import LAUNCH_QUEUE
from ...time.clock import NEVER, ticks
from ...time.state import Aide
from ..durations import Durations
from ..faults import Faults
from ..interpreter import Program

MOST_EVENTS = 3_000_000
"""In a small job. Events are counted, not timed, so that every machine gives the same answer."""
_RANKS_THAT_DOUBLE_AN_EVENT = 5_000
_ENOUGH_TO_TELL = 5_000
_ITERATIONS_TO_TELL = 16
_ITERATIONS_TO_SETTLE = 512
"""A deep pipeline fills for many iterations before they repeat."""
_ITERATIONS_TO_SETTLE_QUEUES = 8 * LAUNCH_QUEUE
"""Calls that nobody waits for repeat only when the launch queue has filled and drained."""


class Effort(Aide):
    """What simulating one loop has cost since the job last skipped, and will yet cost."""

    def __init__(
        self,
        scenario: Scenario,
        program: Program,
        durations: Durations,
        faults: Faults,
        loops: tuple[int, ...],
    ) -> None:
        super().__init__(program.clock)
        self._scenario = scenario
        self._program = program
        self._durations = durations
        self._faults = faults
        self._loops = loops
        steps = (step for _, step in walk(scenario.program))
        queues = any(isinstance(step, Communication) and not step.wait for step in steps)
        self._to_settle = _ITERATIONS_TO_SETTLE_QUEUES if queues else _ITERATIONS_TO_SETTLE
        self._iterations = 0
        self._skips = -1
        self._since = (0, 0, 0)

    def check(self, rank: int) -> None:
        """Call it whenever `rank` ends an iteration."""
        clock, journal = self._program.clock, self._program.ranks.journal
        weight = 1 + self._scenario.world_size / _RANKS_THAT_DOUBLE_AN_EVENT
        if clock.firings * weight > MOST_EVENTS:
            self._refuse()
        if self._skips != clock.skips:
            self._skips, self._iterations = clock.skips, 0
            self._since = (clock.firings, clock.now, self._durations.draws)
        self._iterations += 1
        firings, began, draws = self._since
        spent = (clock.firings - firings) * weight
        if self._iterations % _ITERATIONS_TO_TELL or spent < _ENOUGH_TO_TELL or journal.first_error:
            return
        # An outer loop may yet be skipped, unless it has random durations too.
        restless = self._durations.draws > draws
        if not restless and self._iterations < self._to_settle:
            return
        loops = list(zip(self._loops, self._program.iterations[:, rank].tolist(), strict=False))
        left, in_one = 0, 1
        for times, iterations in reversed(loops if restless else loops[-1:]):
            left += (times - 1 - iterations) * in_one
            in_one *= times
        # A fault or the horizon may end the job first.
        limit_s = self._scenario.timeouts.job
        stop = min(clock.horizon, self._faults.next_timed, ticks(limit_s) if limit_s else NEVER)
        left = min(left, self._faults.iterations_to_next())
        left = min(left, (stop - clock.now) * self._iterations // max(1, clock.now - began))
        if left * spent / self._iterations > MOST_EVENTS:
            self._refuse()

    def _refuse(self) -> NoReturn:
        is_random = self._durations.draws > self._since[2]
        why = (
            "random durations make every iteration differ"
            if is_random
            else f"in {self._iterations:,} iterations the job has not come back to an earlier state"
        )
        raise ScenarioError(
            f"{self._scenario.name}: the loop of {self._loops[-1]:,} iterations is too much work: "
            f"{why}, so none can be skipped. Use fewer iterations or ranks, "
            f"{'fixed durations, ' * is_random}or a horizon."
        )
