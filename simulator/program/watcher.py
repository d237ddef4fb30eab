"""How a study looks inside a simulation."""

from collections.abc import Callable

from hangsim.scenarios import Step

from ..c10d.waits import Describe, Expire, Waits
from ..time.arrays import NOBODY, Action, Ints, Mask
from ..time.clock import Clock, Phase, Timer
from .interpreter import Program


class Watcher:
    """The base of every study. As it stands, it leaves the simulation as it is."""

    medians = False
    """Whether random durations are replaced by their median."""
    straggler = False
    """Whether, in place of the median, such a step's first rank takes the 99th percentile."""
    sees_every_iteration = False
    draws_picture = False
    """Whether a loop should show a few iterations before any are skipped."""
    wants_culprits = True
    heeds_time_limit = True
    progress: Callable[[float], None] | None = None
    """It hears about what share of the job has been played."""
    followed = NOBODY
    """The ranks whose times `crossed` is told."""

    def attach(self, program: Program, waits: Waits) -> None:
        """An attempt is about to be compiled: the time to listen to the hooks of its parts."""

    def deadlines(
        self, clock: Clock, size: int, owners: Ints | None, on_expiry: Expire, describe: Describe
    ) -> Timer:
        """Makes the timer behind a timeout. Without `owners` it runs outside the ranks."""
        return Timer(clock, size, Phase.ERROR, on_expiry, owners)

    def before(self, step: Step) -> list[Action]:
        """Instructions to put in front of a step."""
        return []

    def after(self, step: Step) -> list[Action]:
        return []

    def stalled(self, ranks: Ints) -> None:
        """A fault holds these ranks."""

    def skipped(self, ranks: Ints, until: int) -> None:
        """These ranks' next iterations of a loop are skipped."""

    def crossed(self, step: Step, runners: Mask, starts: Ints) -> None:
        """A shortcut has taken a step's runners through it, past the instructions of `before`."""
