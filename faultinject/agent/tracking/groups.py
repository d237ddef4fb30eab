"""The process groups that a rank is in."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

from ...protocol.record import JournalWriter, group_name
from .identity import Identity


@dataclass
class TrackedGroup:
    """A set of ranks whose calls are matched by their order."""

    number: int
    #: That of its timeout.
    name: str
    members: list[int]
    backend: str = ""
    timeout_s: float = 0
    sequences: dict[Any, int] = field(default_factory=dict)

    def advance(self, lane: Any = None) -> int:
        """The next sequence number: of the collectives, or of one direction of one pair."""
        self.sequences[lane] = sequence = self.sequences.get(lane, 0) + 1
        return sequence


class GroupTable(dict[Any, TrackedGroup]):
    """c10d's `_world`, as the agent sees it: the living groups, by torch's ProcessGroup object.

    It is a dict because every collective looks its group up, and that must stay cheap.
    """

    def __init__(self, journal: JournalWriter, identity: Identity) -> None:
        super().__init__()
        #: The group that the scenario step being played names.
        self.step_group: str | None = None
        #: That of the default group's store, if it is a TCPStore.
        self.store_port: int | None = None
        self._journal = journal
        self._identity = identity
        self._numbers = itertools.count()

    def introduce(self, key: str, members: list[int], **details: Any) -> TrackedGroup:
        """Records a group. Its key is the same on every member."""
        group = TrackedGroup(next(self._numbers), group_name(members, key), members, **details)
        details |= {"name": self.step_group, "own": self._identity.number}
        self._journal.write("group", number=group.number, key=key, members=members, **details)
        return group
