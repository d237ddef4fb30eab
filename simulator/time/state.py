"""The state of the model, which registers itself so that loops are skipped only when they repeat.

Every timer, and every attribute of every `Part`, is state. A loop repeats when all of it is as it
was some iterations ago, but for what a part says may move on. So a part that says nothing can at
worst keep a loop from being skipped; it cannot make the result wrong.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .arrays import Ints
from .clock import Clock


@dataclass(frozen=True)
class Moments:
    """Times. From one period of a loop to the next, each stands still or moves by the period."""

    values: Ints


@dataclass(frozen=True)
class Counts:
    """Numbers that each rise at their own rate."""

    values: Ints
    periods_left: Callable[[Ints], int] | None = None
    """From the rise in one period to how many more can go by before a count matters."""


class Aide:
    """What a shortcut remembers of the job. It is no state, but goes back when the job does."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        clock.aides.append(self)


class Part:
    """Anything in the model that changes as the job runs.

    Of its attributes, arrays and plain values are compared, in dicts too. Lists and sets are
    compared by length, and other objects by identity.
    """

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        clock.parts.append(self)

    def moving(self) -> Iterable[Moments | Counts]:
        """Those of its arrays that move on in a loop which otherwise repeats."""
        return ()
