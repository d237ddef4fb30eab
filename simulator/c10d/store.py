"""The TCPStore: its host, its timeout, and the waits that go through it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np

from hangsim.diagnosis.reasons import reason
from hangsim.scenarios import Settings, Timeout

from ..processes.messages import Message, Text, Trouble
from ..time.arrays import Action, Ints, Mask, constant, distinct, everyone, uniform, writable
from ..time.clock import NEVER
from ..time.state import Part
from .gate import Gate, Rule, after_first
from .leftovers import Leftovers
from .waits import Edges, Waits

_PORT = 29500
_CONNECT_RETRIES = 1.7
"""A client's tries, with their random back-off, last 1.2 to 2.8 times its timeout."""


class Store(Part):
    """The default group's TCPStore. It lives in rank 0, or in the torchrun agent of node 0."""

    def __init__(
        self, waits: Waits, settings: Settings, counts: Ints, leftovers: Leftovers
    ) -> None:
        """`counts` is each rank's TORCHELASTIC_RESTART_COUNT."""
        super().__init__(waits.ranks.clock)
        size = waits.ranks.size
        self.waits = waits
        self.timeout = settings.store
        self.in_rank_0 = not settings.agent_hosts_store
        self.prefix = constant(counts * settings.restart.prefixes_keys)
        """Ranks see only the keys of those that have the same."""
        self.old_dump_signal_at = self.dump_signal_at = leftovers.dump_signal_at
        self.has_misled = False
        """Whether a rank has gone by what an earlier attempt left here."""
        self.gone = False
        self._facts = settings.facts
        self._outlives_ranks = settings.restart.keeps_store
        self._old_keys = leftovers.keys
        self._readers: dict[str, Callable[[], Mask]] = {}
        self._ranks = waits.ranks
        self._reach = waits.reach
        self._message = waits.ranks.journal.message
        self._lost: Mask = np.zeros(size, np.bool_)
        self._stalled_until = uniform(size, 0)
        self._unanswered_since = uniform(size, NEVER)
        waits.reach.on_change.add(self._note_silence)

    @property
    def lost(self) -> Mask:
        """The ranks that find the store gone."""
        return self._lost | self.gone

    @property
    def silent(self) -> Mask:
        """The ranks that get no answer. Not even their timeout ends that."""
        island = self._reach.network.island
        silent: Mask = self._is_stuck | (island != island[0])
        return silent

    def stuck_for(self, ranks: Ints, length: int) -> Mask:
        """For each rank, whether the store has been there, and has not answered, for so long."""
        return self._unanswered_since[ranks] <= self.clock.now - length

    def old_readers(self, key: str, readers: Callable[[], Mask]) -> Mask:
        """The ranks that find this key set by an earlier attempt.

        `readers` tells, at the end of this attempt, which ranks would find it set by this one.
        """
        self._readers[key] = readers
        found = np.zeros(self._ranks.size, np.bool_)
        for prefix in distinct(self.prefix) if self._old_keys else ():
            found |= self._old_keys.get((key, prefix), False) & (self.prefix == prefix)
        return constant(found)

    def leftovers(self) -> Leftovers:
        """What the next attempt will find."""
        if not self._outlives_ranks:
            return Leftovers()
        keys = dict(self._old_keys)
        for key, readers in self._readers.items():
            for prefix in distinct(self.prefix[self._ranks.launched]):
                keys[key, prefix] = keys.get((key, prefix), False) | readers()
        return Leftovers(keys, self.dump_signal_at)

    def close(self) -> None:
        self.gone = True
        self._reach.disturb(self._ranks.all[:0])

    def lose(self, ranks: Ints) -> None:
        self._lost[ranks] = True
        self._reach.disturb(ranks)

    def stall(self, ranks: Ints, until: int) -> None:
        self._stalled_until = writable(self._stalled_until)
        self._stalled_until[ranks] = np.maximum(self._stalled_until[ranks], until)
        self._reach.disturb(ranks, until)

    def join(self) -> list[Action]:
        """Clients wait for the host to listen, and a hosting rank for all of them."""
        world = self._ranks.all
        retries = _CONNECT_RETRIES if self._facts.store_connect_retries else 1
        listener = _Listener(
            self,
            what="store",
            timeout=self.timeout,
            wait_s=self.timeout.value_s * retries,
            on_timeout=lambda gate, seats: self.no_server(self.timeout),
        )
        if not self.in_rank_0:
            return [listener.entrance(world)]
        clients = Gate(
            self.waits,
            world[None],
            _host_waits,
            timeout=self.timeout,
            wait_s=math.floor(self.timeout.value_s) + 1,
            on_timeout=self._clients_missing,
        )
        return [listener.entrance(world), clients.entrance(world)]

    def barrier(self, number: int, timeout: Timeout) -> Action:
        """What init and new_group end with in torch 2.0, or under TORCH_DIST_INIT_BARRIER=1."""

        def expired(gate: Gate, seats: Ints) -> Trouble:
            text = self._message(
                "store_barrier",
                rank=lambda rank: rank,
                key=f"store_based_barrier_key:{number}",
                size=self._ranks.size,
                joined=int(gate.arrived.sum()),
                timeout=timedelta(seconds=timeout.value_s),
                error=self.expiry("store_based_barrier_key", timeout),
            )
            return Trouble("rendezvous_timeout", text, timeout)

        gate = StoreGate(self, self._ranks.all[None], everyone, timeout=timeout, on_timeout=expired)
        return gate.entrance(self._ranks.all)

    def edges(self, waiters: Ints, since: Ints, unguarded: str) -> Edges:
        """These ranks get no answer. They wait for its host, if that is a rank and is down."""
        host_is_down = self.gone or (self.in_rank_0 and self._ranks.frozen[0])
        host, row = np.zeros(int(host_is_down), np.int64), np.zeros_like(waiters)
        return Edges(waiters, row, since, host, host, rows=1, what="store", unguarded=unguarded)

    def expiry(self, key: str | Text, timeout: Timeout) -> Message:
        """What a `get` says when it times out."""
        own_keys = not self.in_rank_0 and self._facts.attempts_have_own_keys
        prefix = f"/worker/attempt_{self.prefix.max()}" if own_keys else ""
        return self._message(
            "store_timeout",
            timeout_ms=round(timeout.value_s * 1000),
            keys=lambda rank: f"{prefix}/default_pg/{key if isinstance(key, str) else key(rank)}",
        )

    def no_server(self, timeout: Timeout) -> Trouble:
        text = self._message(
            "no_server",
            timeout_s=round(timeout.value_s),
            timeout_ms=round(timeout.value_s * 1000),
            host=self._reach.network.host(0),
            port=_PORT,
        )
        return Trouble("rendezvous_timeout", text, timeout)

    @property
    def _is_stuck(self) -> Mask:
        now = self.clock.now
        return (self._stalled_until > now) | (self.in_rank_0 and self.clock.frozen_until[0] > now)

    def _note_silence(self, _: Mask) -> None:
        since = np.minimum(self._unanswered_since, self.clock.now)
        self._unanswered_since = np.where(self._is_stuck & ~self.lost, since, NEVER)

    def _clients_missing(self, gate: Gate, seats: Ints) -> Trouble | None:
        if not self._facts.store_host_gives_up:
            return None
        text = self._message(
            "clients_missing",
            seconds=math.floor(self.timeout.value_s) + 1,
            joined=int(gate.there().sum()),
            size=gate.arrived.size,
        )
        return Trouble("rendezvous_timeout", text, self.timeout)


