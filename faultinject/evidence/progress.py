"""Counts the optimizer steps that a job had to do again, from its ranks' weights."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..protocol.record import UNREAD_WEIGHTS
from .process import Process
from .reading import Attempt

#: How far into a log the steps are looked for that come before a resume.
_WARM_UP_LINES = 40


def steps_lost(attempts: list[Attempt]) -> int | None:
    """The most of any rank. None if no step was seen, or the weights do not show it."""
    is_disturbed = len(attempts) > 1 or any(
        each.faults.struck or each.errors for each in attempts[0].values()
    )
    if not is_disturbed:
        return 0 if any(any(_steps(each)) for each in attempts[0].values()) else None
    trained = list(_followed(attempts).values())
    if shown := [each.lost for each in trained if not (each.is_inferred or each.is_unknown)]:
        return max(shown)
    if not trained or any(each.is_unknown for each in trained):
        return None
    return max(each.lost for each in trained)


def steps_kept(attempts: list[Attempt]) -> dict[int, int]:
    """How many steps each rank's last weights have had, for the ranks whose weights show it."""
    followed = _followed(attempts).items()
    return {rank: len(it.steps) for rank, it in followed if not (it.is_inferred or it.is_unknown)}


def _followed(attempts: list[Attempt]) -> dict[int, "_Training"]:
    ranks: dict[int, _Training] = defaultdict(_Training)
    for attempt in attempts:
        for rank, process in attempt.items():
            ranks[rank].follow(_past_warm_up(_lines(process)))
    return {rank: each for rank, each in ranks.items() if each.starts}


def _lines(process: Process) -> Iterator[list[str]]:
    path = process.stem.with_name(f"{process.stem.name}.progress")
    if path.exists():
        with path.open() as file:
            yield from (line.split() for line in file if line.endswith("\n"))


def _past_warm_up(lines: Iterator[list[str]]) -> Iterator[list[str]]:
    """A job may take some steps only to make its optimizer's state, and then load other weights."""
    head = list(itertools.islice(lines, _WARM_UP_LINES))
    seen: dict[str, set[str]] = defaultdict(set)
    start, loaded_at = 0, None
    for number, line in enumerate(head):
        match line:
            case ["saved"]:
                break
            case ["loaded"]:
                loaded_at = number
            case [event, optimizer, weights]:
                is_new = event == "before" and weights not in (*seen[optimizer], UNREAD_WEIGHTS)
                if loaded_at is not None and seen[optimizer] and is_new:
                    start = loaded_at
                    break
                loaded_at = None
                seen[optimizer].add(weights)
    return itertools.chain(head[start:], lines)


def _steps(process: Process) -> Iterator[bool]:
    return (line[0] == "after" for line in _lines(process))


@dataclass
class _Training:
    """One rank's steps over all its processes, less those that it went back on."""

    #: The weights that each step began with.
    steps: list[str] = field(default_factory=list)
    #: The same, by weights: the numbers of the steps.
    starts: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    #: How many steps were done at each save.
    saves: set[int] = field(default_factory=set)
    #: The weights that each optimizer last left.
    latest: dict[str, str] = field(default_factory=dict)
    lost: int = 0
    #: A restart's weights were new, and it loaded nothing: it is taken to have begun afresh.
    is_inferred: bool = False
    is_unknown: bool = False

    def follow(self, lines: Iterable[list[str]]) -> None:
        """Takes in the log of the rank's next process."""
        is_restart, has_loaded, before = bool(self.steps), False, ""
        for line in lines:
            match line:
                case ["saved"]:
                    self.saves.add(len(self.steps))
                case ["loaded"]:
                    has_loaded = True
                case ["before", optimizer, before]:
                    if is_restart:
                        self._go_back(self._resumed_at(before, has_loaded))
                    elif before == UNREAD_WEIGHTS:
                        self.is_unknown |= has_loaded and bool(self.steps)
                    elif self.latest.get(optimizer) != before and len(self._at(before)) == 1:
                        self._go_back(*self._at(before))
                    is_restart = has_loaded = False
                case ["after", optimizer, after]:
                    self.starts[before].add(len(self.steps))
                    self.steps.append(before)
                    self.latest[optimizer] = after

    def _at(self, weights: str) -> set[int]:
        """After how many steps the rank had these weights."""
        now = {len(self.steps)} if weights in self.latest.values() else set()
        return self.starts.get(weights, set()) | now

    def _resumed_at(self, weights: str, has_loaded: bool) -> int | None:
        if weights == UNREAD_WEIGHTS:
            return None
        found = self._at(weights)
        if len(found) == 1:
            return min(found)
        if not found:
            self.is_inferred = True
            return None if has_loaded else 0
        # Some steps left the weights as they were, as those at a learning rate of 0 do.
        if has_loaded and found & self.saves:
            return max(found & self.saves)
        has_moved = len(found) <= len(self.steps)
        return 0 if 0 in found and (has_moved or self.saves) else None

    def _go_back(self, done: int | None) -> None:
        if done is None:
            self.is_unknown = True
            return
        for number in range(done, len(self.steps)):
            self.starts[self.steps[number]].discard(number)
        self.lost += len(self.steps) - done
        if done < len(self.steps):
            self.latest = {}
        del self.steps[done:]
        self.saves = {each for each in self.saves if each <= done}
