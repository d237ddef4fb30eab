"""The calls to torch.distributed that one process made, and the groups that it made them in."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..protocol.record import NO_GROUP, RingSlot, State, read_ring
from .stacks import Frame, frames


@dataclass(frozen=True)
class RecordedGroup:
    """A process group, or those who must meet in an init or a new_group, as one member saw it."""

    key: str
    name: str | None
    members: list[int]
    backend: str
    #: Each value that the timeout has had, and from when.
    timeouts: list[tuple[float, float]]
    #: The number that this process had when it made the group.
    own: int

    def timeout_s(self, at: float) -> float:
        return next(value for since, value in reversed(self.timeouts) if since <= at)


@dataclass(frozen=True)
class RecordedCall:
    """A collective, a transfer, a call to the store or a span of work, and how far it came."""

    number: int
    op: str
    #: The scenario step that made it, or nothing.
    label: str
    #: The key, for a call to the store.
    key: str
    group: RecordedGroup | None
    sequence: int
    #: The root or the peer, as a global rank.
    peer: int | None
    size_bytes: int
    state: State
    began: float
    ended: float | None

    @property
    def is_collective(self) -> bool:
        """Sends and receives count; init and new_group do not."""
        return self.group is not None and bool(self.group.backend)

    def is_open(self, at: float) -> bool:
        """One that has failed stays open: its rank never got what it waited for."""
        is_over = self.state == State.DONE and self.ended is not None and self.ended <= at
        return self.began <= at and not is_over


@dataclass
class CallHistory:
    """What a Flight Recorder dump would hold for the process. Each part is keyed by its numbers."""

    calls: dict[int, RecordedCall] = field(default_factory=dict)
    groups: dict[int, RecordedGroup] = field(default_factory=dict)
    #: The timeouts that single calls were given.
    limits: dict[int, float] = field(default_factory=dict)
    #: Where each call was made. Only `record` asks for that.
    sites: dict[int, list[Frame]] = field(default_factory=dict)
    _names: dict[int, str] = field(default_factory=dict)

    def take(self, event: str, time: float, fields: dict[str, Any], rank: int) -> None:
        match event:
            case "name":
                self._names[fields["number"]] = fields["name"]
            case "group":
                timeouts = [(0.0, fields.get("timeout_s", 0.0))]
                backend = fields.get("backend", "")
                own = fields.get("own", rank)
                self.groups[fields["number"]] = RecordedGroup(
                    fields["key"], fields["name"], fields["members"], backend, timeouts, own
                )
            case "timeout":
                self.groups[fields["group"]].timeouts.append((time, fields["timeout_s"]))
            case "site":
                stack = fields["stack"]
                known = self.sites.get(fields["first"], [])
                self.sites[fields["call"]] = frames(stack) if stack else known
            case "limit":
                self.limits[fields["call"]] = fields["timeout_s"]

    def read(self, ring: Path) -> None:
        """Adds what the ring holds now to what it held at earlier readings."""
        for entry in read_ring(ring):
            known = self.calls.get(entry.number)
            if known and known.state == entry.state:
                continue
            # The ring may be ahead of the journal, which says what its numbers stand for.
            has_group = entry.group == NO_GROUP or entry.group in self.groups
            if has_group and entry.op in self._names and entry.label in self._names:
                self.calls[entry.number] = self._call(entry)

    def forget_after(self, cutoff: float) -> None:
        self.calls = {n: call for n, call in sorted(self.calls.items()) if call.began <= cutoff}

    def _call(self, entry: RingSlot) -> RecordedCall:
        group = self.groups.get(entry.group)
        label, _, key = self._names[entry.label].partition("\t")
        has_peer = group is not None and 0 <= entry.peer < len(group.members)
        return RecordedCall(
            entry.number,
            self._names[entry.op],
            label,
            key,
            group,
            entry.sequence,
            group.members[entry.peer] if group and has_peer else None,
            entry.size_bytes,
            State(entry.state),
            entry.began,
            entry.ended or None,
        )
