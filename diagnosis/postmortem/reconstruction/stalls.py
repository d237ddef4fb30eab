"""Whether a job that keeps saying that it waits was still waiting when its log ended."""

import math
import re
from collections import defaultdict
from itertools import pairwise
from statistics import median_high

from ..logs.lines import RestoredLine
from ..logs.sightings import Sighting
from ..logs.transcript import Log, Transcript
from ..result import Evidence

_FEWEST_REPEATS = 3
_TRACEBACK_LINES = 100
"""How far the error that ends a wait may be from the last line about it."""
_ALARM_LINES = 12
_STACK = re.compile(r'File ".*", line \d+ in |hread 0x[0-9a-f]{8}|<no Python frame>|\.\.\.$')
_WAITS = re.compile(r"(?i)\b(?:waiting|retrying|not ready|stalled|stuck)\b")
_ALARMS = re.compile(
    r"(?i)\b(?:timed out|watchdog timeout|hang detected|deadlock|fatal)\b|^Killed$"
)


def weigh_stalls(sightings: list[Sighting], transcript: Transcript) -> None:
    """Healthy jobs print such lines too, as they start or compile, and then get on."""
    repeats: dict[tuple[str, str], list[Sighting]] = defaultdict(list)
    errors: dict[str, list[int]] = defaultdict(list)
    for each in sightings:
        if each.sign.stall and not each.shows("exception"):
            repeats[each.file, each.sign.name].append(each)
        elif each.symptom:
            errors[each.file].append(each.line)
    for (file, _), alike in repeats.items():
        log, last = transcript.logs[file], alike[-1].line
        error = min((line for line in errors[file] if line >= last), default=math.inf)
        lasted = (
            error - last <= _TRACEBACK_LINES
            or _only_stacks(log, last, error)
            or _lasts_to_the_end(alike, log)
        )
        if _got_on_after(log, last) or not lasted:
            for each in alike:
                each.symptom = None


def last_words(transcript: Transcript) -> list[Evidence]:
    """For logs without a known error: a line at the end of one that still looks like trouble."""
    for file, log in transcript.logs.items():
        lines = [line for line in log.last_lines if not _got_on_after(log, line.number)]
        found = [(line, "a wait that goes on") for line in _repeated_waits(lines, log)]
        found += (
            (line, "words that may be one")
            for line in lines[-_ALARM_LINES:]
            if _ALARMS.search(line.text)
        )
        for line, shows in found[:1]:
            text = " ".join(line.text.split())[:400]
            return [Evidence(file=file, line=line.number, rank=line.rank, text=text, shows=shows)]
    return []


def _repeated_waits(lines: list[RestoredLine], log: Log) -> list[RestoredLine]:
    alike: dict[str, list[RestoredLine]] = defaultdict(list)
    for line in lines:
        if _WAITS.search(line.text):
            alike[re.sub(r"[\d.]+", "0", line.text)].append(line)
    return [
        repeats[-1]
        for repeats in alike.values()
        if len(repeats) >= _FEWEST_REPEATS
        and _lines_left(repeats[-1].number, log) < _period([each.number for each in repeats])
    ]


def _got_on_after(log: Log, line: int) -> bool:
    return max([log.last_bar, *log.training]) > line


def _only_stacks(log: Log, after: int, before: float) -> bool:
    """Whether the log ends in the stacks that a timer printed."""
    rest = [line for line in log.last_lines if after < line.number < before]
    return bool(rest) and all(_STACK.search(line.text) for line in rest)


def _lasts_to_the_end(repeats: list[Sighting], log: Log) -> bool:
    """Whether the log ends before the next repeat was due."""
    if len(repeats) < _FEWEST_REPEATS and not any(each.stands_for_many for each in repeats):
        return False
    return _lines_left(repeats[-1].line, log) <= _period([each.line for each in repeats])


def _lines_left(line: int, log: Log) -> int:
    return log.last_lines[-1].number - line


def _period(lines: list[int]) -> int:
    return median_high([later - earlier for earlier, later in pairwise(lines)] or [1])
