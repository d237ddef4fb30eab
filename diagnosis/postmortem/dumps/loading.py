"""Reads a Flight Recorder dump: the collectives and transfers that one rank enqueued."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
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
_COUNT = re.compile(r"\d{1,18}", re.ASCII)
_ENDS = re.compile(r" (\d{1,6})(?:->|<-)(\d{1,6})$")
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
    group: str
    order: int
    """Its place among all of its rank's calls."""
    has_started: bool
    """Only known with TORCH_NCCL_ENABLE_TIMING."""
    created_s: float | None
    ends: tuple[int, int] | None
    """For a transfer, its own rank and its peer's, within the group."""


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
    last_group: str | None
    enqueued: dict[str, int]
    """torch's count for each group, which outlasts the entries. Transfers upset it."""
    is_whole: bool
    """Whether it holds every call since the job began."""


class _RawEntry(BaseModel):
    """An entry as torch writes it: the keys that are read, under their names from 2.2 on."""

    profiling_name: _Short = ""
    seq: _Number = Field(0, validation_alias=AliasChoices("collective_seq_id", "seq_id"))
    process_group: Annotated[list[_Short], Field(max_length=2)] = []
    pg_id: _Number = 0
    record_id: _Number | None = None
    p2p_seq_id: _Number = 0
    time_created_ns: _Number | None = None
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
    transfers, last_group = [], None
    for entry in _entries(recorded):
        if entry.op in ("send", "recv"):
            transfers.append(entry)
        elif entry.op not in POINT_TO_POINT or entry.is_pending:
            last_group = entry.group
            collectives.setdefault(entry.group, {})[entry.seq] = entry
    members = _members(content)
    return Dump(
        file=source.name,
        rank=rank,
        backend=recorded[-1].profiling_name.partition(":")[0] if recorded else "",
        members=members,
        collectives=collectives,
        transfers=transfers,
        last_group=last_group,
        enqueued=_enqueued(content, recorded, members),
        is_whole=[each.record_id for each in recorded] == list(range(len(recorded))),
    )


def _entries(recorded: list[_RawEntry]) -> Iterator[DumpedCall]:
    """The transfers of a batch share a number, and only the batch's own entry has their state."""
    batches = {(_group(each), each.p2p_seq_id): each for each in recorded if _is_batch(each)}
    sizes = Counter((_group(each), each.p2p_seq_id) for each in recorded if each.is_p2p)
    for order, each in enumerate(recorded):
        entry, key = _entry(each, order), (_group(each), each.p2p_seq_id)
        if entry.op in ("send", "recv") and key in batches:
            yield entry._replace(is_pending=_entry(batches[key], order).is_pending)
        elif each.is_p2p and each.p2p_seq_id and sizes[key] > 1 and key not in batches:
            yield entry._replace(is_pending=False)  # A dump of active calls leaves out the batch.
        elif not _is_batch(each):
            yield entry


def _is_batch(entry: _RawEntry) -> bool:
    return entry.is_p2p and entry.profiling_name.endswith("coalesced")


def _group(entry: _RawEntry) -> str:
    return entry.process_group[0] if entry.process_group else str(entry.pg_id)


def _enqueued(
    content: object, recorded: list[_RawEntry], members: dict[str, RankSet]
) -> dict[str, int]:
    """The counts are filed under a rank's own numbers for its groups, in their order of making."""
    status = content.get("pg_status") if isinstance(content, dict) else None
    rows = status.items() if isinstance(status, dict) else ()
    counts = {
        int(key): int(count)
        for key, row in rows
        if isinstance(row, dict)
        and _COUNT.fullmatch(str(key))
        and isinstance(count := row.get("last_enqueued_collective"), int | str)
        and _COUNT.fullmatch(str(count))
    }
    names = {each.pg_id: _group(each) for each in recorded}
    if len(counts) == len(members) and all(map(_COUNT.fullmatch, members)):
        in_order = dict(zip(sorted(counts), sorted(members, key=int), strict=True))
        names = in_order if names.items() <= in_order.items() else names
    return {names[key]: count for key, count in counts.items() if key in names}


def _entry(entry: _RawEntry, order: int) -> DumpedCall:
    name = entry.profiling_name.rpartition(":")[2]
    op = op_named(name) or "a collective"
    signature = op
    # A list's shapes are not recorded alike by all backends.
    of_list = op in ("all_gather", "reduce_scatter") and not name.endswith("_base")
    if op in SAME_SIZE_EVERYWHERE and not of_list:
        shapes, dtypes = _items(entry.input_sizes, list), _items(entry.input_dtypes, str)
        sizes = ([size for size in _items(shape, int) if 0 <= size < 2**48] for shape in shapes)
        numel = sum(map(math.prod, sizes))
        signature = f"{op} of {numel:,} {dtypes[0][:20] if dtypes else 'elements'}"
    pending: bool | None = entry.state != "completed" and not entry.retired
    if entry.retired and entry.state != "completed":
        pending = None
    timeout_s = entry.timeout_ms / 1000 if entry.timeout_ms and entry.timeout_ms > 0 else None
    ends = _ENDS.search(name)
    return DumpedCall(
        seq=entry.p2p_seq_id or entry.seq if op in ("send", "recv") else entry.seq,
        op=op,
        signature=signature,
        is_pending=pending,
        timeout_s=timeout_s,
        place=_place(entry.frames),
        group=_group(entry),
        order=order,
        has_started=entry.state == "started",
        created_s=entry.time_created_ns / 1e9 if entry.time_created_ns else None,
        ends=(int(ends[1]), int(ends[2])) if ends else None,
    )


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
