"""ProcessGroupNCCL, on the main thread: building communicators and connecting their links."""

from collections.abc import Callable, Hashable
from functools import cached_property

import numpy as np

from hangsim.scenarios import Settings
from hangsim.scenarios.steps import Collective, MonitoredBarrier, Rooted, Transfer

from ...cluster import routes
from ...cluster.timing import Cost, nccl_cost
from ...processes.shm import SharedMemory
from ...time.arrays import Action, Ints, everyone
from ..backend import Backend
from ..gate import Gate, Rule, star
from ..gloo.context import Context
from ..group import Group, pair_table
from ..store import Store
from ..streams import Streams
from .communicator import Communicator
from .construction import Construction, blocking_gate
from .watchdog import Watchdog


class NcclBackend(Backend):
    """ProcessGroupNCCL. It builds a communicator at its first use, unless init is eager."""

    def __init__(
        self,
        group: Group,
        settings: Settings,
        store: Store,
        streams: Streams,
        watchdog: Watchdog,
        shm: SharedMemory,
    ) -> None:
        super().__init__(group)
        self._settings = settings
        self._store = store
        self._streams = streams
        self._watchdog = watchdog
        self._shm = shm
        self._network = group.waits.reach.network
        self._eager = settings.stack.eager_init
        self._connections: dict[Hashable, Gate] = {}
        group.on_close.add(lambda ranks: shm.free(ranks, group.name))

    def creation(self) -> list[Action]:
        if not self._eager:
            return []
        if self.group.name is None:
            return self._construction.actions(self.group.seat_of)
        # A subgroup splits from the default group's communicator, and non-members take part.
        world = self.group.waits.ranks.all
        split = blocking_gate(self.group, self._settings, world[None], everyone)
        return [split.entrance(world), *self._construction.allocation(self.group.seat_of)]

    def collective(self, step: Collective | Rooted) -> list[Action]:
        root = self.group.layout.index(step.root) if isinstance(step, Rooted) else 0
        cost = self._cost(self.group.members, step)
        route: routes.Route
        links: Hashable = cost.algorithm
        rule: Rule = everyone
        match step.op:
            case "broadcast" | "reduce":
                route = routes.Chain((root + (step.op == "reduce")) % self.group.layout.size)
            case "gather" | "scatter":
                route = routes.Star(root, inward=step.op == "gather")
                links, rule = route, star(root)
            case "all_to_all":
                route, links = routes.Mesh(), step.op
            case _ if cost.algorithm == "tree":
                route = routes.Tree(self._network.node[self.group.members[0]])
            case _:
                route = routes.Ring()
        made_at_init = links in ("ring", "tree") and not self._settings.nccl.runtime_connect
        connection = (
            None if made_at_init else self._connection(links, self.group.members, rule, route)
        )
        build = [] if self._eager else self._construction.actions(self.group.seat_of)
        return build + self._communicator.call(step, self.group.seat_of, route, cost, connection)

    def transfer(self, step: Transfer) -> list[Action]:
        build = []
        if not (self._eager and self._settings.facts.eager_p2p_shares_communicator):
            pairs = self._pair_construction
            build = pairs.actions(self.group.pair_seats(step, pairs.members, ordered=False))
        return build + self._pair_communicator.call(
            step,
            self.group.pair_seats(step, self.group.pairs),
            routes.Chain(0),
            self._cost(self.group.pairs, step),
            self._connection("transfer", self.group.pairs, everyone, routes.Ring()),
        )

    def monitored_barrier(self, step: MonitoredBarrier) -> list[Action]:
        return self._side_group.roll_call(step, self._settings.monitored_barrier(step.timeout))

    def _connection(self, links: Hashable, members: Ints, rule: Rule, route: routes.Route) -> Gate:
        if links not in self._connections:
            self._connections[links] = blocking_gate(
                self.group, self._settings, members, rule, route
            )
            self._connections[links].charged_to = self.group.timeout_of
        return self._connections[links]

    def _cost(self, members: Ints, step: Collective | Rooted | Transfer) -> Cost:
        return nccl_cost(
            self._network, members, step, self._settings.nccl.forced_algorithms.get("all_reduce")
        )

    def _construct(self, members: Ints, key_of_row: Callable[[int], str]) -> Construction:
        return Construction(self.group, members, key_of_row, self._settings, self._store, self._shm)

    def _communicator_of(self, members: Ints) -> Communicator:
        retry_s = self._settings.nccl.ib_retry_s
        return self.open(Communicator(self.group, members, self._streams, self._watchdog, retry_s))

    @cached_property
    def _construction(self) -> Construction:
        return self._construct(self.group.members, lambda row: "0")

    @cached_property
    def _pair_construction(self) -> Construction:
        """A lone send or recv builds a communicator of two, and the lower rank gives its id."""
        pairs = pair_table(np.sort(self.group.pairs, axis=1), len(self.group.seat_of))
        return self._construct(
            pairs, lambda row: ":".join(map(str, map(self.group.index, pairs[row])))
        )

    @cached_property
    def _communicator(self) -> Communicator:
        return self._communicator_of(self.group.members)

    @cached_property
    def _pair_communicator(self) -> Communicator:
        return self._communicator_of(self.group.pairs)

    @cached_property
    def _side_group(self) -> Context:
        return self.open(Context(self.group, self.group.members, self._streams))
