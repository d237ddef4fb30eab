"""Reads a Flight Recorder dump: the collectives that one rank enqueued."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from hangsim.scenarios import RankSet

from ..operations import POINT_TO_POINT, SAME_SIZE_EVERYWHERE, op_named
from ..sources import InputFile, Unreadable
from . import plaindata

MOST_BYTES = 2**25
MOST_ENTRIES = 200_000

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(
    rb'(?:\xef\xbb\xbf)?\s*\{\s*"(?:comm_lib_version|entries|nccl_comm_state|pg_config|pg_status'
    rb'|version"\s*:\s*"\d\.\d+"\s*,\s*"(?:pg_config|comm_lib_version|entries|pg_status))"'
)
_Short = Annotated[str, Field(max_length=200)]
_Number = Annotated[int, Field(ge=-1, le=2**63)]


class DumpedCall(NamedTuple):
    """A collective or transfer that a rank enqueued, as its Flight Recorder noted it."""

    seq: int
    op: str
    signature: str
    """Equal for the calls of one collective."""
    is_pending: bool | None
    """None on gloo, which marks a call that timed out just as one that finished."""
    timeout_s: float | None
    place: str
    """Where the script made the call, if stacks were recorded."""


@dataclass(frozen=True)
class Dump:
    """What one rank's Flight Recorder held: its process groups, and its latest calls in each."""

    file: str
    rank: int
    backend: str
    members: dict[str, RankSet]
    collectives: dict[str, dict[int, DumpedCall]]
    """By group and sequence number."""
    transfers: list[DumpedCall]
    """The sends and receives that are pending."""
    last_group: str | None


class _RawEntry(BaseModel):
    """An entry as torch writes it: the keys that are read, under their names from 2.2 on."""

    profiling_name: _Short = ""
    seq: _Number = Field(0, validation_alias=AliasChoices("collective_seq_id", "seq_id"))
    process_group: Annotated[list[_Short], Field(max_length=2)] = []
    pg_id: _Number = 0
    input_sizes: Any = None
    input_dtypes: Any = None
    state: _Short = ""
    retired: bool = False
    is_p2p: bool = False
    timeout_ms: _Number | None = None
    frames: Any = None


def is_dump(start: bytes) -> bool:
    # Without its NULs, JSON is known in each of the encodings that `json.loads` takes.
    return bool(_PICKLE.match(start) or _JSON.match(start.replace(b"\0", b"")))


def read(source: InputFile, chunks: Iterable[bytes]) -> Dump:
    try:
        content = _content(chunks)
        entries = content.get("entries") or [] if isinstance(content, dict) else content
        known = isinstance(content, list) or (
            isinstance(content, dict) and {"entries", "pg_config", "pg_status"} & content.keys()
        )
        if not known or not isinstance(entries, list):
            raise ValueError("it has no list of entries")
        if len(entries) > MOST_ENTRIES:
            raise ValueError(f"it has more than {MOST_ENTRIES:,} entries, which is the limit")
        return _dump(source, content, [_RawEntry.model_validate(entry) for entry in entries])
    except Unreadable:
        raise
    except ValidationError as error:
        key = next(iter(error.errors(include_input=False)[0]["loc"]), "form")
        problem = f"an entry's {key} is not as torch writes it"
    except (ValueError, RecursionError) as error:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    raise Unreadable(
        f"{source.name}: this is no Flight Recorder dump: {problem[:200]}. "
        "Name the files that torch wrote, whole."
    )


def _content(chunks: Iterable[bytes]) -> object:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB, which is the limit")
    return plaindata.loads(bytes(data)) if _PICKLE.match(data) else json.loads(data)


def _dump(source: InputFile, content: object, recorded: list[_RawEntry]) -> Dump:
    number = re.search(r"(?<!\d)(\d{1,6})(?:\.\w+)*$", source.name)
    rank = source.rank if source.rank is not None or not number else int(number[1])
    if rank is None:
        raise Unreadable(
            f"{source.name}: a dump does not say whose it is. End its name in the rank: rank_3."
        )
    collectives: dict[str, dict[int, DumpedCall]] = {}
    transfers, group = [], None
    for each in recorded:
        entry = _entry(each)
        if each.is_p2p or entry.op in ("send", "recv"):
            transfers += [entry] * bool(entry.is_pending)
        elif entry.op not in POINT_TO_POINT or entry.is_pending:
            group = each.process_group[0] if each.process_group else str(each.pg_id)
            collectives.setdefault(group, {})[entry.seq] = entry
    backend = recorded[-1].profiling_name.partition(":")[0] if recorded else ""
    return Dump(source.name, rank, backend, _members(content), collectives, transfers, group)


def _entry(entry: _RawEntry) -> DumpedCall:
    name = entry.profiling_name.rpartition(":")[2]
    op = op_named(name) or "a collective"
    signature = op
    if op in SAME_SIZE_EVERYWHERE or (name.endswith("_base") and op != "all_to_all"):
        shapes, dtypes = _items(entry.input_sizes, list), _items(entry.input_dtypes, str)
        sizes = ([size for size in _items(shape, int) if 0 <= size < 2**48] for shape in shapes)
        numel = sum(map(math.prod, sizes))
        signature = f"{op} of {numel:,} {dtypes[0][:20] if dtypes else 'elements'}"
    pending: bool | None = entry.state != "completed" and not entry.retired
    if entry.retired and entry.state != "completed":
        pending = None
    timeout_s = entry.timeout_ms / 1000 if entry.timeout_ms and entry.timeout_ms > 0 else None
    return DumpedCall(entry.seq, op, signature, pending, timeout_s, _place(entry.frames))


def _items(value: object, kind: type) -> list[Any]:
    """The first few items of a kind. A pickle can refer to one long list from every entry."""
    listed = value[:16] if isinstance(value, list | tuple) else []
    return [item for item in listed if isinstance(item, kind)]


def _place(frames: object) -> str:
    for frame in _items(frames, dict):
        file, line = frame.get("filename"), frame.get("line")
        if isinstance(file, str) and isinstance(line, int) and "/torch/" not in file[-200:]:
            return f"{file[-200:]}:{line}"
    return ""


def _members(content: object) -> dict[str, RankSet]:
    config = content.get("pg_config") if isinstance(content, dict) else None
    members: dict[str, RankSet] = {}
    budget = MOST_BYTES
    for name, group in config.items() if isinstance(config, dict) else ():
        ranks = group.get("ranks") if isinstance(group, dict) else None
        if isinstance(ranks, str | list) and (budget := budget - len(ranks)) > 0:
            listed = re.findall(r"\d{1,6}", ranks) if isinstance(ranks, str) else ranks
            numbers = (int(rank) for rank in listed if isinstance(rank, int) or ranks is not listed)
            # gloo files the default group under the empty name.
            members[str(name) or "0"] = RankSet(rank for rank in numbers if 0 <= rank < 2**20)
    return members
