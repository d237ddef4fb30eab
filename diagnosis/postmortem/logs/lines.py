"""Undoes what terminals, launchers and pasting do to a log, and says who wrote each line."""

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from hangsim.diagnosis.catalogue.signs import VOCABULARIES

# An escape byte is often lost or spelled out on the way. Bare "[0m" is known by its ending.
_COLOUR = re.compile(rb"\x1b(?:\[[0-?]{0,32}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,512}\x07|\(B)")
_SPELLED_COLOUR = re.compile(r"(?:\^\[|\\x1b|\\u001b|\\033|#033|\u241b|\ufffd)?\[[\d;]{1,16}m")
_JSON_ESCAPE = re.compile(r'\\u00([2-7][0-9a-fA-F])|(?:\\r)?\\n|\\[t"]')
_ENTITY = re.compile(r"&(?:lt|gt|amp|quot|nbsp|#\d{2,3}|#x[0-9a-f]{2});")
_INVISIBLE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\xad\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff\ufffd]"
)
_BAR = re.compile(
    r"(?:\r[^\r\n\[\]%]{0,80}?|(?<!\d))\d{1,3}%\|[^|\r\n]{0,400}\|"
    r"[^\[\r\n]{0,60}\[[^\[\]\r\n]{0,300}\]"
)
_TRANSPORT = re.compile(
    r"""(?:
        \d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-]\d\d:?\d\d)\s(?:std(?:out|err)\ [FP]\ )?  # Kubernetes
      | \[pod/[^\]]{1,200}\]\ ?
      | \([^()]{0,120}pid=\d{1,9}[^()]{0,80}\)\ ?                       # Ray
      | (?<!>:)\ {0,5}(?P<task>\d{1,6}):(?:\ |$)                        # srun --label
      | \[default(?P<tee>\d{1,3})\]:                                    # torchrun --tee
      | \[(?:\d{1,6},)?(?:mpirank:)?(?P<mpi>\d{1,6})                    # mpirun --tag-output,
        (?:,algo-\d{1,4})?\]<std(?:out|err)>:                           # and SageMaker's
      | (?<!>:)(?=[a-z.-]{0,63}\d|localhost)[a-z0-9][a-z0-9.-]{0,63}:(?:\ |$)  # pdsh
      | [\w.-]{1,63}\ {1,16}\|\ (?=\[|Traceback)                        # docker compose
      | >\                                                              # a quotation
    ){1,6}""",
    re.VERBOSE | re.ASCII,
)
# `torchrun --tee --role rank` puts the local rank first, in the same form. The last is torch's.
_SPEAKER = r"(?:\[rank\d{1,6}\]:\ ?)*\[rank(?P<rank>\d{1,6})\]:"
_HEADER = (
    r"\[[EWIF](?:\d{3,4}\ [\d:.]{8,18})?\ [\w.]{1,40}:\d{1,6}\]"
    r"|[EWI]\d{4}\ \d\d:\d\d:\d\d\.\d{6}\ "
    r"|\[\d{4}-\d\d-\d\d\ \d\d:\d\d:\d\d[,.\d]{0,8}\]"
    r"|Traceback\ \(most"
)
_START = re.compile(f"{_SPEAKER}|{_HEADER}", re.ASCII)
_STAMP = re.compile(r"\[?(?:[EWIF]|\d{4}-)(\d\d?)-?(\d\d)[ T](\d\d):(\d\d):(\d\d)", re.ASCII)
_TORCHRUN = re.compile(r"torch.distributed.(?:run\b|elastic.multiprocessing.api)")
_PREFIXES = [each.prefix for each in VOCABULARIES if each.prefix]
_PREFIX_CHARS = 200
_NO_DIGITS = str.maketrans("", "", "0123456789")
_RAISED = re.compile(r"[\w.]{0,100}(?:Error|Exception):")


@dataclass(slots=True)
class RestoredLine:
    """What one writer wrote at once, without the prefixes that others put before it."""

    number: int
    text: str
    counts: bool = True
    """False for a line that is only context for its neighbours."""
    rank: int | None = None
    label: int | None = None
    """srun's task or torchrun's local rank, either of which may or may not be the rank."""
    opens: bool = False
    """Whether a logger's header shows that a new message starts here."""
    writer: dict[str, str] | None = None
    """What a library's own prefix says of it: its `worker`, `host` or `writer_pid`."""

    @property
    def at_s(self) -> int | None:
        """torch's fractions are out of step with its seconds, and so are left out."""
        return second_of_year(self.text) if self.opens else None


def second_of_year(text: str) -> int | None:
    """Roughly, of the stamp that a text starts with."""
    if stamp := _STAMP.match(text):
        month, day, hours, minutes, seconds = map(int, stamp.groups())
        day += sum((31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30)[: max(0, month - 1)])
        return ((day * 24 + hours) * 60 + minutes) * 60 + seconds
    return None


def without_colours(data: bytes) -> bytes:
    return _COLOUR.sub(b"", data) if b"\x1b" in data else data


