"""A job's process groups as its dumps show them, and what can be found in one."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from hangsim.scenarios import RankSet, Symptom

from ..result import Evidence, Verdict
from .loading import Dump, DumpedCall


@dataclass(frozen=True)
class Divergence:
    """The first call that some ranks did not join or made differently, and who did so."""

    symptom: Symptom
    entry: DumpedCall
    """The call that most were in."""
    what: str
    verdict: Verdict


@dataclass(frozen=True, eq=False)
class DumpedGroup:
    """A process group, with the dumps of those of its members that left one."""

    name: str
    members: RankSet
    dumps: dict[int, Dump]
    is_listed: bool
    """Whether its members are known, and not just those that were seen in it."""

    def entries(self, rank: int) -> dict[int, DumpedCall]:
        return self.dumps[rank].collectives.get(self.name, {})

    @cached_property
    def transfers(self) -> dict[int, list[DumpedCall]]:
        return {
            rank: [each for each in dump.transfers if each.group == self.name]
            for rank, dump in self.dumps.items()
        }

    @cached_property
    def reached(self) -> dict[int, int]:
        """The last collective that each rank enqueued. 0 where no dump shows one."""
        counted = not any(self.transfers.values())
        return {
            rank: max([*self.entries(rank), dump.enqueued.get(self.name, 0) * counted])
            for rank, dump in self.dumps.items()
        }

    def peer(self, rank: int, transfer: DumpedCall) -> int | None:
        """The global rank at the other end."""
        if not (self.is_listed and transfer.ends) or max(transfer.ends) >= len(self._in_order):
            return None
        own, other = (self._in_order[end] for end in transfer.ends)
        return other if own == rank else None

    def evidence(self, rank: int, entry: DumpedCall, shows: str) -> Evidence:
        text = f"group {self.name}, {numbered(entry)}: {entry.signature}"
        if (peer := self.peer(rank, entry)) is not None:
            text += f" {'to' if entry.op == 'send' else 'from'} rank {peer}"
        text += f", called at {entry.place}" * bool(entry.place)
        return Evidence(file=self.dumps[rank].file, line=None, rank=rank, text=text, shows=shows)

    @cached_property
    def _in_order(self) -> list[int]:
        return list(self.members)


def numbered(entry: DumpedCall) -> str:
    return f"{'transfer' if entry.op in ('send', 'recv') else 'collective'} {entry.seq}"


def groups_of(dumps: list[Dump], world: RankSet) -> list[DumpedGroup]:
    """Groups that were split from one parent may share a name, so their members tell them apart."""
    by_rank = {dump.rank: dump for dump in dumps}
    users: dict[tuple[str, RankSet | None], list[int]] = defaultdict(list)
    for dump in dumps:
        for name in dict.fromkeys([*dump.collectives, *(each.group for each in dump.transfers)]):
            users[name, world if name == "0" else dump.members.get(name) or None].append(dump.rank)
    groups = []
    for (name, listed), ranks in users.items():
        members = (listed or RankSet()) | RankSet(ranks)
        own = {rank: by_rank[rank] for rank in members if rank in by_rank}
        groups.append(DumpedGroup(name, members, own, listed is not None))
    return groups
