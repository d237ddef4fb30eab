"""A process group, or a family of them: its members, its timeout and its connections."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from hangsim.scenarios import Layout, Scenario, Timeout, walk
from hangsim.scenarios.steps import Transfer

from ..processes.messages import Trouble
from ..time.arrays import Action, Ints, Mask, constant, mask_of, unique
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
        timeout: Timeout,
        earlier: Sequence[Group],
    ) -> None:
        super().__init__(waits.ranks.clock)
        size = scenario.world_size
        self.waits = waits
        self.name = name
        self.scenario_name = scenario.name
        self.layout = scenario.layout(name)
        self.members = constant(member_table(self.layout, size))
        seat_of = np.full(size, -1)
        seat_of[self.members.ravel()] = np.arange(self.members.size)
        self.seat_of = constant(seat_of)
        self.first_number = sum(len(group.members) for group in earlier)
        """torch names groups by counting them."""
        self.local_id = len(earlier)
        self.on_close: Hook[[Mask]] = Hook()
        """These ranks' connections in this group have closed."""
        self.closed_at: Ints = np.full(size, NEVER)
        self.timeouts = [timeout]
        self.timeout_in_force: Ints = np.zeros(size, np.int64)
        self._timeout_ticks: Ints = np.array([ticks(timeout.value_s)])
        self.usable: Mask = np.zeros(size, np.bool_)
        """The ranks that have made the group and not destroyed it."""
        self._all_usable = False
        self._closing = Timer(self.clock, size, Phase.CLOSE, self.close_now)
        self._scenario = scenario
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

    def timeout_ticks(self, ranks: Ints) -> int | Ints:
        if len(self.timeouts) == 1:
            return int(self._timeout_ticks[0])
        return self._timeout_ticks[self.timeout_in_force[ranks]]

    @property
    def shortest_timeout(self) -> int:
        """Of those in force on any member."""
        return int(np.min(self.timeout_ticks(self.members)))

    def timeout_setter(self, timeout: Timeout) -> Action:
        self.timeouts.append(timeout)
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
        self.closed_at[ranks] = self.clock.now
        self.waits.reach.disturbed = True
        changed = np.zeros_like(self.usable)
        changed[ranks] = True
        self.on_close(changed)

    def unreachable(self, members: Ints) -> Mask:
        return self.waits.reach.unreachable(members) | (self.closed_at[members] < NEVER)

    @cached_property
    def pairs(self) -> Ints:
        """Every sender and receiver that the program's transfers on this group join, in order."""
        steps = (step for _, step in walk(self._scenario.program))
        ends = [self._ends(s) for s in steps if isinstance(s, Transfer) and s.group == self.name]
        return constant(pair_table(np.concatenate(ends), len(self.seat_of)))

    def pair_seats(self, step: Transfer, pairs: Ints, *, ordered: bool = True) -> Ints:
        """Each rank's seat for a transfer, in a table of pairs; -1 where it has no peer."""
        size = len(self.seat_of)
        ends = self._ends(step)
        own = ends[:, int(step.op == "recv")]
        ends = ends if ordered else np.sort(ends, axis=1)
        row = np.searchsorted(pairs @ [size, 1], ends @ [size, 1])
        seat_of = np.full(size, -1)
        seat_of[own] = 2 * row + (ends[:, 1] == own)
        return seat_of

    def peers(self, step: Transfer) -> Ints:
        """Each rank's peer in a transfer; -1 where it does not take part."""
        peer = np.full_like(self.seat_of, -1)
        if step.peer == "next":
            peer[self.members[:, :-1]] = self.members[:, 1:]
        elif step.peer == "previous":
            peer[self.members[:, 1:]] = self.members[:, :-1]
        else:
            peer[self.members] = self.members[:, self.layout.index(step.peer), None]
        return np.where(mask_of(self._scenario.ranks_of(step), len(peer)), peer, -1)

    def _ends(self, step: Transfer) -> Ints:
        peer = self.peers(step)
        own = np.flatnonzero(peer >= 0)
        return np.stack((own, peer[own]) if step.op == "send" else (peer[own], own), axis=1)


def member_table(layout: Layout, world_size: int) -> Ints:
    """A row of ranks for each group."""
    blocks = np.flatnonzero(mask_of(layout.ranks, world_size)).reshape(
        -1, layout.size, layout.stride
    )
    return blocks.transpose(0, 2, 1).reshape(-1, layout.size).copy()


def pair_table(ends: Ints, world_size: int) -> Ints:
    """The distinct rows of two ranks, in order."""
    return np.stack(np.divmod(unique(ends @ [world_size, 1]), world_size), axis=1)
