"""Which faults fit which places, and the order that covers a job soonest."""

import heapq
import random
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from hangsim.scenarios import Fault, ScenarioError, parse_fault
from hangsim.scenarios.errors import quoted
from hangsim.scenarios.faults import split_spec

from ..agent.effects import EFFECTS
from .places import JobPlace
from .trials.visits import STEP, WRITES

_ANYWHERE = ("hang", "kill", "error", "signal", "torn_write", "disk_full", "storage_stall")
_ON_DEVICE = ("cuda_error", "kernel_hang")
#: What Kubernetes and torchrun allow between SIGTERM and SIGKILL.
_GRACE = "grace=30s"
_SET_BY_THE_SEARCH = ("ranks", "at", "nth", "group", "after", "optimizer_step", "attempt", "repeat")


@dataclass(frozen=True)
class Idea:
    """A trial to make: a fault, aimed at a place."""

    place: JobPlace
    fault: Fault
    #: The fault that causes the restart, for a place in a resumed job.
    after: Fault | None = None
    #: It meets torchrun as the user has it, whatever the other trials are spared.
    is_uncured: bool = False

    @property
    def faults(self) -> list[Fault]:
        return [self.after, self.fault] if self.after else [self.fault]


def fault_kinds(given: str | Iterable[Fault | str] | None, has_gpus: bool) -> list[str]:
    """Each as a fault's words, less its ranks and its trigger."""
    if given is None:
        given = (*_ANYWHERE, *_ON_DEVICE * has_gpus)
    texts = [given] if isinstance(given, str) else map(str, given)
    words = [each.strip() for text in texts for each in re.split("[,;]", text) if each.strip()]
    if not words:
        raise ScenarioError("faults: the list is empty. Write it like hang,kill.")
    kinds = []
    for fault in map(parse_fault, words):
        # A storage fault has this trigger unless it is given another.
        kind = (
            str(fault).replace(" at=checkpoint", "") if _awaits_write(fault.fault) else str(fault)
        )
        if aimed := split_spec(kind).keys() & _SET_BY_THE_SEARCH:
            raise ScenarioError(
                f"faults: {quoted(kind)} has {min(aimed)}, but the search chooses the ranks "
                f"and the moment. Write just {fault.fault}, or run it with hangsim inject."
            )
        kinds.append(f"{kind} {_GRACE}" if kind == "signal" else kind)
    return list(dict.fromkeys(kinds))


def ideas_for(
    places: Iterable[JobPlace], kinds: Sequence[str], *, reruns: bool, after: Fault | None = None
) -> Iterator[Idea]:
    for place in places:
        for kind in kinds:
            name = kind.split()[0]
            if not _fits(name, place):
                continue
            yield Idea(place, parse_fault(f"{kind} ranks={place.rank} {place.trigger}"), after)
            if place.rank or after or "to=" in kind:
                continue
            # A scheduler preempts the launcher too, and only a rerun follows that.
            if name == "signal" and reruns:
                yield Idea(place, parse_fault(f"{kind} ranks=0 to=all {place.trigger}"))
            # With all ranks struck, no peer's timeout makes up for what each does wrong.
            if name in ("signal", "error") and place.site.at == STEP:
                yield Idea(place, parse_fault(f"{kind} {place.trigger} attempt=1"))


def most_different_first(ideas: Sequence[Idea], seed: int) -> list[Idea]:
    """Each next trial is the one that has least in common with those before it."""
    covered: Counter[int] = Counter()
    numbers: dict[Hashable, int] = {}  # A site is slow to hash, and would be millions of times.
    traits = [
        {numbers.setdefault(trait, len(numbers)): weight for trait, weight in _traits(it).items()}
        for it in ideas
    ]
    lots = random.Random(seed).sample(range(len(ideas)), len(ideas))
    # Likeness only grows, so an entry that is still right when it comes up is the least.
    heap = sorted((_delay(ideas[index]), lot, index) for index, lot in enumerate(lots))
    order = []
    while heap:
        known, lot, index = heapq.heappop(heap)
        likeness = sum(weight * covered[trait] ** 0.5 for trait, weight in traits[index].items())
        likeness += _delay(ideas[index])
        if likeness > known:
            heapq.heappush(heap, (likeness, lot, index))
        else:
            order.append(ideas[index])
            covered.update(traits[index].keys())
    return order


def parse_shard(shard: str | tuple[int, int] | None) -> slice:
    """Of the trials. A CI matrix counts from 1 and a Slurm array from 0, so 0 is also N."""
    text = "1/1" if shard is None else shard if isinstance(shard, str) else "{}/{}".format(*shard)
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not match or not int(match[1]) <= int(match[2]) > 0:
        raise ScenarioError(f"shard: {quoted(text)} is not a share. The second of four is 2/4.")
    return slice((int(match[1]) - 1) % int(match[2]), None, int(match[2]))


def _fits(name: str, place: JobPlace) -> bool:
    if _awaits_write(name):
        return place.site.op in ("checkpoint", "open")
    if EFFECTS[name].awaits == "tensor":
        # Elsewhere it would wait for one of these, and be told as if it had struck earlier.
        is_carrier = place.is_collective and "barrier" not in place.site.at
        return is_carrier or place.site.at in ("checkpoint", "dataloader")
    if name in _ON_DEVICE:
        return place.is_collective
    # A file's own faults stand for an error or a signal there.
    return place.site.at != "file" or name not in ("error", "signal")


def _awaits_write(name: str) -> bool:
    return EFFECTS[name].awaits == "write"


def _delay(idea: Idea) -> float:
    """A job's first save has no older checkpoint to spoil, so a later one shows more."""
    return 2.0 if idea.place.site.at in WRITES and idea.place.phase == "first" else 0.0


def _traits(idea: Idea) -> dict[Hashable, float]:
    """What a trial may have in common with another, and how much that matters."""
    site, name, rank, phase = idea.place.site, idea.fault.fault, idea.place.rank, idea.place.phase
    name += " to all" * (idea.fault.ranks is None or "to=all" in str(idea.fault))
    return {
        (site, name): 4,
        (site, name, rank): 2,
        (site, rank): 1,
        (site, phase): 1,
        (site.op, name): 1,
        (site.where, name): 1,
        (phase, name): 0.5,
        site: 0.5,
        name: 0.5,
    }
