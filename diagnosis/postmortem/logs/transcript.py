"""What a job's logs say, in bounded memory: the sightings, and who is known to be in the job."""

import itertools
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from hangsim.diagnosis.catalogue.signs import VOCABULARIES

from .blocks import Block, Sieve, blocks
from .lines import RestoredLine, lines_of
from .sightings import Sighting, sightings_in

MOST_SIGHTINGS = 100_000
_MOST_ALIKE = 8

_SPEAKER = re.compile(rb"\[rank(\d{1,6})\]:(?!\[rank)")
_WORLD_SIZE = re.compile(
    r"(?<![\w-])(?:world[_ ]size|WORLD_SIZE|World [Ss]ize|nranks|nRanks|dist_world_size)"
    r"[\"']?(?: ?[=:] ?| )(\d{1,6})(?![\w.])",
    re.ASCII,
)
_TRAINING = re.compile(
    "|".join(
        [
            # Not the "*** STEP 7.0" of Slurm's last words.
            r"(?i:\b(?<!\*\*\* )(?:step|epoch|iter|iteration|loss)\W{1,4}\d)",
            *(each.progress for each in VOCABULARIES if each.progress),
        ]
    ).encode()
)
_LAST_LINES = 60


@dataclass
class Log:
    """One log file: whose it may be, who wrote in it, and how long training went on."""

    claimed_rank: int | None
    speakers: set[int] = field(default_factory=set)
    training: deque[int] = field(default_factory=lambda: deque(maxlen=3))
    """The last lines that show a job at work."""
    last_lines: list[RestoredLine] = field(default_factory=list)
    last_bar: int = 0
    """The last line near the end that has a progress bar."""

    def goes_on_after(self, line: int) -> bool:
        return len(self.training) == self.training.maxlen and self.training[0] > line


class Transcript:
    """The messages of torch, NCCL and the launchers in all of a job's log files."""

    def __init__(self) -> None:
        self.logs: dict[str, Log] = {}
        self.stated_world_size = 0
        """The largest that the job itself printed."""
        self.overflowed = False
        self._sieve = Sieve()
        self._alike: dict[tuple[object, ...], list[Sighting]] = {}
        self._count = 0
        self._places = itertools.count()

    @property
    def sightings(self) -> list[Sighting]:
        """File by file, in the order written."""
        found = (each for alike in self._alike.values() for each in alike)
        return sorted(found, key=lambda each: each.place)

    @property
    def skimmed(self) -> bool:
        """Whether an error was repeated so often that some of its repeats were not read."""
        return any(sign.symptom and not sign.weak for sign in self._sieve.passed_over)

    def read(self, name: str, claimed_rank: int | None, chunks: Iterable[bytes]) -> None:
        log = Log(claimed_rank)
        follows_anchor = False
        for block in blocks(chunks):
            self.logs[name] = log
            log.speakers.update(map(int, set(_SPEAKER.findall(block.body))))
            anchors = self._sieve.anchors_in(block)
            # A traceback may end in the next block, and a job's first and last words matter most.
            if anchors or follows_anchor or block.is_edge:
                self._sieve.learn(anchors, told_news=self._read_closely(name, block))
            follows_anchor = bool(anchors)
            self._note_training(log, block)
        self.logs[name] = log

    def _read_closely(self, name: str, block: Block) -> bool:
        lines = lines_of(
            (
                (block.before, block.line - block.before.count(b"\n"), False),
                (block.body, block.line, True),
                (block.after, block.next_line, False),
            )
        )
        speakers = (line.rank for line in lines if line.counts and line.rank is not None)
        log = self.logs[name]
        log.speakers.update(speakers)
        if not block.after:
            log.last_lines = lines[-_LAST_LINES:]
            if (bar := block.body.rfind(b"%|")) >= 0:
                log.last_bar = block.line + block.body.count(b"\n", 0, bar)
        sizes = _WORLD_SIZE.findall(block.body.decode(errors="ignore"))
        self.stated_world_size = max([self.stated_world_size, *map(int, sizes)])
        before = len(self._alike)
        for sighting in sightings_in(lines, name):
            self._keep(sighting)
        return len(self._alike) > before

    def _keep(self, sighting: Sighting) -> None:
        """Of one writer's messages of one kind, the first few and the last."""
        sighting.place = next(self._places)
        who = (sighting.fields.get(key) for key in ("local", "pid", "ranks", "exception", "host"))
        key = (sighting.file, sighting.signs, sighting.rank, sighting.label, *who)
        if len(self._alike.get(key, ())) == _MOST_ALIKE:
            self._alike[key][-1] = sighting
        elif self._count < MOST_SIGHTINGS:
            self._alike.setdefault(key, []).append(sighting)
            self._count += 1
        else:
            self.overflowed = True

    @staticmethod
    def _note_training(log: Log, block: Block) -> None:
        tail = block.body[-1024:] if block.after else block.body[-16384:]
        if _TRAINING.search(tail):
            rows = enumerate(reversed(tail.split(b"\n")))
            found = (block.next_line - n for n, row in rows if _is_training(row))
            log.training.extend(sorted(itertools.islice(found, log.training.maxlen)))


def _is_training(row: bytes) -> bool:
    return b"%|" not in row and bool(_TRAINING.search(row))
