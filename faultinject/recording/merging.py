"""Merges the ranks' calls into one program, with the work that came between them."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from hangsim.scenarios import Family, Layout, RankSet

from ..evidence.ledger import Ledger
from ..evidence.reading import Attempt
from .deeds import DeedReader
from .folding import Item, StepShape
from .groups import Named
from .interleaving import Interleaver, Merged

#: Work is given a step of its own when it exceeds the usual by this much, and by half.
_NOTICEABLE_S = 0.25


def merge(attempt: Attempt, groups: dict[str, Named]) -> list[Item]:
    ledger = Ledger(attempt)
    calls = [call for process in attempt.values() for call in process.calls.values()]
    keys = {call.key for call in calls if call.op == "store_set"}
    uneven = {
        groups[call.group.key].name if call.group.key in groups else None
        for call in calls
        if call.op == "all_to_all"
        and call.group
        and any(each.size_bytes != call.size_bytes for each in ledger.counterparts(call).values())
    }
    deeds = {
        rank: DeedReader(process, ledger, groups, keys, uneven).deeds()
        for rank, process in sorted(attempt.items())
    }
    merged = list(Interleaver(deeds))
    usual: dict[tuple[StepShape, int], list[float]] = defaultdict(list)
    for step in merged:
        usual[step.kind].append(_common_s(step))
    medians = {kind: statistics.median_low(times) for kind, times in usual.items()}
    by_name = {each.name: each.spec for each in groups.values()}
    return [
        item
        for step in merged
        for item in _items(step, medians[step.kind], _runners(step.shape, by_name, len(attempt)))
    ]


def _common_s(step: Merged) -> float:
    return statistics.median_low(deed.work_s for deed in step.deeds.values())


def _stands_out(work_s: float, usual_s: float) -> bool:
    return work_s - usual_s > max(_NOTICEABLE_S, usual_s / 2)


def _items(step: Merged, usual_s: float, runners: RankSet) -> Iterator[Item]:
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
    # The rank at the end skips a send or a recv by itself, but would not skip the work.
    workers = ranks if shape.other in ("next", "previous") else shape.ranks
    if _stands_out(common_s, usual_s):
        yield Item(StepShape("work", shape.group, ranks=workers), 0, common_s - usual_s, function)
        common_s, function = usual_s, None
    size_bytes = max(deed.size_bytes for deed in step.deeds.values())
    if shape.ranks is not None and not shape.is_uneven:
        shape = shape._replace(exact_bytes=size_bytes)
    takes_s = max(deed.takes_s for deed in step.deeds.values())
    yield Item(
        shape, size_bytes, common_s, function, takes_s, step.first.caller, step.first.site, workers
    )


def _runners(shape: StepShape, specs: dict[str, Family | RankSet], world_size: int) -> RankSet:
    """The ranks that take a step which names none."""
    is_for_all = shape.group is None or shape.op == "new_group"
    layout = Layout.of(Family() if is_for_all else specs[shape.group or ""], world_size)
    if shape.other not in ("next", "previous"):
        return layout.ranks
    ends = (members[-1 if shape.other == "next" else 0] for members in layout.groups())
    return layout.ranks - RankSet(ends)
