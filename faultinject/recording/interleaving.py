"""Puts all the ranks' steps into one order, in which a scenario can take them."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

from .deeds import Deed
from .folding import StepShape

_LARGEST_BATCH = 256


@dataclass
class Merged:
    """One step of the program, and what each rank that took it did."""

    shape: StepShape
    deeds: dict[int, Deed]

    @property
    def first(self) -> Deed:
        return self.deeds[min(self.deeds)]

    @property
    def kind(self) -> tuple[StepShape, int]:
        return self.shape, self.first.site


class Interleaver:
    """Keeps collectives whole, and puts each recv after its send.

    The stages of a pipeline then go through each iteration together, so that it folds into a loop.
    """

    def __init__(self, deeds: dict[int, list[Deed]]) -> None:
        self._queues = {rank: deque(each) for rank, each in deeds.items()}
        self._in_flight: Counter[object] = Counter()

    def __iter__(self) -> Iterator[Merged]:
        while heads := {rank: queue[0] for rank, queue in self._queues.items() if queue}:
            wave: dict[StepShape, list[int]] = defaultdict(list)
            for rank, deed in heads.items():
                if self._can_go(deed):
                    wave[deed.shape].append(rank)
            if wave:
                yield from map(self._take, wave.values())
            elif whole := _whole(heads):
                yield self._take(whole)
            elif not sum(map(self._reorder_batch, _deadlocked(heads))):
                waiting = [rank for rank, deed in heads.items() if deed.lane] or list(heads)
                step = self._take(_like_the_first(waiting, heads))
                if step.shape.op == "recv":
                    # It was posted ahead of its send, so its rank cannot have waited for it there.
                    step.shape = step.shape._replace(wait=False)
                yield step

    def _take(self, ranks: list[int]) -> Merged:
        deeds = {rank: self._queues[rank].popleft() for rank in ranks}
        for deed in deeds.values():
            self._in_flight[deed.lane] += {"send": 1, "recv": -1}.get(deed.shape.op, 0)
        return Merged(deeds[ranks[0]].shape, deeds)

    def _can_go(self, deed: Deed) -> bool:
        if deed.shape.op == "send":
            return not deed.connects or self._is_met(deed)
        return self._in_flight[deed.lane] > 0

    def _is_met(self, deed: Deed) -> bool:
        """Whether it connects two ranks, and the other has come to its end of that."""
        queue = self._queues.get(_peer(deed))
        return bool(deed.connects and queue and queue[0].lane == deed.lane)

    def _reorder_batch(self, rank: int) -> bool:
        """NCCL starts a batch's transfers all at once. A scenario must begin with one that can go.

        The job did not deadlock, so a transfer at which it would have is part of a batch.
        """
        queue = self._queues[rank]
        batch = list(takewhile(lambda deed: deed.is_on_gpu, islice(queue, _LARGEST_BATCH)))
        lanes = [deed.lane for deed in batch]
        # Between two ranks, transfers are matched in order.
        firsts = map(lanes.index, dict.fromkeys(lanes))
        free = (at for at in firsts if self._can_go(batch[at]) or self._is_met(batch[at]))
        if not (at := next(free, 0)):
            return False
        # The work that came before the batch stays there.
        head, moved = queue[0], queue[at]
        del queue[at]
        queue[0] = head._replace(work_s=moved.work_s, function=moved.function)
        queue.appendleft(moved._replace(work_s=head.work_s, function=head.function))
        return True


def _peer(deed: Deed) -> int:
    _, sender, receiver = deed.lane or ("", -1, -1)
    return receiver if deed.shape.op == "send" else sender


def _deadlocked(heads: dict[int, Deed]) -> list[int]:
    """Those in a cycle of sends and receives, and not those who only wait behind it."""
    ranks, before = set(heads), None
    while ranks != before:
        ranks, before = ranks & {_peer(heads[rank]) for rank in ranks}, ranks
    return sorted(ranks)


def _whole(heads: dict[int, Deed]) -> list[int]:
    """The ranks of a step that all its members have come to. No send or recv is one."""
    if len({deed.shape for deed in heads.values()}) == 1:
        return [rank for rank, deed in heads.items() if not deed.lane]
    ready = [
        rank
        for rank, deed in heads.items()
        if all(each in heads and heads[each].shape == deed.shape for each in deed.needs)
        and not (deed.lane or deed.shape.op == "destroy")
    ]
    return _like_the_first(ready, heads)


def _like_the_first(ranks: list[int], heads: dict[int, Deed]) -> list[int]:
    return [rank for rank in ranks if heads[rank].shape == heads[ranks[0]].shape]
