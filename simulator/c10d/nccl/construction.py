"""Building a communicator, which holds the main thread where the watchdog does not look."""

from collections.abc import Callable
from functools import cached_property, partial

from hangsim.diagnosis.reasons import reason
from hangsim.scenarios import Settings, Symptom
from hangsim.scenarios.pytorch.restarts import HEAD_START_S

from ...cluster.routes import Route
from ...processes.messages import Message, Trouble
from ...processes.shm import SharedMemory
from ...time.arrays import Action, Ints, Mask, by_rank, constant, everyone, joined
from ...time.clock import ticks
from ..gate import Gate, Refusal, Rule, after_first
from ..group import Group
from ..store import Store, StoreGate

_SHM_TRANSPORT_BYTES = 9_637_888
_SHM_CHANNELS = 2
_SOURCE = "ProcessGroupNCCL.cpp:3780"


def call_failed(group: Group, kind: str, warning: Message) -> Message:
    """What a call to NCCL raises. `kind` is the format of NCCL's result code."""
    message = group.waits.ranks.journal.message
    return message("call_failed", source=_SOURCE, error=message(kind, warning=warning))


def _refusal(group: Group, settings: Settings, route: Route | None = None) -> Refusal:
    network = group.waits.reach.network
    address = f"{network.host(0)}<{network.port(0)}>"
    warning = group.waits.ranks.journal.message("socket_refused", address=address)
    result = settings.facts.refusal_result
    symptom: Symptom = "peer_lost" if result == "remote_error" else "network_error"
    refused = Trouble(symptom, call_failed(group, result, warning))
    return Refusal(settings.facts.bootstrap_retry_s, refused, route)


def blocking_gate(
    group: Group, settings: Settings, members: Ints, rule: Rule, route: Route | None = None
) -> Gate:
    """A wait inside a call to NCCL. Only a non-blocking communicator puts a limit on it."""
    message, timeout = group.waits.ranks.journal.message, settings.nccl.nonblocking
    expired = Trouble("collective_timeout", message("nonblocking_timeout", source=_SOURCE), timeout)
    return Gate(
        group.waits,
        members,
        rule,
        group=group.name,
        timeout=timeout,
        on_timeout=lambda gate, seats: expired,
        unguarded=reason("connecting_links" if route else "building_communicator"),
        refusal=_refusal(group, settings, route),
    )


class Construction:
    """Building one communicator for each row of `members`: the id, the bootstrap, the memory."""

    def __init__(
        self,
        group: Group,
        members: Ints,
        key_of_row: Callable[[int], str],
        settings: Settings,
        store: Store,
        shm: SharedMemory,
    ) -> None:
        self.members = constant(members)
        self._group = group
        self._settings = settings
        self._store = store
        self._shm = shm
        self._key_of_row = key_of_row

    def actions(self, seat_of: Ints) -> list[Action]:
        fetch_id, bootstrap = self._id.entrance(seat_of), self._bootstrap.entrance(seat_of)
        old_id = [partial(self._take_old_id, seat_of)] if self._has_old_id.any() else []
        return [*old_id, fetch_id, bootstrap, *self.allocation(seat_of)]

    def allocation(self, seat_of: Ints) -> list[Action]:
        """Each member makes its segments, and then waits for those that could not."""
        network = self._group.waits.reach.network
        if not self._shm.is_limited:
            return []
        sizes = [self._settings.facts.shm_pool_bytes]
        nodes = network.node[self.members]
        has_local_peers = bool((nodes[:, 1:] == nodes[:, :-1]).any())
        over_shm = network.cluster.intra_node == "shm" and has_local_peers
        # With runtime connection comes cuMem, which keeps these buffers out of /dev/shm.
        if over_shm and not self._settings.nccl.runtime_connect:
            sizes += [_SHM_TRANSPORT_BYTES] * _SHM_CHANNELS
        done = self._allocations_done

        def newcomers_only(action: Action) -> Action:
            def filtered(ranks: Ints) -> Ints:
                seats = seat_of[ranks]
                new = (seats >= 0) & ~done.arrived.ravel()[seats]
                return joined(ranks[~new], action(ranks[new])) if new.any() else ranks

            return filtered

        actions = [self._shm.reservation(self._group.name, size) for size in sizes]
        return [newcomers_only(action) for action in (*actions, done.entrance(seat_of))]

    def _take_old_id(self, seat_of: Ints, cohort: Ints) -> Ints:
        """A member that asks before the first has replaced the id dials a process that is gone."""
        ranks, gate, prefix = self._group.waits.ranks, self._id, self._store.prefix
        seats = seat_of[cohort]
        first = seats - seats % self.members.shape[1]
        is_early = gate.since[first] <= ranks.clock.now - ticks(HEAD_START_S)
        replaced = (
            gate.arrived.ravel()[first] & is_early & (prefix[gate.rank_of[first]] == prefix[cohort])
        )
        asks = (seats != first) & ~gate.arrived.ravel()[seats]
        misled: Mask = self._has_old_id[cohort] & asks & ~replaced
        self._store.has_misled |= bool(misled.any())
        refusal = _refusal(self._group, self._settings)
        ranks.fail_soon(cohort[misled], refusal.error, after=ticks(refusal.after_s))
        return cohort[~misled]

    @cached_property
    def _has_old_id(self) -> Mask:
        def readers() -> Mask:
            return self._group.mask_of_rows(self._id.arrived[:, 0], self.members)

        whose = "group" if self.members is self._group.members else "pairs"
        return self._store.old_readers(f"NCCL id of the {whose} of {self._group.name}", readers)

    @cached_property
    def _id(self) -> Gate:
        """The first member publishes the id; the rest wait for it, under the store's timeout."""
        store, message = self._store, self._group.waits.ranks.journal.message

        def key(gate: Gate, seats: Ints) -> Callable[[int], str]:
            row = by_rank(gate.rank_of[seats], seats // self.members.shape[1])
            return lambda rank: self._key_of_row(row(rank))

        def wrap(gate: Gate, seats: Ints, error: Message) -> Message:
            rank = self._group.index
            return message("id_fetch", rank=rank, key=key(gate, seats), error=error)

        def expired(gate: Gate, seats: Ints) -> Trouble:
            name, number = key(gate, seats), self._group.number
            error = store.expiry(lambda rank: f"{number(rank)}//cuda//{name(rank)}", store.timeout)
            return Trouble("store_timeout", wrap(gate, seats, error), store.timeout)

        return StoreGate(
            store,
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
        return blocking_gate(self._group, self._settings, self.members, everyone)

    @cached_property
    def _allocations_done(self) -> Gate:
        return blocking_gate(self._group, self._settings, self.members, everyone)
