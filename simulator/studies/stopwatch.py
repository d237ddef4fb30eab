"""Plays a job with no timeout in force, and notes the longest wait under each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hangsim.diagnosis import Run
from hangsim.scenarios import Scenario, Step, Timeout

from ..c10d.waits import Describe, Expire
from ..program.watcher import Watcher
from ..simulation import play
from ..time.arrays import Ints, split
from ..time.clock import NEVER, Clock, Phase, Timer, seconds


@dataclass(frozen=True)
class LongestWait:
    """The nearest that a healthy job comes to one timeout."""

    seconds: float
    where: str
    step: Step | None


def longest_waits(scenario: Scenario) -> tuple[Run, dict[Timeout, LongestWait]]:
    """The Run if nothing ever timed out, and with each random duration at its median."""
    watcher = Patience()
    return play(scenario, watcher), watcher.longest


def waits_for_a_straggler(scenario: Scenario) -> dict[Timeout, LongestWait]:
    """Shows where random durations are waited for, which equal ones do not."""
    watcher = Patience()
    watcher.straggler = True
    play(scenario, watcher)
    return watcher.longest


def survives_exit_barrier(scenario: Scenario) -> bool:
    """Its expiry is only logged, unless a slower node still needs the agent that then leaves."""
    return play(scenario, Patience(heeds_exit_barrier=True)).status == "completed"


class Patience(Watcher):
    """Lets no timeout fire, and keeps the longest wait under each."""

    medians = True
    heeds_time_limit = False

    def __init__(self, *, heeds_exit_barrier: bool = False) -> None:
        self._heeds_exit_barrier = heeds_exit_barrier
        self.longest: dict[Timeout, LongestWait] = {}

    def deadlines(
        self,
        clock: Clock,
        size: int,
        owners: Ints | None,
        on_expiry: Expire,
        describe: Describe,
    ) -> Timer:
        if owners is None and self._heeds_exit_barrier and _is_exit_barrier(describe):
            return super().deadlines(clock, size, owners, on_expiry, describe)

        def stopped(seat: int, overrun: int) -> None:
            if allowance := describe(seat):
                wait = LongestWait(
                    seconds(allowance.ticks + overrun), allowance.where, allowance.step
                )
                known = self.longest.get(allowance.timeout)
                if known is None or wait.seconds > known.seconds:
                    self.longest[allowance.timeout] = wait

        return _Stopwatch(clock, size, stopped)


def _is_exit_barrier(describe: Describe) -> bool:
    allowance = describe(0)
    return allowance is not None and allowance.timeout.name == "exit_barrier"


class _Stopwatch(Timer):
    """Never expires. When a deadline is lifted, it tells by how much it was overrun."""

    def __init__(self, clock: Clock, size: int, stopped: Callable[[int, int], None]) -> None:
        super().__init__(clock, size, Phase.ERROR, lambda _: None)
        self._stopped = stopped

    def set(self, which: Ints, due: int | Ints) -> None:
        self.clear(which)
        self._write(which, due)

    def clear(self, which: Ints) -> None:
        if not self.is_used:
            return
        # Deadlines that differ may be under different timeouts, so each is told of. So may equal
        # ones, of a monitored_barrier's first member and the rest, so both ends of those are.
        for due, alike in split(which, self.due[which]):
            if due < NEVER:
                for seat in dict.fromkeys((int(alike[0]), int(alike[-1]))):
                    self._stopped(seat, self._clock.now - due)
        super().clear(which)

    def rearm(self) -> None:
        pass
