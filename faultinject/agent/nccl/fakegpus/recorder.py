"""torch's Flight Recorder, for the calls of emulated NCCL."""

from __future__ import annotations

import itertools
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from ....protocol.profile import RecorderProfile
from ...cuda.gpu import streams
from ...cuda.gpu.memory import place_of, tensors_in
from ...tracking import frames
from ..group import EmulatedGroup
from ..work import EmulatedWork

_FORMAT = "2.10"
#: The recorder's name for each operator, where it is not the call's own.
_NAMES = {
    "_allgather_base_": "_all_gather_base",
    "_reduce_scatter_base_": "_reduce_scatter_base",
    "allreduce_coalesced_": "allreduce_coalesced",
    "allgather_into_tensor_coalesced_": "all_gather_into_tensor_coalesced",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor_coalesced",
    "barrier": "all_reduce_barrier",
}
_AGENT = __file__.rpartition("nccl")[0]


class FlightRecorder:
    """The latest calls of a rank, in the format that `torchfrtrace` reads."""

    def __init__(self, nccl_version: str) -> None:
        self._nccl_version = nccl_version
        self._entries: deque[dict[str, Any]] = deque()
        #: By record, what is ahead of an unfinished call on its GPU. Only with timing on.
        self._ahead: dict[int, streams.Task | None] = {}
        self._numbers = itertools.count()
        self._configs: dict[str, dict[str, str]] = {}
        self._statuses: dict[str, dict[str, int]] = {}

    def record(
        self, work: EmulatedWork, group: EmulatedGroup, rules: RecorderProfile
    ) -> dict[str, Any]:
        call, process_group = work.call, work.call.process_group
        name, description = process_group.group_name, process_group.group_desc
        is_transfer = call.name in ("send", "recv")
        collectives = call.group.sequences.get(None, 0)
        inputs, outputs = _operands(work)
        entry: dict[str, Any] = {
            "record_id": next(self._numbers),
            "pg_id": group.number,
            "process_group": (name, description),
            "collective_seq_id": collectives,
            "p2p_seq_id": group.transfers,
            "op_id": collectives + group.transfers,
            "is_p2p": is_transfer,
            "profiling_name": f"nccl:{_name(work)}",
            "input_sizes": [shape for shape, _ in inputs],
            "input_dtypes": [dtype for _, dtype in inputs],
            "output_sizes": [shape for shape, _ in outputs],
            "output_dtypes": [dtype for _, dtype in outputs],
            "state": "scheduled",
            "retired": False,
            "time_created_ns": time.time_ns(),
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": None,
            "timeout_ms": round(work.timeout_s * 1000),
            "thread_id": str(threading.get_ident()),
            "thread_name": "python",
            "frames": frames.trail(sys._getframe()),
        }
        if rules.is_timed:
            index = max(map(place_of, tensors_in(call.args, [])), default=-1)
            self._ahead[entry["record_id"]] = streams.current(None if index < 0 else index).tail
        self._entries.append(entry)
        while len(self._entries) > rules.entries:
            self._entries.popleft()
        self._configs[name] = {"name": name, "desc": description, "ranks": str(group.members)}
        unstarted = {"last_started_collective": -1, "last_completed_collective": -1}
        status = self._statuses.setdefault(str(group.number), unstarted)
        status["last_enqueued_collective"] = work.sequence
        return entry

    def retire(self, entry: dict[str, Any]) -> None:
        self._ahead.pop(entry["record_id"], None)
        entry.update(state="completed", retired=True, time_discovered_completed_ns=time.time_ns())
        self._statuses[str(entry["pg_id"])]["last_completed_collective"] = _sequence(entry)

    def pickled(self) -> bytes:
        entries = [{**each, "frames": _frames(each["frames"])} for each in list(self._entries)]
        statuses = {number: dict(each) for number, each in list(self._statuses.items())}
        for entry in self._started(entries):
            entry.update(state="started", time_discovered_started_ns=time.time_ns())
            statuses[str(entry["pg_id"])]["last_started_collective"] = _sequence(entry)
        dump = {
            "version": _FORMAT,
            "comm_lib_version": self._nccl_version,
            "pg_config": dict(self._configs),
            "pg_status": statuses,
            "entries": entries,
        }
        return pickle.dumps(dump, protocol=2)

    def _started(self, entries: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """A group's collectives share a stream, so only the oldest can have begun."""
        ahead, busy = dict(self._ahead), set()
        for entry in entries:
            if entry["retired"] or entry["record_id"] not in ahead:
                continue
            stream = entry["pg_id"], entry["is_p2p"] and entry["profiling_name"]
            task = ahead[entry["record_id"]]
            if stream not in busy and (task is None or task.is_done):
                yield entry
            busy.add(stream)


def _sequence(entry: dict[str, Any]) -> int:
    return int(entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"])


def _name(work: EmulatedWork) -> str:
    call = work.call
    if call.name in ("send", "recv"):
        return f"{call.name} {work.index}{'->' if call.name == 'send' else '<-'}{call.peer}"
    return _NAMES.get(call.operator._opname, call.name)


def _operands(work: EmulatedWork) -> list[list[tuple[list[int], str]]]:
    """The inputs and the outputs, each with its sizes and its type."""
    call = work.call
    if call.name == "barrier":
        return [[([1], "Float")]] * 2
    outputs = tensors_in(call.args[:1], [])
    inputs = tensors_in(call.args[1:2], []) or ([] if call.name == "scatter" else outputs)
    described = [[_described(each) for each in side] for side in (inputs, outputs)]
    if call.name in ("gather", "scatter"):
        return [described[call.name == "scatter"][:1], [([0], "Float")]]
    # A list with a tensor for each member is handed to NCCL as one.
    listed = {"allgather_": 1, "reduce_scatter_": 0}.get(call.operator._opname)
    if listed is not None:
        shape, dtype = described[listed][0]
        described[listed] = [([len(described[listed]), *shape], dtype)]
    return described


def _described(tensor: Any) -> tuple[list[int], str]:
    kind = torch._C.TensorBase.type(tensor)
    return list(tensor.shape), kind.removeprefix("torch.").removesuffix("Tensor")


def _frames(trail: frames.Trail) -> list[dict[str, Any]]:
    return [
        {"name": function, "filename": file, "line": line}
        for file, line, function in frames.describe(trail)
        if not file.startswith(_AGENT)
    ]
