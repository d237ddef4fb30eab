"""A process group, or a family of them: its members, its timeout and its connections."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hangsim.scenarios import Scenario, Timeout

from ..cluster.seating import Seating
from ..processes.messages import Trouble
from ..time.arrays import Action, Ints, Mask, uniform, writable
from ..time.clock import NEVER, Phase, Timer, ticks
from ..time.hooks import Hook
from ..time.state import Part
from .waits import Waits


class Group(Part):
    """c10d's ProcessGroup, whatever its backend. A family of groups is one, with a row for each."""

    def __init__(
        self,
        waits: Waits,
        scenario: Scenario,
        name: str | None,
        seating: Seating,
        timeout: Timeout,
        earlier: Sequence[Group],
    ) -> None:
        super().__init__(waits.ranks.clock)
        size = scenario.world_size
        self.waits = waits
        self.name = name
        self.scenario_name = scenario.name
        self.seating = seating
        self.layout, self.members, self.seat_of = seating.layout, seating.members, seating.seat_of
        self.first_number = sum(len(group.members) for group in earlier)
        """torch names groups by counting them."""
        self.local_id = len(earlier)
        self.on_close: Hook[[Ints]] = Hook()
        """These ranks' connections in this group have closed."""
        self.closed_at = uniform(size, NEVER)
        self.timeouts = [timeout]
        self.timeout_in_force = uniform(size, 0)
        self._timeout_ticks: Ints = np.array([ticks(timeout.value_s)])
        self.usable: Mask = np.zeros(size, np.bool_)
        """The ranks that have made the group and not destroyed it."""
        self._all_usable = False
        self._closing = Timer(self.clock, size, Phase.CLOSE, self.close_now)
        self._ranks = waits.ranks

    def index(self, rank: int) -> int:
        """A rank's place in its group."""
        return int(self.seat_of[rank]) % self.layout.size

    def number(self, rank: int) -> int:
        return self.first_number + int(self.seat_of[rank]) // self.layout.size

    def mask_of_rows(self, rows: Mask, members: Ints | None = None) -> Mask:
        """The ranks of some groups of the family, or of some rows of `members`."""
        ranks = np.zeros_like(self.usable)
        ranks[(self.members if members is None else members)[rows]] = True
        return ranks

    def timeout_of(self, rank: int) -> Timeout:
        return self.timeouts[int(self.timeout_in_force[rank])]

    def timeout_ticks(self, rank_of: Ints, seats: Ints | slice) -> int | Ints:
        if len(self.timeouts) == 1:
            return int(self._timeout_ticks[0])
        return self._timeout_ticks[self.timeout_in_force[rank_of[seats]]]

    @property
    def shortest_timeout(self) -> int:
        """Of those in force on any member."""
        return int(np.min(self.timeout_ticks(self.members, slice(None))))

    def timeout_setter(self, timeout: Timeout) -> Action:
        self.timeouts.append(timeout)
        self.timeout_in_force = writable(self.timeout_in_force)
        self._timeout_ticks = np.append(self._timeout_ticks, ticks(timeout.value_s))
        number = len(self.timeouts) - 1

        def set_timeout(ranks: Ints) -> Ints:
            self.timeout_in_force[ranks] = number
            return ranks

        return set_timeout

    def made(self, ranks: Ints) -> Ints:
        self.usable[ranks] = True
        self._all_usable = bool(self.usable.all())
        return ranks

    def require(self, ranks: Ints) -> Ints:
        """A rank that skipped making the group, or has destroyed it, raises when it uses it."""
        if self._all_usable:
            return ranks
        usable = self.usable[ranks]
        if not usable.all():
            text = self._ranks.journal.message("unknown_group" if self.name else "not_initialised")
            self._ranks.throw(ranks[~usable], Trouble("setup_error", text, own=True))
        return ranks[usable]

    def destroy(self, ranks: Ints) -> Ints:
        self.usable[ranks] = self._all_usable = False
        self.close(ranks)
        return ranks

    def close(self, ranks: Ints) -> None:
        """Closes the ranks' connections in this group, as the instant ends."""
        self._closing.set(ranks, self.clock.now)

    def close_now(self, ranks: Ints) -> None:
        ranks = ranks[self.closed_at[ranks] == NEVER]
        if not ranks.size:
            return
        self.closed_at = writable(self.closed_at)
        self.closed_at[ranks] = self.clock.now
        self.waits.reach.disturbed = True
        self.on_close(ranks)

    def unreachable(self, members: Ints) -> Mask:
        return self.waits.reach.unreachable(members) | (self.closed_at[members] < NEVER)