def lines_of(parts: Iterable[tuple[bytes, int, bool]]) -> list[RestoredLine]:
    """From stretches of a log, each with its first line's number and whether it counts."""
    rows = [row for data, first, counts in parts for row in _rows(data, first, counts)]
    if any(line.rank is not None for line, _ in rows) and _tags_are_nodes(rows):
        for line, _ in rows:
            line.rank, line.label = None, line.rank if line.label is None else line.label
    return list(_by_writer(_unwrapped(rows)))


def _tags_are_nodes(rows: list[tuple[RestoredLine, int]]) -> bool:
    """mpirun's tag is no rank where it starts one torchrun on each node."""
    return any(
        _TORCHRUN.search(line.text)
        or ((own := _START.match(line.text)) and own["rank"] and int(own["rank"]) != line.rank)
        for line, _ in rows
        if line.rank is not None
    )


def _rows(data: bytes, first: int, counts: bool) -> Iterator[tuple[RestoredLine, int]]:
    """Each row as a terminal would show it, and its width."""
    text = without_colours(data).decode(errors="ignore").replace("\xa0", " ")
    text = _INVISIBLE.sub("", _SPELLED_COLOUR.sub("", text))
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]).replace("\n", " "), text)
    if "%|" in text:
        text = _BAR.sub("", text)
    for number, stored in enumerate(text.split("\n"), first):
        if "\\" in stored:
            stored = _JSON_ESCAPE.sub(_unescaped, stored)
        for row in filter(str.strip, stored.split("\r")):
            line = RestoredLine(number, row, counts)
            if prefix := _TRANSPORT.match(row):
                line.text = row[prefix.end() :]
                label = prefix["tee"] or prefix["task"]
                line.label = int(label) if label else None
                line.rank = int(prefix["mpi"]) if prefix["mpi"] else None
            found = (each.search(row, 0, _PREFIX_CHARS) for each in _PREFIXES)
            if own := {k: v for each in found if each for k, v in each.groupdict().items()}:
                line.writer, line.opens = own, "writer_pid" in own
            yield line, len(row)


def _unescaped(escape: re.Match[str]) -> str:
    """Log shippers and `repr` put a whole message in one string."""
    if escape[1]:
        return chr(int(escape[1], 16))
    return {"n": "\r", "t": " ", '"': '"'}[escape[0][-1]]


def _unwrapped(rows: list[tuple[RestoredLine, int]]) -> list[RestoredLine]:
    """Joins the rows of a text that was wrapped to a width, between words or within them."""
    width = max((length for line, length in rows if " " in line.text.strip()), default=0)
    if not 20 <= width <= 260:
        return [line for line, _ in rows]
    continues = [
        length + len(following.text.split(" ", 1)[0]) >= width
        and following.text[:8].translate(_NO_DIGITS) != line.text[:8].translate(_NO_DIGITS)
        and not _START.match(following.text)
        and not (_RAISED.match(following.text) and not line.text.rstrip().endswith("]:"))
        for (line, length), (following, _) in pairwise(rows)
    ]
    cut = [row for row, joined in zip(rows, continues, strict=False) if joined]
    # The longest message of a log fills the width too, as often as it is repeated.
    if len({line.text.translate(_NO_DIGITS) for line, _ in cut}) < 2:
        return [line for line, _ in rows]
    full = [length for _, length in cut]
    # Rows that nearly all fill the width were cut within words, and so lost no space.
    glue = "" if full.count(width) > 0.7 * len(full) else " "
    lines = [rows[0][0]]
    for (line, _), joined in zip(rows[1:], continues, strict=True):
        if joined:
            lines[-1].text += glue + line.text
        else:
            lines.append(line)
    return lines


def _by_writer(rows: list[RestoredLine]) -> Iterator[RestoredLine]:
    """Splits a row wherever a writer starts, and mends a line that another cut in two."""
    interrupted: RestoredLine | None = None
    for row in rows:
        lines = _split(row)
        if interrupted and not _START.match(row.text) and not _RAISED.match(row.text):
            interrupted.text += lines.pop(0).text
        if interrupted:
            yield interrupted
        interrupted = None
        if len(lines) == 2 and lines[1].text.endswith(".") and lines[0].text[-1:] not in ". ":
            interrupted = lines.pop(0)
        yield from lines
    if interrupted:
        yield interrupted


def _split(row: RestoredLine) -> list[RestoredLine]:
    lines, position = [replace(row)], 0
    for start in _START.finditer(row.text):
        lines[-1].text = row.text[position : start.start()]
        if lines[-1].text.strip():
            # A logger may introduce a traceback on its own line.
            is_own = start[0].startswith("Traceback") and len(lines) == 1
            lines.append(replace(row, opens=False, writer=row.writer if is_own else None))
        if start["rank"]:
            lines[-1].rank, position = int(start["rank"]), start.end()
        else:
            lines[-1].opens, position = True, start.start()
    lines[-1].text = row.text[position:]
    return lines
