"""Turns one rank's calls into steps of the scenario language, with the work between them."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from hangsim.scenarios import Family
from hangsim.scenarios.steps import ROOTED

from ..evidence.calls import RecordedCall, RecordedGroup
from ..evidence.ledger import TRANSFERS, Ledger, is_nccl
from ..evidence.process import Process
from ..evidence.stacks import Frame
from ..protocol.record import State
from .folding import StepShape
from .groups import Named, is_default
from .naming import before, caller_in, function_in, is_background_save

_CARRIES_NOTHING = ("barrier", "monitored_barrier")
_WITHOUT_GROUP = ("init", "new_group", "destroy", "checkpoint", "store_get", "store_set")
#: Results that C++ waits for are only collected at the next call, and stamped with its time.
_COLLECTED_LATE_S = 0.001
#: Saves that are further apart than this, with no call between them, are two checkpoints.
_BETWEEN_FILES_S = 1.0


class Deed(NamedTuple):
    """One rank's step, with the work before it."""

    shape: StepShape
    size_bytes: int
    work_s: float
    function: str | None
    #: The ranks that must have come to it too.
    needs: list[int]
    #: A checkpoint's own time, and the user's function that saves it.
    takes_s: float = 0.0
    caller: str | None = None
    #: The same for all calls from one place in the script.
    site: int = 0
    #: For a send or a recv: the group's key, the sender and the receiver.
    lane: tuple[str, int, int] | None = None
    is_on_gpu: bool = False
    #: NCCL holds up the first transfer from one rank to another until both have come.
    connects: bool = False


