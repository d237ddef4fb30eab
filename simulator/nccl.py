"""ProcessGroupNCCL, on the main thread: building communicators and connecting their links."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property

import numpy as np

from hangsim.scenarios.steps import Collective, MonitoredBarrier, Rooted, Transfer

from . import rounds, routes
from .arrays import Action, Ints, by_rank, joined
from .communicator import Communicator
from .gate import Gate, Refusal, Rule, after_first, everyone, star
from .gloo import Context
from .group import Group, pair_table
from .journal import Error, Message
from .store import StoreGate
from .timing import nccl_cost

_SHM_TRANSPORT_BYTES = 9_637_888
_SHM_CHANNELS = 2
_IN_BOOTSTRAP = "NCCL waits without limit while it builds a communicator, before any work is queued"
_IN_CONNECT = "NCCL connects links at their first use, where the watchdog does not look"


class NcclGroup(Group):
    @property
    def _eager(self) -> bool:
        return self.job.scenario.stack.eager_init

    def creation(self) -> list[Action]:
        if not self._eager:
            return []
        if self.name is None:
            return self._construction.actions(self.seat_of)
        # A subgroup splits from the default group's communicator, and non-members take part.
        world = self.job.ranks.all
        split = self.blocking_gate(world[None], everyone)
        return [split.entrance(world), *self._construction.allocation(self.seat_of)]

    def collective(self, step: Collective | Rooted) -> list[Action]:
        root = self.layout.index(step.root) if isinstance(step, Rooted) else 0
        cost = nccl_cost(self.job, self.members, step)
        route: routes.Route
        links: Hashable = cost.algorithm
        rule: Rule = everyone
        match step.op:
            case "broadcast" | "reduce":
                route = routes.Chain((root + (step.op == "reduce")) % self.layout.size)
            case "gather" | "scatter":
                route = routes.Star(root, inward=step.op == "gather")
                links, rule = route, star(root)
            case "all_to_all":
                route, links = routes.Mesh(), step.op
            case _ if cost.algorithm == "tree":
                route = routes.Tree(self.job.network.node[self.members[0]])
            case _:
                route = routes.Ring()
        made_at_init = links in ("ring", "tree") and not self.job.settings.nccl.runtime_connect
        connection = None if made_at_init else self._connection(links, self.members, rule, route)
        build = [] if self._eager else self._construction.actions(self.seat_of)
        return build + self._communicator.call(step, self.seat_of, route, cost, connection)

    def transfer(self, step: Transfer) -> list[Action]:
        build = []
        if not (self._eager and self.job.settings.facts.eager_p2p_shares_communicator):
            pairs = self._pair_construction
            build = pairs.actions(self.pair_seats(step, pairs.members, ordered=False))
        return build + self._pair_communicator.call(
            step,
            self.pair_seats(step, self.pairs),
            routes.Chain(0),
            nccl_cost(self.job, self.pairs, step),
            self._connection("transfer", self.pairs, everyone, routes.Ring()),
        )

    def monitored_barrier(self, step: MonitoredBarrier) -> list[Action]:
        return self._side_group.call(step, self.seat_of, step.op, rounds.RollCall())

    def _connection(self, links: Hashable, members: Ints, rule: Rule, route: routes.Route) -> Gate:
        if links not in self._connections:
            self._connections[links] = self.blocking_gate(members, rule, route)
            self._connections[links].charged_to = self.timeout_of
        return self._connections[links]

    def blocking_gate(self, members: Ints, rule: Rule, route: routes.Route | None = None) -> Gate:
        """A wait inside a call to NCCL. Only a non-blocking communicator puts a limit on it."""
        job, timeout = self.job, self.job.settings.nccl.nonblocking
        source = "ProcessGroupNCCL.cpp:3780"
        address = f"{job.network.host(0)}<{job.network.port(0)}>"
        warning = job.message("socket_refused", address=address)
        error = job.message("remote_error", warning=warning)
        refused = Error("peer_lost", job.message("call_failed", source=source, error=error))
        expired = Error(
            "collective_timeout", job.message("nonblocking_timeout", source=source), timeout
        )
        return Gate(
            job,
            members,
            rule,
            group=self.name,
            timeout=timeout,
            on_timeout=lambda gate, seats: expired,
            unguarded=_IN_CONNECT if route else _IN_BOOTSTRAP,
            refusal=Refusal(job.settings.facts.bootstrap_retry_s, refused, route),
        )

    @cached_property
    def _connections(self) -> dict[Hashable, Gate]:
        return {}

    @cached_property
    def _construction(self) -> _Construction:
        return _Construction(self, self.members, lambda row: "0")

    @cached_property
    def _pair_construction(self) -> _Construction:
        """A lone send or recv builds a communicator of two, and the lower rank gives its id."""
        pairs = pair_table(np.sort(self.pairs, axis=1), len(self.seat_of))
        return _Construction(
            self, pairs, lambda row: ":".join(map(str, map(self.index, pairs[row])))
        )

    @cached_property
    def _communicator(self) -> Communicator:
        return Communicator(self, self.members)

    @cached_property
    def _pair_communicator(self) -> Communicator:
        return Communicator(self, self.pairs)

    @cached_property
    def _side_group(self) -> Context:
        return Context(self, self.members)


class _Construction:
    """Building one communicator for each row of `members`: the id, the bootstrap, the memory."""

    def __init__(self, group: NcclGroup, members: Ints, key_of_row: Callable[[int], str]) -> None:
        self.members = members
        self._group = group
        self._job = group.job
        self._key_of_row = key_of_row

    def actions(self, seat_of: Ints) -> list[Action]:
        fetch_id, bootstrap = self._id.entrance(seat_of), self._bootstrap.entrance(seat_of)
        return [fetch_id, bootstrap, *self.allocation(seat_of)]

    def allocation(self, seat_of: Ints) -> list[Action]:
        """Each member makes its segments, and then waits for those that could not."""
        job = self._job
        if not job.shm.is_limited:
            return []
        sizes = [job.settings.facts.shm_pool_bytes]
        nodes = job.network.node[self.members]
        has_local_peers = bool((nodes[:, 1:] == nodes[:, :-1]).any())
        if job.scenario.cluster.intra_node == "shm" and has_local_peers:
            # With runtime connection comes cuMem, which keeps these buffers out of /dev/shm.
            sizes += (
                [] if job.settings.nccl.runtime_connect else [_SHM_TRANSPORT_BYTES] * _SHM_CHANNELS
            )
        done = self._allocations_done

        def newcomers_only(action: Action) -> Action:
            def filtered(ranks: Ints) -> Ints:
                seats = seat_of[ranks]
                new = (seats >= 0) & ~done.arrived.ravel()[seats]
                return joined(ranks[~new], action(ranks[new])) if new.any() else ranks

            return filtered

        actions = [job.shm.reservation(self._group.name, size) for size in sizes]
        return [newcomers_only(action) for action in (*actions, done.entrance(seat_of))]

    @cached_property
    def _id(self) -> Gate:
        """The first member publishes the id; the rest wait for it, under the store's timeout."""
        store = self._job.store

        def key(gate: Gate, seats: Ints) -> Callable[[int], str]:
            row = by_rank(gate.rank_of[seats], seats // self.members.shape[1])
            return lambda rank: self._key_of_row(row(rank))

        def wrap(gate: Gate, seats: Ints, error: Message) -> Message:
            rank = self._group.index
            return self._job.message("id_fetch", rank=rank, key=key(gate, seats), error=error)

        def expired(gate: Gate, seats: Ints) -> Error:
            name, number = key(gate, seats), self._group.number
            error = store.expiry(lambda rank: f"{number(rank)}//cuda//{name(rank)}", store.timeout)
            return Error("store_timeout", wrap(gate, seats, error), store.timeout)

        return StoreGate(
            self._job,
            self.members,
            after_first,
            wrap,
            group=self._group.name,
            what="NCCL id",
            timeout=store.timeout,
            on_timeout=expired,
        )

    @cached_property
    def _bootstrap(self) -> Gate:
        return self._group.blocking_gate(self.members, everyone)

    @cached_property
    def _allocations_done(self) -> Gate:
        return self._group.blocking_gate(self.members, everyone)
