"""Finds the catalogue's messages among a log's lines, with their fields and their writer."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from hangsim.diagnosis.catalogue.phrases import squeezed
from hangsim.diagnosis.catalogue.signs import SIGNS
from hangsim.diagnosis.catalogue.vocabulary import Sign
from hangsim.scenarios import RankSet, Symptom
from hangsim.scenarios.ranks import MAX_RANKS

from ..operations import op_named
from ..result import Evidence
from .lines import RestoredLine, second_of_year

EXCEPTION = Sign("exception", "user_error", role="wrapper")

_LONGEST_QUOTE = 400
_MOST_PARTS = 16
_NEAR, _WITHIN_WRAPPER = 60, 700
"""How far apart two parts of one message can be, in squeezed characters."""
_ORDER = {sign: place for place, sign in enumerate((*SIGNS, EXCEPTION))}
_EXCEPTION = re.compile(
    r"(?:^|(?<=[\s:\"]))(?<!raise )(?<!except )(?:[a-z_][\w]{0,40}\.){0,8}"
    r"(?P<exception>(?:[A-Z]\w{0,60})?(?:Error|Exception)|StopIteration|KeyboardInterrupt)"
    r"(?::(?: |$)|\s*$)",
    re.ASCII,
)
_OTHERWISE_NAMED = re.compile(
    r"(?:^|(?<=\]))\s{0,4}(?:(?:[a-z_]\w{0,40}\.){1,8}|(?=\w{1,60}(?:Timeout|Expired|Failed):))"
    r"(?P<exception>[A-Z][a-z]\w{0,60}|timeout|[a-z]{0,8}error)(?:: |\s*$)",
    re.ASCII,
)
"""Like `queue.Empty` or `socket.timeout`, which only a traceback shows to be exceptions."""
_FRAME = re.compile(r"\.py,line\d")
_CALL = re.compile(r"distributed_c10d\.py,line\d{1,7},in([a-z_]{1,24})")
_TELLING_FRAME = re.compile(
    "|".join(re.escape(each.frame) for sign in SIGNS for each in sign.raised_as if each.frame)
)
_AGENT = re.compile(r"[EW]\d{4} [\d:.]{15} (\d{1,15}) ")
_RANK_FIELDS = ("rank", "local", "local_rank", "other", "sender", "size", "worker")


@dataclass(slots=True)
class Sighting:
    """One message in a log."""

    file: str
    line: int
    text: str
    signs: frozenset[str]
    sign: Sign
    """The one of them that tells most."""
    fields: dict[str, str]
    symptom: Symptom | None
    weak: bool
    rank: int | None
    """The writer's global rank."""
    label: int | None
    at_s: int | None
    uncaught: bool
    """Whether torch's own hook or a dying watchdog printed it, so that it ended the process."""
    stands_for_many: bool
    """Whether Ray has folded other ranks' copies into it."""
    place: int = 0
    """Counts up through the logs. Lines do not order a log that has lost its newlines."""
    may_be_of_restart: bool = False
    """Whether the job was restarted, and nothing shows which attempt wrote it."""

    def number(self, field: str) -> int | None:
        return int(self.fields[field]) if field in self.fields else None

    def shows(self, *signs: str) -> bool:
        return not self.signs.isdisjoint(signs)

    def recast(self, sign: Sign) -> None:
        """Takes it for another kind of message than its own words make it."""
        kept = self.signs & {"exception"}
        self.sign, self.symptom, self.signs, self.weak = (
            sign,
            sign.symptom,
            kept | {sign.name},
            False,
        )

    def as_evidence(self, shows: str) -> Evidence:
        return Evidence(file=self.file, line=self.line, rank=self.rank, text=self.text, shows=shows)

    @property
    def is_launchers(self) -> bool:
        """Whether something outside the ranks wrote it."""
        return self.sign.outside or "agent" in self.fields

    @property
    def local(self) -> int | None:
        """The writer's rank within the group that the message is about."""
        return self.number("local")

    @property
    def listed_ranks(self) -> RankSet:
        listed = self.fields.get("ranks") or re.sub(
            r"!?:\[.*?\]", ",", self.fields.get("missing", "")
        )
        try:
            return RankSet.parse(listed.strip(",-[]"))
        except ValueError:
            return RankSet()

    @property
    def group(self) -> str | None:
        """The group's name, which is "0" for the default group."""
        name = self.fields.get("pg")
        if name is None:
            key = re.search(r"default_pg/(\w+)//", self.fields.get("keys", ""))
            return key[1] if key else None
        return "0" if name.endswith("(default_pg)") else name.partition("(")[0]

    @property
    def op(self) -> str | None:
        return op_named(self.fields.get("op") or self.fields.get("function", ""))


class _Hit(NamedTuple):
    """Where one phrase of a message stands in a `_Page`, and the values that it holds."""

    start: int
    end: int
    sign: Sign
    fields: dict[str, str]