class DeedReader:
    """One rank. `keys` are those that some rank sets, and `uneven` groups' all_to_alls differ."""

    def __init__(
        self,
        process: Process,
        ledger: Ledger,
        groups: dict[str, Named],
        keys: set[str],
        uneven: set[str | None],
    ) -> None:
        self._process = process
        self._ledger = ledger
        self._groups = groups
        self._keys = keys
        self._uneven = uneven
        self._samples = deque(sorted(process.stacks))
        self._unmade = deque({each.name: each for each in groups.values()}.values())
        changes = (
            (since, value, group)
            for group in process.history.groups.values()
            for since, value in group.timeouts[1:]
        )
        self._changes = deque(sorted(changes, key=lambda change: change[0]))

    def deeds(self) -> list[Deed]:
        """Files that are saved one after another make one checkpoint."""
        deeds: list[Deed] = []
        for deed in self._each():
            if deed.shape.op == "checkpoint" and deeds and deeds[-1].shape.op == "checkpoint":
                first = deeds[-1]
                if first.caller == deed.caller and deed.work_s < _BETWEEN_FILES_S:
                    shape = first.shape._replace(files=first.shape.files + 1)
                    takes_s = first.takes_s + deed.work_s + deed.takes_s
                    deeds[-1] = first._replace(shape=shape, takes_s=takes_s)
                    continue
            deeds.append(deed)
        return deeds

    def _each(self) -> Iterator[Deed]:
        calls, background = self._in_order()
        free_since, work_s = self._process.life.started, 0.0
        for call, following in zip(calls, [*calls[1:], None], strict=False):
            # A distributed checkpoint makes calls of its own, which have come before it here.
            began = max(call.began, free_since)
            work_s += began - free_since
            function = self._function(call, free_since)
            free_since = max(free_since, self._over_at(call, following))
            for shape in (*self._timeouts_before(call), *self._shapes(call, following)):
                deed = self._deed(shape, call)._replace(work_s=work_s, function=function)
                if shape.op == "checkpoint":
                    deed = deed._replace(
                        shape=shape._replace(wait=call.number not in background),
                        takes_s=free_since - began,
                        caller=caller_in(self._site(call), self._process.python.folders),
                    )
                yield deed
                work_s = 0.0
            for queued in background.get(call.number, ()):
                for shape in self._shapes(queued, None):
                    is_call = shape.op == queued.op and queued.is_collective
                    yield self._deed(shape._replace(wait=not is_call), queued)
            if call.op == "destroy":
                return

    def _in_order(self) -> tuple[list[RecordedCall], dict[int, list[RecordedCall]]]:
        """The script's calls, and by each `async_save` those that its thread then made.

        That thread races with the script, so its calls go where every rank has them.
        """
        calls: list[RecordedCall] = []
        background: dict[int, list[RecordedCall]] = {}
        saves = [0]
        for call in self._process.calls.values():
            if call.state == State.FAILED or not (call.is_collective or call.op in _WITHOUT_GROUP):
                continue
            saves += [call.number] * (call.op == "checkpoint")
            if saves[-1] and is_background_save(self._site(call)):
                background.setdefault(saves[-1], []).append(call)
            elif calls and calls[-1].op == "checkpoint" and call.began < (calls[-1].ended or 0):
                calls.insert(-1, call)
            else:
                calls.append(call)
        return calls, background

    def _deed(self, shape: StepShape, call: RecordedCall) -> Deed:
        members = call.group.members if call.group else []
        deed = Deed(shape, 0, 0.0, None, members, site=hash(tuple(self._site(call))))
        if shape.op == "new_group":
            return deed._replace(needs=list(range(self._process.member.world_size)))
        if shape.op in TRANSFERS and call.group:
            own, peer = self._process.rank, self._peer(call, call.group)
            lane = (
                (call.group.key, own, peer) if shape.op == "send" else (call.group.key, peer, own)
            )
            deed = deed._replace(size_bytes=call.size_bytes, needs=[], lane=lane)
            return deed._replace(is_on_gpu=is_nccl(call), connects=_connects(call))
        if shape.op != call.op or not call.is_collective or call.op in _CARRIES_NOTHING:
            return deed
        sizes = (each.size_bytes for each in self._ledger.counterparts(call).values())
        return deed._replace(size_bytes=max(sizes))

    def _over_at(self, call: RecordedCall, following: RecordedCall | None) -> float:
        is_exact = call.ended and (
            not following or following.began - call.ended > _COLLECTED_LATE_S
        )
        if call.is_collective and call.op not in TRANSFERS and not is_exact:
            return max(each.began for each in self._ledger.counterparts(call).values())
        if call.op in TRANSFERS and self._is_overlapped(call, following):
            return self._let_go_at(call)
        return call.ended or call.began

    def _let_go_at(self, transfer: RecordedCall) -> float:
        if not _connects(transfer):
            return transfer.began
        other_end = replace(transfer, op=TRANSFERS[transfer.op], peer=self._process.rank)
        peers = self._ledger.counterparts(other_end).get(transfer.peer or 0, transfer)
        return max(transfer.began, peers.began)

    def _timeouts_before(self, call: RecordedCall) -> Iterator[StepShape]:
        while self._changes and self._changes[0][0] <= call.began:
            _, timeout_s, group = self._changes.popleft()
            yield StepShape("set_timeout", self._name(group), timeout_s=timeout_s)

    def _shapes(self, call: RecordedCall, following: RecordedCall | None) -> Iterator[StepShape]:
        if call.op in ("init", "destroy", "checkpoint"):
            yield StepShape(call.op)
        elif call.op == "new_group":
            # A family is one step, where the job made each of its groups with a call.
            if self._unmade and call.group and self._unmade[0].first_members == call.group.members:
                yield self._creation()
        elif call.op.startswith("store_"):
            for key in call.key.split(", "):
                if key in self._keys or call.op == "store_set":
                    yield StepShape(call.op, key=key)
        elif call.group:
            name = self._name(call.group)
            while any(each.name == name for each in self._unmade):
                yield self._creation()
            yield self._communication(call, call.group, following)

    def _creation(self) -> StepShape:
        named = self._unmade.popleft()
        return StepShape("new_group", named.name, timeout_s=named.timeout_s, backend=named.backend)

    def _communication(
        self, call: RecordedCall, group: RecordedGroup, following: RecordedCall | None
    ) -> StepShape:
        name = self._name(group)
        if call.op == "monitored_barrier":
            # The operator takes -1 for the group's own timeout.
            given_s = self._process.history.limits.get(call.number, -1)
            timeout_s = given_s if given_s > 0 else group.timeout_s(call.began)
            return StepShape(call.op, name, timeout_s=timeout_s)
        if call.op not in (*ROOTED, *TRANSFERS):
            return StepShape(
                call.op, name, is_uneven=call.op == "all_to_all" and name in self._uneven
            )
        peer = self._peer(call, group)
        place = group.members.index(peer)
        in_family = name is not None and isinstance(self._groups[group.key].spec, Family)
        if call.op in ROOTED:
            root = None if place == 0 else place if in_family else peer
            return StepShape(call.op, name, other=root)
        step = place - group.members.index(self._process.rank)
        other = {1: "next", -1: "previous"}.get(step, place if in_family else peer)
        # On a GPU the host waits for neither, and when they end is chance. Work needs the recv.
        wait = call.op == "recv" if is_nccl(call) else not self._is_overlapped(call, following)
        return StepShape(call.op, name, other=other, wait=wait, exact_bytes=call.size_bytes)

    def _is_overlapped(self, call: RecordedCall, following: RecordedCall | None) -> bool:
        if following is None:
            return False
        return following.op in TRANSFERS if call.ended is None else call.ended > following.began

    def _peer(self, call: RecordedCall, group: RecordedGroup) -> int:
        """A scenario cannot receive from just anyone, so take the member that comes before."""
        previous = group.members[group.members.index(self._process.rank) - 1]
        return previous if call.peer is None else call.peer

    def _name(self, group: RecordedGroup) -> str | None:
        return None if is_default(group) else self._groups[group.key].name

    def _site(self, call: RecordedCall) -> list[Frame]:
        return self._process.history.sites.get(call.number, [])

    def _function(self, call: RecordedCall, free_since: float) -> str | None:
        """Where the rank was last seen at work before the call, or else who made the call."""
        stack: list[Frame] = []
        folders = self._process.python.folders
        while self._samples and self._samples[0][0] <= call.began:
            taken, seen = self._samples.popleft()
            stack = seen if taken >= free_since else stack
        site = self._site(call)
        return function_in(stack, folders) or caller_in(site, folders) or before(site, folders)


def _connects(transfer: RecordedCall) -> bool:
    return is_nccl(transfer) and transfer.sequence == 1
