"""Merges the ranks' calls into one program, with the work that came between them."""

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hangsim.scenarios import Family, Layout, RankSet

from ..evidence.calls import RecordedCall, RecordedGroup
from ..evidence.ledger import TRANSFERS, Ledger
from ..evidence.process import Process
from ..evidence.reading import Attempt
from ..evidence.stacks import users_frame
from ..protocol.record import State
from .folding import Item, StepShape
from .groups import Named, is_default

#: Work is given a step of its own when it exceeds the usual by this much, and by half.
_NOTICEABLE_S = 0.25
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_CARRIES_NOTHING = ("barrier", "monitored_barrier", "new_group", "set_timeout")
#: Results that C++ waits for are only collected at the next call, and stamped with its time.
_COLLECTED_LATE_S = 0.001


class _Deed(NamedTuple):
    """One rank's step, with the work before it."""

    shape: StepShape
    size_bytes: int
    work_s: float
    function: str | None
    #: The ranks that must have come to it too.
    needs: list[int]


@dataclass
class _Merged:
    """One step of the program, and what each rank that took it did."""

    shape: StepShape
    deeds: dict[int, _Deed]


def merge(attempt: Attempt, groups: dict[str, Named]) -> list[Item]:
    ledger = Ledger(attempt)
    keys = {c.key for each in attempt.values() for c in each.calls.values() if c.op == "store_set"}
    queues = {
        rank: deque(_Reader(process, ledger, groups, keys).deeds())
        for rank, process in sorted(attempt.items())
    }
    merged = list(_interleave(queues))
    usual: dict[StepShape, list[float]] = defaultdict(list)
    for step in merged:
        usual[step.shape].append(_common_s(step))
    medians = {shape: statistics.median_low(times) for shape, times in usual.items()}
    by_name = {each.name: each.spec for each in groups.values()}
    return [
        item
        for step in merged
        for item in _items(step, medians[step.shape], _runners(step.shape, by_name, len(attempt)))
    ]


class _Reader:
    """Turns one rank's calls into steps of the scenario language."""

    def __init__(
        self, process: Process, ledger: Ledger, groups: dict[str, Named], keys: set[str]
    ) -> None:
        self._process = process
        self._ledger = ledger
        self._groups = groups
        self._keys = keys
        self._samples = deque(sorted(process.stacks))
        self._unmade = deque({each.name: each for each in groups.values()}.values())
        self._changes = deque(
            sorted(
                (
                    (since, value, group)
                    for group in process.history.groups.values()
                    for since, value in group.timeouts[1:]
                ),
                key=lambda change: change[0],
            )
        )

    def deeds(self) -> Iterator[_Deed]:
        calls = [call for call in self._process.calls.values() if call.state != State.FAILED]
        free_since, work_s = self._process.life.started, 0.0
        for call, following in zip(calls, [*calls[1:], None], strict=False):
            work_s += max(0.0, call.began - free_since)
            free_since = self._over_at(call, following)
            for shape in (*self._timeouts_before(call), *self._shapes(call, following)):
                needs = call.group.members if call.group and shape.op not in TRANSFERS else []
                needs = (
                    list(range(self._process.member.world_size))
                    if shape.op == "new_group"
                    else needs
                )
                size_bytes = 0 if shape.op in _CARRIES_NOTHING else call.size_bytes
                yield _Deed(shape, size_bytes, work_s, self._function(call), needs)
                work_s = 0.0
            if call.op == "destroy":
                return

    def _over_at(self, call: RecordedCall, following: RecordedCall | None) -> float:
        is_exact = call.ended and (
            not following or following.began - call.ended > _COLLECTED_LATE_S
        )
        if call.is_collective and call.op not in TRANSFERS and not is_exact:
            return max(each.began for each in self._ledger.counterparts(call).values())
        return call.ended or call.began

    def _timeouts_before(self, call: RecordedCall) -> Iterator[StepShape]:
        while self._changes and self._changes[0][0] <= call.began:
            _, timeout_s, group = self._changes.popleft()
            yield StepShape("set_timeout", self._name(group), timeout_s=timeout_s)

    def _shapes(self, call: RecordedCall, following: RecordedCall | None) -> Iterator[StepShape]:
        if call.op == "init":
            yield StepShape("init")
        elif call.op == "new_group":
            # A family is one step, where the job made each of its groups with a call.
            if self._unmade and call.group and self._unmade[0].first_members == call.group.members:
                yield self._creation()
        elif call.op.startswith("store_"):
            for key in call.key.split(", "):
                if key in self._keys or call.op == "store_set":
                    yield StepShape(call.op, key=key)
        elif call.op == "destroy":
            yield StepShape("destroy")
        elif call.group and call.is_collective:
            name = self._name(call.group)
            while any(each.name == name for each in self._unmade):
                yield self._creation()
            yield self._communication(call, call.group, following)

    def _creation(self) -> StepShape:
        named = self._unmade.popleft()
        return StepShape("new_group", named.name, timeout_s=named.timeout_s)

    def _communication(
        self, call: RecordedCall, group: RecordedGroup, following: RecordedCall | None
    ) -> StepShape:
        name = self._name(group)
        if call.op == "monitored_barrier":
            return StepShape(call.op, name, timeout_s=self._process.history.limits.get(call.number))
        if call.op not in (*_ROOTED, *TRANSFERS):
            return StepShape(call.op, name)
        peer = self._sender(group) if call.peer is None else call.peer
        place = group.members.index(peer)
        in_family = name is not None and isinstance(self._groups[group.key].spec, Family)
        if call.op in _ROOTED:
            return StepShape(
                call.op, name, other=None if place == 0 else place if in_family else peer
            )
        step = place - group.members.index(self._process.rank)
        other = {1: "next", -1: "previous"}.get(step, place if in_family else peer)
        is_overlapped = following is not None and (
            following.op in TRANSFERS if call.ended is None else call.ended > following.began
        )
        return StepShape(call.op, name, other=other, wait=not is_overlapped)

    def _sender(self, group: RecordedGroup) -> int:
        """A scenario cannot receive from just anyone, so take the member that comes before."""
        return group.members[group.members.index(self._process.rank) - 1]

    def _name(self, group: RecordedGroup) -> str | None:
        return None if is_default(group) else self._groups[group.key].name

    def _function(self, call: RecordedCall) -> str | None:
        """The user's function that the rank was last seen in before the call."""
        stack = None
        while self._samples and self._samples[0][0] <= call.began:
            stack = self._samples.popleft()[1]
        frame = users_frame(stack, self._process.python.folders) if stack else None
        if frame is None:
            return None
        is_telling = frame.function.isidentifier() and frame.function != "main"
        return frame.function if is_telling else f"line_{frame.line}"


