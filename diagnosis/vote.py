"""The vote that says whose call is the odd one, when the members of a group disagree."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from hangsim.scenarios import RankSet

Choice = TypeVar("Choice", bound=Hashable)


class Vote(Generic[Choice]):
    """The calls that a group's members made at one sequence number, by how many made each.

    It is built from a tally, so a caller with arrays over a million ranks counts them in its own
    way, and then picks the ranks of each call in `minority`. Of calls with equal counts, the one
    that is earlier in the tally comes first.
    """

    def __init__(self, tally: Mapping[Choice, int]) -> None:
        self._tally = tally
        self._ranked = sorted(tally, key=lambda choice: -tally[choice])

    @classmethod
    def of(cls, choices: Iterable[Choice]) -> "Vote[Choice]":
        """From one call for each rank."""
        return cls(Counter(choices))

    @property
    def commonest(self) -> Choice:
        return self._ranked[0]

    @property
    def is_tie(self) -> bool:
        """Whether no one call was made by more ranks than each of the others."""
        counts = [self._tally[choice] for choice in self._ranked[:2]]
        return len(counts) == 2 and counts[0] == counts[1]

    @property
    def minority(self) -> list[Choice]:
        """The calls to blame, commonest first: all but the commonest, and on a tie all."""
        return self._ranked[0 if self.is_tie else 1 :]

    def rival_of(self, choice: Choice) -> Choice:
        """What to say that "the others" called: the commonest call but this one."""
        return next(other for other in self._ranked if other != choice)

    def stands_without(self, unheard: int) -> bool:
        """Whether most are in the right even if all the ranks that were not heard dissent."""
        dissenters = sum(self._tally[choice] for choice in self.minority)
        return sum(self._tally.values()) - dissenters > dissenters + unheard


def minority(calls: Mapping[int, Hashable]) -> RankSet:
    """Of the ranks' calls at one sequence number, who differs from most. On a tie, everyone."""
    odd = set(Vote.of(calls.values()).minority)
    return RankSet(rank for rank, call in calls.items() if call in odd)
