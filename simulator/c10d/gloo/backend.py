"""ProcessGroupGloo: every pair connects at once, and each op has its algorithm."""

from functools import cached_property

from hangsim.scenarios import Settings
from hangsim.scenarios.steps import Collective, MonitoredBarrier, Rooted, Transfer

from ...processes.messages import Trouble
from ...time.arrays import Action, Ints, Mask, any_in_row, by_rank, everyone, joined
from ..backend import Backend
from ..gate import Gate, Refusal
from ..group import Group
from ..store import Store, StoreGate
from ..streams import Streams
from . import rounds
from .context import Context, Pairs
from .rounds import Algorithm


class GlooBackend(Backend):
    """ProcessGroupGloo."""

    def __init__(self, group: Group, settings: Settings, store: Store, streams: Streams) -> None:
        super().__init__(group)
        self._settings = settings
        self._store = store
        self._streams = streams

    def creation(self) -> list[Action]:
        return connect_full_mesh(self.group, self._store)

    def collective(self, step: Collective | Rooted) -> list[Action]:
        root = self.group.layout.index(step.root) if isinstance(step, Rooted) else 0
        algorithms: dict[str, Algorithm] = {
            "all_gather": rounds.RingRounds(upstream=-1),
            "all_to_all": rounds.MeshRounds(),
            "barrier": rounds.Dissemination(),
            "broadcast": rounds.Binomial(root),
            "gather": rounds.StarRounds(root, inward=True),
            "scatter": rounds.StarRounds(root, inward=False),
        }
        algorithm = algorithms.get(step.op, rounds.RingRounds(upstream=1))
        return self._context.call(step, self.group.seat_of, (step.op, root), algorithm)

    def transfer(self, step: Transfer, *, is_batched: bool = False) -> list[Action]:
        seat_of = self.group.seating.pair_seats(step)
        return self._pairs.call(step, seat_of, "transfer", rounds.StarRounds(0, inward=False))

    def monitored_barrier(self, step: MonitoredBarrier) -> list[Action]:
        return self._context.roll_call(step, self._settings.monitored_barrier(step.timeout))

    @cached_property
    def _context(self) -> Context:
        return self.open(Context(self.group, self.group.members, self._streams))

    @cached_property
    def _pairs(self) -> Context:
        return self.open(Pairs(self.group, self.group.seating.pairs, self._streams))


def connect_full_mesh(group: Group, store: Store) -> list[Action]:
    """Members publish their addresses in the store, read everyone else's, and connect."""
    ranks, network, timeout = group.waits.ranks, group.waits.reach.network, group.timeouts[0]
    text = ranks.journal.message("gloo_refused", host=network.host(0), port=network.port(0))
    refused = Trouble("network_error", text)

    def expired(gate: Gate, seats: Ints) -> Trouble:
        missing = gate.there().argmin(axis=1)[seats // group.layout.size]
        peer = by_rank(gate.rank_of[seats], missing)
        text = store.expiry(lambda rank: f"{group.number(rank)}//cpu//0/{peer(rank)}", timeout)
        return Trouble("store_timeout", text, timeout)

    gate = StoreGate(
        store,
        group.members,
        everyone,
        group=group.name,
        what="address",
        timeout=timeout,
        on_timeout=expired,
        refusal=Refusal(0.0, refused),
    )
    mesh = gate.entrance(group.seat_of)

    def readers() -> Mask:
        return group.mask_of_rows(any_in_row(gate.arrived) & (group.layout.size > 1))

    has_old = store.old_readers(f"addresses of {group.name}", readers)

    def dial_old_addresses(cohort: Ints) -> Ints:
        store.has_misled |= bool(has_old[cohort].any())
        ranks.throw(cohort[has_old[cohort]], refused)
        return cohort[~has_old[cohort]]

    def members_only(cohort: Ints) -> Ints:
        is_member = group.seat_of[cohort] >= 0
        return joined(cohort[~is_member], mesh(cohort[is_member]))

    connect = mesh if group.members.size == len(group.seat_of) else members_only
    return [dial_old_addresses, connect] if has_old.any() else [connect]
