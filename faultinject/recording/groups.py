"""Names a job's groups, as families where they divide the world, so that the scenario scales."""

import itertools
from collections import Counter
from dataclasses import dataclass

from hangsim.scenarios import Family, Layout, RankSet

from ..evidence.calls import RecordedGroup
from ..evidence.reading import Attempt


@dataclass(frozen=True)
class Named:
    """What a scenario's `groups` will call a process group, or a family of them."""

    name: str
    spec: Family | RankSet
    first_members: list[int]
    timeout_s: float
    #: Its own, where the default group's carries the job's tensors another way.
    backend: str | None


def is_default(group: RecordedGroup) -> bool:
    return group.key == "1 0"


def default_group(attempt: Attempt) -> RecordedGroup:
    return next(filter(is_default, attempt[0].history.groups.values()))


def name_groups(attempt: Attempt) -> dict[str, Named]:
    """By each group's key, in the order in which they were made."""
    seen = {
        group.key: group
        for process in attempt.values()
        for group in process.history.groups.values()
        if group.backend and not is_default(group)
    }
    unnamed = sorted(seen.values(), key=_order)
    world_size = len(attempt)
    on_nccl = "nccl" in default_group(attempt).backend
    taken: Counter[str] = Counter()
    named = {}
    while unnamed:
        first = unnamed[0]
        family = _family(first.members, world_size)
        siblings = _siblings(first, unnamed, Layout.of(family, world_size)) if family else None
        spec = family if family and siblings else RankSet(first.members)
        backend = "gloo" if on_nccl and "nccl" not in first.backend else None
        stem = _stem(spec) + "_gloo" * bool(backend)
        taken[stem] += 1
        name = stem if taken[stem] == 1 else f"{stem}{taken[stem]}"
        for group in siblings or [first]:
            named[group.key] = Named(
                name, spec, sorted(first.members), first.timeouts[0][1], backend
            )
            unnamed.remove(group)
    return named


def _order(group: RecordedGroup) -> tuple[int, str]:
    """torch names groups by counting them, or by a hash."""
    return len(group.key), group.key


def _family(members: list[int], world_size: int) -> Family | None:
    strides = {after - before for before, after in itertools.pairwise(members)} or {1}
    stride = min(strides)
    if len(strides) > 1 or stride < 1 or world_size % (stride * len(members)):
        return None
    spans_the_world = stride * len(members) == world_size
    return Family(size=None if spans_the_world else len(members), stride=stride)


def _siblings(
    first: RecordedGroup, unnamed: list[RecordedGroup], layout: Layout
) -> list[RecordedGroup] | None:
    """One group like the first for each place in the family, if the job made them all."""
    alike = [
        group
        for group in unnamed
        if (group.backend, group.timeouts[0]) == (first.backend, first.timeouts[0])
    ]
    found = [
        next((group for group in alike if group.members == members), None)
        for members in layout.groups()
    ]
    return list(filter(None, found)) if all(found) and first in found else None


def _stem(spec: Family | RankSet) -> str:
    if isinstance(spec, RankSet):
        return "some"
    if spec.stride > 1:
        return "strided"
    return "everyone" if spec.size is None else "block"
