"""All that is known of a failure, for the rules that look for its culprits."""

from dataclasses import dataclass
from functools import cached_property

from hangsim.scenarios import RankSet

from ..logs.sightings import Sighting
from .calls import LoggedCalls
from .failure import Failure
from .roster import Roster


@dataclass(frozen=True)
class Inquiry:
    """A failed job as its logs show it: the first error, its ranks, and the calls they were in."""

    failure: Failure
    sightings: list[Sighting]
    roster: Roster
    calls: LoggedCalls
    skimmed: bool
    """Whether some repeats of an error were not read."""

    @cached_property
    def waiting(self) -> RankSet:
        """The ranks that say they were waiting for others, and so are victims."""
        return RankSet(self.calls.by_rank)

    @cached_property
    def surely_waiting(self) -> RankSet:
        """Without those that may have waited only after a restart."""
        calls = self.calls.by_rank
        return RankSet(rank for rank in calls if not calls[rank].sighting.may_be_of_restart)

    @cached_property
    def quiet(self) -> RankSet:
        return self.roster.world - self.waiting