def _interleave(queues: dict[int, deque[_Deed]]) -> Iterator[_Merged]:
    """Any order that keeps each rank's own is the same job. This one keeps collectives whole."""
    while heads := {rank: queue[0] for rank, queue in queues.items() if queue}:
        shapes = Counter(deed.shape for deed in heads.values())
        if len(shapes) == 1:
            chosen = list(heads)
        else:
            ready = [
                rank
                for rank, deed in heads.items()
                if all(each in heads and heads[each].shape == deed.shape for each in deed.needs)
                and deed.shape.op != "destroy"
            ] or list(heads)
            chosen = [rank for rank in ready if heads[rank].shape == heads[ready[0]].shape]
        yield _Merged(heads[chosen[0]].shape, {rank: queues[rank].popleft() for rank in chosen})


def _common_s(step: _Merged) -> float:
    return statistics.median_low(deed.work_s for deed in step.deeds.values())


def _stands_out(work_s: float, usual_s: float) -> bool:
    return work_s - usual_s > max(_NOTICEABLE_S, usual_s / 2)


def _items(step: _Merged, usual_s: float, runners: RankSet) -> Iterator[Item]:
    """The step, after any work that only some ranks did before it, or that is not usual there."""
    ranks = RankSet(step.deeds)
    shape = step.shape._replace(ranks=None if ranks == runners else ranks)
    common_s = _common_s(step)
    slow = {rank: deed for rank, deed in step.deeds.items() if _stands_out(deed.work_s, common_s)}
    if slow:
        slowest = max(slow.values(), key=lambda deed: deed.work_s)
        yield Item(
            StepShape("work", ranks=RankSet(slow)), 0, slowest.work_s - common_s, slowest.function
        )
    functions = (deed.function for rank, deed in step.deeds.items() if rank not in slow)
    function = next(filter(None, functions), None)
    if _stands_out(common_s, usual_s):
        yield Item(
            StepShape("work", shape.group, ranks=shape.ranks), 0, common_s - usual_s, function
        )
        common_s, function = usual_s, None
    size_bytes = max(deed.size_bytes for deed in step.deeds.values())
    yield Item(shape, size_bytes, common_s, function)


def _runners(shape: StepShape, specs: dict[str, Family | RankSet], world_size: int) -> RankSet:
    """The ranks that take a step which names none."""
    is_for_all = shape.group is None or shape.op == "new_group"
    layout = Layout.of(Family() if is_for_all else specs[shape.group or ""], world_size)
    if shape.other not in ("next", "previous"):
        return layout.ranks
    ends = (members[-1 if shape.other == "next" else 0] for members in layout.groups())
    return layout.ranks - RankSet(ends)
