"""ProcessGroupNCCL, on the main thread: building communicators and connecting their links."""

from collections.abc import Callable, Hashable
from functools import cached_property

from hangsim.scenarios import Settings
from hangsim.scenarios.pytorch.algorithms import MOST_TUNED_HOSTS, over_sockets
from hangsim.scenarios.steps import Collective, MonitoredBarrier, Rooted, Transfer

from ...cluster import routes
from ...cluster.timing import nccl_cost, payload_bytes
from ...processes.messages import Trouble
from ...processes.shm import SharedMemory
from ...time.arrays import Action, Ints, everyone
from ..backend import Backend
from ..gate import Gate
from ..gloo.backend import connect_full_mesh
from ..gloo.context import Context
from ..gloo.rounds import Dissemination
from ..group import Group
from ..store import Store
from ..streams import Streams
from .communicator import Communicator
from .construction import Construction, blocking_gate, call_failed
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
        has_gloo = self._settings.gloo_beside_nccl or self._settings.debug_detail
        mesh = connect_full_mesh(self.group, self._store) if has_gloo else []
        # torch makes a group's backends first, and only then connects NCCL's or wraps it.
        eager = self._eager_creation() if self._eager else []
        return mesh + eager if self._settings.gloo_beside_nccl else eager + mesh

    def collective(self, step: Collective | Rooted) -> list[Action]:
        group = self.group
        if step.op == "barrier" and self._settings.barrier_on_gloo:
            return self._side_group.call(step, group.seat_of, step.op, Dissemination())
        build = [] if self._eager else self._construction.actions(group.seat_of)
        op, forced = _runs_as(step), self._settings.nccl.forced_algorithms
        if op in forced and forced[op] is None and not step.algorithm and group.layout.size > 1:
            return [*build, self._no_algorithm(op)]
        algorithm = step.algorithm or forced.get(op) or self._tuned(step)
        cost = nccl_cost(self._network, group.members, step, algorithm)
        route, links = self._route(step, cost.algorithm)
        links = "pat" if algorithm == "pat" else links
        made_at_init = links in ("ring", "tree", "pat") and not self._settings.nccl.runtime_connect
        connection = None if made_at_init else self._connection(links, group.members, route)
        return build + self._communicator.call(step, group.seat_of, route, cost, connection)

    def transfer(self, step: Transfer, *, is_batched: bool = False) -> list[Action]:
        build, seating = [], self.group.seating
        if is_batched:
            build = [] if self._eager else self._construction.actions(self.group.seat_of)
        elif not (self._eager and self._settings.facts.eager_p2p_shares_communicator):
            build = self._pair_construction.actions(seating.pair_seats(step, in_couples=True))
        return build + self._pair_communicator.call(
            step,
            seating.pair_seats(step),
            routes.Chain(0),
            nccl_cost(self._network, seating.pairs, step, None),
            self._connection("transfer", seating.pairs, routes.Ring()),
        )

    def monitored_barrier(self, step: MonitoredBarrier) -> list[Action]:
        return self._side_group.roll_call(step, self._settings.monitored_barrier(step.timeout))

    def _eager_creation(self) -> list[Action]:
        if self.group.name is None:
            return self._construction.actions(self.group.seat_of)
        # A subgroup splits from the default group's communicator, and non-members take part.
        world = self.group.waits.ranks.all
        split = blocking_gate(self.group, self._settings, world[None], everyone)
        return [split.entrance(world), *self._construction.allocation(self.group.seat_of)]

    def _route(self, step: Collective | Rooted, algorithm: str) -> tuple[routes.Route, Hashable]:
        """The path of the data, and a name for the links that have to be connected for it."""
        layout = self.group.layout
        root = layout.index(step.root) if isinstance(step, Rooted) else 0
        match step.op:
            case "broadcast" | "reduce":
                return routes.Chain((root + (step.op == "reduce")) % layout.size), algorithm
            case "gather" | "scatter":
                star = routes.Star(root, inward=step.op == "gather")
                # An all_to_all has connected every pair, both ways.
                return star, "all_to_all" if "all_to_all" in self._connections else star
            case "all_to_all":
                return routes.Mesh(), step.op
            case _ if algorithm == "tree":
                return routes.Tree(self._network.hosts(self.group.members[0])), algorithm
        return routes.Ring(), algorithm

    def _tuned(self, step: Collective | Rooted) -> str | None:
        """NCCL's own choice, where that was measured. Elsewhere it follows from the cost."""
        members = self.group.members
        if members.shape[1] > MOST_TUNED_HOSTS or not self._network.has_only_sockets(members):
            return None
        return over_sockets(_runs_as(step), payload_bytes(step), members.shape[1])

    def _no_algorithm(self, op: str) -> Action:
        ranks = self.group.waits.ranks
        function, asked = op.title().replace("_", ""), self._settings.stack.env["NCCL_ALGO"]
        warning = ranks.journal.message("no_algorithm", function=function, algorithm=asked)
        error = Trouble("setup_error", call_failed(self.group, "invalid_usage", warning), own=True)
        return lambda cohort: ranks.throw(cohort, error)

    def _connection(self, links: Hashable, members: Ints, route: routes.Route) -> Gate:
        """Each member connects to its peers in turn, so one that is missing holds up them all."""
        if links not in self._connections:
            gate = blocking_gate(self.group, self._settings, members, everyone, route)
            gate.charged_to = self.group.timeout_of
            self._connections[links] = gate
        return self._connections[links]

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
        pairs = self.group.seating.couples
        return self._construct(
            pairs, lambda row: ":".join(map(str, map(self.group.index, pairs[row])))
        )

    @cached_property
    def _communicator(self) -> Communicator:
        return self._communicator_of(self.group.members)

    @cached_property
    def _pair_communicator(self) -> Communicator:
        return self._communicator_of(self.group.seating.pairs)

    @cached_property
    def _side_group(self) -> Context:
        return self.open(Context(self.group, self.group.members, self._streams))


def _runs_as(step: Collective | Rooted) -> str:
    return "all_reduce" if step.op == "barrier" else step.op