def sightings_in(lines: list[RestoredLine], file: str) -> list[Sighting]:
    """In the order written."""
    page = _Page(_untangled(lines))
    places = {id(line): place for place, line in enumerate(lines)}
    found = []
    for hits in page.messages():
        line = page.line_at(hits[0].start)
        names = {hit.sign.name for hit in hits}
        says_nothing = names == {"prefix"} or (names == {"traceback"} and line.rank is None)
        if line.counts and not says_nothing:
            found.append((places[id(line)], page.sighting(hits, file)))
    return [sighting for _, sighting in sorted(found, key=lambda pair: pair[0])]


def _untangled(lines: list[RestoredLine]) -> list[RestoredLine]:
    """Each writer's lines together. One that names no writer stays with the line before it."""
    by_writer: dict[tuple[int | None, int | None], list[RestoredLine]] = {}
    rank = None
    for line in lines:
        if line.rank is not None or line.opens:
            rank = line.rank
        by_writer.setdefault((line.label, rank), []).append(line)
    return [line for own in by_writer.values() for line in own]


class _Page:
    """Lines, squeezed into one text so that a phrase may run from one into the next."""

    def __init__(self, lines: list[RestoredLine]) -> None:
        self._lines = lines
        self._starts: list[int] = []
        parts: list[str] = []
        length = 0
        for line in lines:
            part = squeezed(line.text)
            if part[:1].isdigit() and parts and parts[-1][-1:].isdigit():
                part = f"\0{part}"
            self._starts.append(length)
            parts.append(part)
            length += len(part)
        self._parts = parts
        self._text = "".join(parts)

    def line_at(self, position: int) -> RestoredLine:
        return self._lines[self._index(position)]

    def messages(self) -> Iterator[list[_Hit]]:
        hits = [*self._exceptions(), *(hit for sign in SIGNS for hit in self._hits(sign))]
        message: list[_Hit] = []
        for hit in sorted(hits, key=lambda hit: hit.start):
            if message and not self._continues(message, hit):
                yield message
                message = []
            message.append(hit)
        if message:
            yield message

    def sighting(self, hits: list[_Hit], file: str) -> Sighting:
        first = self._index(hits[0].start)
        line = self._lines[first]
        names = frozenset(hit.sign.name for hit in hits)
        fields = {key: value for hit in reversed(hits) for key, value in hit.fields.items()}
        fields = (line.writer or {}) | fields
        for key in _RANK_FIELDS:
            if not 0 <= int(fields.get(key, 0)) < MAX_RANKS:
                del fields[key]
        telling = min(hits, key=lambda hit: (not hit.sign.symptom, _ORDER[hit.sign]))
        raised = "exception" in names
        # A warning quotes the error that it met, and is still only a warning.
        weak = not raised and (telling.sign.weak or "store_warning" in names)
        if "relay" in fields and not (raised or telling.sign.outside):
            fields.setdefault("host", fields["relay"])
        last = self._index(hits[-1].end - 1)
        if telling.sign.name.startswith("torchrun_") and (agent := _AGENT.match(line.text)):
            fields["agent_pid"] = agent[1]
        return Sighting(
            file=file,
            line=line.number,
            text=self._quote(hits[0], telling) + self._last_error(hits, telling),
            signs=_shared(names),
            sign=telling.sign,
            fields=fields,
            symptom=telling.sign.symptom,
            weak=weak or telling.sign.aftermath,
            rank=int(fields["worker"]) if line.rank is None and "worker" in fields else line.rank,
            label=line.label,
            at_s=second_of_year(fields["when"]) if "when" in fields else line.at_s,
            uncaught=(raised and line.rank is not None) or "watchdog_exit" in names,
            stands_for_many=any(
                "across cluster]" in each.text for each in self._lines[first : last + 2]
            ),
        )

    def _index(self, position: int) -> int:
        return bisect_right(self._starts, position) - 1

    def _hits(self, sign: Sign) -> list[_Hit]:
        """Where two of a sign's phrases match the same words, the first listed is taken."""
        taken = bytearray()
        hits = []
        for phrase in sign.phrases:
            if phrase.anchor not in self._text:
                continue
            taken = taken or bytearray(len(self._text))
            for match in phrase.pattern.finditer(self._text):
                start, end = match.span()
                if taken.find(1, start, end) < 0:
                    taken[start:end] = b"\1" * (end - start)
                    hits.append(_Hit(start, end, sign, match.groupdict()))
        return hits

    def _exceptions(self) -> Iterator[_Hit]:
        """The last lines of tracebacks, each with the call into torch.distributed that raised."""
        open_tracebacks: dict[tuple[object, ...], dict[str, str]] = {}
        workers: dict[tuple[int | None, int | None], str | None] = {}
        for start, line, part in zip(self._starts, self._lines, self._parts, strict=True):
            # Some frameworks sign every line of a traceback, and some only the first.
            stream, text = (line.rank, line.label), line.text
            worker = (line.writer or {}).get("worker")
            if "Traceback (most" in text:
                workers[stream] = worker
            writer = (*stream, worker or workers.get(stream))
            if "Traceback (most" in text:
                ignored = "ignored" in open_tracebacks.get(writer, ())
                open_tracebacks[writer] = {"ignored" if ignored else "traced": ""}
                open_tracebacks[writer] |= line.writer or {}
            elif "Exception ignored" in text:
                open_tracebacks[writer] = {"ignored": ""}
            if _FRAME.search(part):
                fields = open_tracebacks.setdefault(writer, {"traced": ""})
                fields["framed"] = ""
                if call := _CALL.search(part):
                    fields.setdefault("function", call[1])
                if "distributed/elastic/agent" in part or "distributed/elastic/rendez" in part:
                    fields["agent"] = ""
            if writer in open_tracebacks and (place := _TELLING_FRAME.search(part)):
                open_tracebacks[writer][f"under {place[0]}"] = ""
            may_raise = "Error" in text or "Exception" in text or "Int" in text or "Stop" in text
            matches = list(_EXCEPTION.finditer(text)) if may_raise else []
            if not matches and "framed" in open_tracebacks.get(writer, ()):
                matches = list(_OTHERWISE_NAMED.finditer(text))
            for match in matches:
                is_head = not text[: match.start()].strip()
                if writer in open_tracebacks or is_head or match["exception"] == "RuntimeError":
                    fields = open_tracebacks.pop(writer, {}) | match.groupdict()
                    at = start + len(squeezed(text[: match.start()]))
                    yield _Hit(at, at + len(squeezed(match[0])), EXCEPTION, fields)
                    break

    def _continues(self, message: list[_Hit], hit: _Hit) -> bool:
        signs = [each.sign for each in message]
        is_over = (
            signs[0].role == "alone" or signs[-1].name == "progress" or len(signs) > _MOST_PARTS
        )
        if is_over or hit.sign is EXCEPTION or hit.sign.role == "alone":
            return False
        first, last = self._index(message[0].start), self._index(hit.start)
        writer = self._lines[first]
        for line in self._lines[first + 1 : last + 1]:
            if line.opens or line.rank not in (None, writer.rank) or line.label != writer.label:
                return False
        gap = hit.start - max(each.end for each in message)
        if hit.sign in signs:
            # Another phrase of the same message, unless the fields say it is a second message.
            seen = {key for each in message for key in each.fields}
            return first == last and gap <= _NEAR and seen.isdisjoint(hit.fields)
        if hit.sign.name in ("prefix", "nccl_warning"):
            return first == last and signs == [EXCEPTION]
        wrapped = any(sign.role == "wrapper" for sign in signs)
        if signs == [EXCEPTION] and first != last:
            # Any exception is a wrapper, so only what follows at once is taken as its text.
            return (
                gap <= _NEAR
                and not hit.sign.outside
                and hit.start - self._starts[first] <= 2 * _NEAR
                and not (self._lines[last].rank is None and writer.rank is not None and gap > 20)
            )
        if wrapped:
            return gap <= _WITHIN_WRAPPER
        symptoms = {sign.symptom for sign in (*signs, hit.sign)} - {None}
        return gap <= _NEAR and (first == last or len(symptoms) < 2)

    def _quote(self, first: _Hit, telling: _Hit) -> str:
        """The words that tell most, with as much of their line as fits."""
        index = self._index(telling.start)
        last = self._index(telling.end - 1) if telling.sign.role == "alone" else index
        text, begin = self._lines[index].text, 0
        if len(text) > _LONGEST_QUOTE:
            # Squeezing shortens a line about evenly, which is enough to find the place again.
            offset = max(first.start, telling.start - 200) - self._starts[index]
            begin = max(0, offset * len(text) // len(self._parts[index]) - 80)
        end = begin + _LONGEST_QUOTE
        following = (line.text[:_LONGEST_QUOTE] for line in self._lines[index + 1 : last + 1])
        quote = " ".join(" ".join([text[begin:end], *following]).split())
        return "..." * (begin > 0) + quote[:_LONGEST_QUOTE] + "..." * (end < len(text))

    def _last_error(self, hits: list[_Hit], telling: _Hit) -> str:
        """torch's words for an NCCL error are general. NCCL's own follow, if it had any."""
        hit = next((hit for hit in hits if hit.sign.name == "last_error"), None)
        if hit is None or telling.sign.role != "wrapper":
            return ""
        heading, line = self.line_at(hit.start), self.line_at(hit.end - 1)
        is_own = line is not heading and line.rank == heading.rank and not line.opens
        if not is_own or "Exception raised from" in line.text:
            return ""
        return " Last error: " + " ".join(line.text[:_LONGEST_QUOTE].split())


@cache
def _shared(names: frozenset[str]) -> frozenset[str]:
    """One copy of each combination, as a large job has a hundred thousand sightings."""
    return names