class StoreGate(Gate):
    """A wait for keys that the members set. `wrap` words the store's errors as the caller does."""

    def __init__(
        self,
        store: Store,
        members: Ints,
        rule: Rule,
        wrap: Callable[[Gate, Ints, Message], Message] | None = None,
        **options: Any,
    ) -> None:
        if len(distinct(store.prefix)) > 1:
            prefix = store.prefix[members]
            if not (in_view := prefix == prefix[:, :1]).all():
                rule = partial(_within, in_view, rule)
        super().__init__(store.waits, members, rule, **options)
        self._store = store
        self._wrap = wrap
        self._overdue: Mask = np.zeros(members.size, np.bool_)

    def there(self) -> Mask:
        if not self._reach.disturbed:
            return self.arrived
        store = self._store
        return self.arrived & ~(self.waiting & (store.silent | store.lost)[self.members])

    def settle(self) -> None:
        if not self.waiting.any():
            return
        super().settle()
        store = self._store
        if self._reach.disturbed:
            due = store.lost[self.rank_of] | (self._overdue & ~store.silent[self.rank_of])
            due &= self.waiting.ravel() & self._ranks.running[self.rank_of]
            self._deadline.set(np.flatnonzero(due), self.clock.now)

    def edges(self, counted: Mask) -> Iterator[Edges]:
        yield from super().edges(counted)
        store = self._store
        cut_off = self.waiting & counted[self.members] & ~self.there()
        if cut_off.any():
            since = self.since[cut_off.ravel()]
            yield store.edges(self.members[cut_off], since, reason("silent_store"))

    def _expire(self, seats: Ints) -> None:
        store = self._store
        lost = store.lost[self.rank_of[seats]]
        if lost.any():
            text = self._ranks.journal.message("store_closed")
            text = self._wrap(self, seats[lost], text) if self._wrap else text
            self._ranks.throw(self.rank_of[seats[lost]], Trouble("store_lost", text))
        seats = seats[~lost]
        silent = store.silent[self.rank_of[seats]]
        self._overdue[seats[silent]] = True
        super()._expire(seats[~silent])


class _Listener(Gate):
    """A client's wait for the store's host to accept its connection."""

    def __init__(self, store: Store, **options: Any) -> None:
        rule: Rule = after_first if store.in_rank_0 else np.copy
        super().__init__(store.waits, store.waits.ranks.all[None], rule, **options)
        self._store = store

    def there(self) -> Mask:
        store = self._store
        return self.arrived & ~(store.lost | store.silent)

    def settle(self) -> None:
        listening = self.arrived[0, 0] or not self._store.in_rank_0
        if listening and self.waiting.any():
            self._release(np.flatnonzero(self.there() & self.waiting))

    def edges(self, counted: Mask) -> Iterator[Edges]:
        store = self._store
        awaited = np.zeros_like(self.waiting)
        awaited[0, 0] = store.gone or (
            store.in_rank_0 and (not self.arrived[0, 0] or self._ranks.frozen[0])
        )
        yield self.describe(self.waiting & counted, awaited)


def _within(in_view: Mask, rule: Rule, there: Mask) -> Mask:
    return rule(there & in_view)


def _host_waits(there: Mask) -> Mask:
    passing = there.copy()
    passing[:, 0] = there.all(axis=1)
    return passing
