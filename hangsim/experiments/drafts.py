"""The small jobs that end in each symptom, fitted to a diagnosis. The likeliest comes first."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from hangsim.diagnosis.postmortem import Diagnosis
from hangsim.scenarios import RankSet, format_duration
from hangsim.scenarios.steps import OPS

Fields = dict[str, Any]

_MOST_RANKS = 8
_MONITORED = "monitored_barrier"


@dataclass(frozen=True)
class Draft:
    """A scenario's parts, and the guess that it rests on."""

    assumption: str
    program: list[Fields]
    faults: list[Fields] = field(default_factory=list)
    cluster: Fields = field(default_factory=dict)
    stack: Fields = field(default_factory=dict)
    timeouts: Fields = field(default_factory=dict)


class Drafts:
    """The small jobs that might fail as a diagnosed one did, with as few ranks as that takes."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis
        named = diagnosis.culprits[0] if diagnosis.culprits else None
        self.culprit = named if named is not None and named < _MOST_RANKS else 1
        if "id_fetch" in diagnosis.signs or diagnosis.symptom == "store_lost":
            self.culprit = 0
        # With two ranks a mismatch is a tie, and both are blamed.
        outvoted = diagnosis.cause == "mismatch" and len(diagnosis.culprits) == 1
        self.ranks = max(self.culprit + 1, 2 + outvoted)
        self._victim = int(self.culprit == 0)
        self._op = diagnosis.op if diagnosis.op in OPS else "all_reduce"
        if diagnosis.symptom == "mismatch" and self._op in ("send", "recv"):
            self._op = "all_reduce"  # torch compares only collectives.
        self._timeout = exactly(diagnosis.timeout_s) if diagnosis.timeout_s else None

    def __iter__(self) -> Iterator[Draft]:
        shows, who = self._diagnosis.signs.__contains__, f"rank {self.culprit}"
        match self._diagnosis.symptom:
            case "collective_timeout":
                yield from self._collective_timeout()
            case "store_timeout":
                yield from self._store_timeout()
            case "rendezvous_timeout":
                yield from self._rendezvous_timeout()
            case "mismatch":
                # TORCH_DISTRIBUTED_DEBUG counts from 0.
                draft = self._mismatch(self._diagnosis.seq or 0)
                yield replace(draft, stack={"env": {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}})
            case "store_lost":
                yield Draft(
                    "Rank 0 hosts the store, and leaves while the others still need it.",
                    [*self._calls(1), {"op": "store_get", "key": "done"}],
                    [{"fault": "exit", "ranks": 0, "at": self._op}],
                    stack={"backend": "nccl", "launcher": "none"},
                )
            case "peer_lost":
                draft = self._struck(f"{who} leaves early, over sockets. It may have died.", "exit")
                yield replace(draft, cluster={"intra_node": "socket"})
            case "network_error":
                draft = self._struck(f"An InfiniBand link to {who} goes down.", "partition")
                cluster = {"nodes": self.ranks, "ranks_per_node": 1}
                yield from _also_eager(replace(draft, cluster=cluster, stack={"backend": "nccl"}))
            case "heartbeat_timeout":
                yield Draft(
                    f"Only the watchdog thread of {who} is stuck.",
                    [*self._calls(1), {"op": "work", "takes": self._times_timeout(3)}],
                    [{"fault": "watchdog_stall", "ranks": self.culprit, "at": "work"}],
                    stack={"backend": "nccl"},
                    timeouts={"heartbeat": self._timeout},
                )
            case "shm_exhausted":
                user = "a DataLoader" if shows("loader_shm") else "NCCL"
                yield Draft(
                    f"/dev/shm is 1MiB, too small for a communicator. In the log, {user} ran out.",
                    self._calls(1),
                    cluster={"shm": "1MiB"},
                    stack={"backend": "nccl"},
                )
            case "cuda_error":
                kinds = {"illegal_access": "illegal_access", "ecc": "ecc"}
                kinds["unhandled_cuda_error"] = "unhandled"
                kind = next((kind for sign, kind in kinds.items() if shows(sign)), "assert")
                yield self._struck(f"The GPU of {who} fails.", "cuda_error", kind=kind)
            case "oom":
                host = " In the log it was the host's." * shows("host_memory")
                yield self._struck(
                    f"{who} runs out of GPU memory between two collectives.{host}", "oom"
                )
            case "killed" if shows("time_limit"):
                program = [{"op": "init"}, {"op": "work", "takes": "2h"}]
                yield Draft("The job needs longer than its limit.", program, timeouts={"job": "1h"})
            case "killed":
                yield Draft(
                    f"The signal is SIGKILL, and {who} gets it while no collective is under way.",
                    [*self._calls(1), {"op": "work", "takes": "1m"}, self._call()],
                    [{"fault": "kill", "ranks": self.culprit, "at": "work"}],
                )
            case "setup_error" if shows("no_algorithm"):
                yield Draft(
                    "NCCL_ALGO allows only trees, and a broadcast has none.",
                    [{"op": "init"}, {"op": "broadcast"}],
                    stack={"backend": "nccl", "env": {"NCCL_ALGO": "Tree"}},
                )
            case "setup_error":
                yield Draft(
                    f"{who} skips init, which stands in for whatever went wrong in setting up.",
                    self._calls(1),
                    [{"fault": "skip", "ranks": self.culprit, "at": "init"}],
                    stack={"backend": "nccl"},
                )
            case _:
                yield self._struck(f"{who} raises between two collectives.", "error")

    def _collective_timeout(self) -> Iterator[Draft]:
        timeouts = {"process_group": self._timeout}
        who = f"rank {self.culprit}"
        if self._diagnosis.cause == "mismatch":
            yield replace(self._mismatch(self._nth - 1), timeouts=timeouts)
        hang = self._struck(f"{who} never comes to the call. It may only have been late.", "hang")
        if self._op == _MONITORED:
            yield replace(hang, stack={"backend": "gloo"})
        yield from _also_eager(replace(hang, timeouts=timeouts))
        stuck = self._struck(f"{who} queues the call, and its GPU never runs it.", "kernel_hang")
        yield from _also_eager(replace(stuck, timeouts=timeouts))

    def _store_timeout(self) -> Iterator[Draft]:
        timeouts = {"process_group": self._timeout}
        load = {"op": "work", "name": "load", "takes": self._times_timeout(2), "ranks": 0}
        if "id_fetch" in self._diagnosis.signs:
            init, *calls = self._calls(1)
            assumption = "Rank 0 is busy for longer than the timeout before the first collective."
            yield Draft(assumption, [init, load, *calls], timeouts=timeouts)
        program: list[Fields] = [
            {"op": "init"},
            load | {"ranks": self.culprit},
            {"op": "store_set", "key": "ready", "ranks": self.culprit},
            {"op": "store_get", "key": "ready"},
        ]
        yield Draft(f"rank {self.culprit} sets the key too late.", program, timeouts=timeouts)

    def _rendezvous_timeout(self) -> Iterator[Draft]:
        signs = self._diagnosis.signs
        late = 0 if "no_server" in signs and not self._diagnosis.culprits else self.culprit
        delay = {"fault": "delay", "ranks": late, "duration": self._times_timeout(4)}
        if self._diagnosis.launcher == "torchrun" or "rendezvous_timeout" in signs:
            yield Draft(
                f"The node of rank {late} starts too late. It may not have started at all.",
                self._calls(1),
                [delay | {"at": "rendezvous"}],
                cluster={"nodes": self.ranks, "ranks_per_node": 1},
                stack={"rendezvous": "c10d" if "rendezvous_timeout" in signs else None},
                timeouts={"rendezvous": self._timeout},
            )
        # Its store barrier is what keeps the others from going on to wait for NCCL's id.
        for env in (None, {"TORCH_DIST_INIT_BARRIER": 1}):
            yield Draft(
                f"rank {late} comes to init too late. It may not have started at all.",
                self._calls(1),
                [delay | {"at": "init"}],
                stack={"launcher": "none", "env": env},
                timeouts={"process_group": self._timeout},
            )

    def _mismatch(self, after: int) -> Draft:
        other = "broadcast" if self._op == "all_reduce" else "all_reduce"
        odd = self.culprit if self.ranks > 2 else 1
        rest = str(RankSet(range(self.ranks)) - RankSet([odd]))
        return Draft(
            f"rank {odd} calls {other} in place of {self._op}. The real call may be another.",
            [*self._calls(after), self._call() | {"ranks": rest}, {"op": other, "ranks": odd}],
        )

    @property
    def _nth(self) -> int:
        """Of an unnumbered call, the second: the first builds the communicator, and differs."""
        return self._diagnosis.seq or 2

    def _struck(self, assumption: str, fault: str, **options: object) -> Draft:
        """A job whose culprit has a fault at the call that the log names."""
        op = {"send": "recv", "recv": "send"}.get(self._op, self._op)
        trigger = {"ranks": self.culprit, "at": op, "nth": self._nth}
        return Draft(assumption, self._calls(self._nth), [{"fault": fault, **trigger, **options}])

    def _calls(self, times: int) -> list[Fields]:
        body = [self._call()]
        if self._op in ("send", "recv"):
            answer = "recv" if self._op == "send" else "send"
            # A send that fits NCCL's buffers would not wait for its receiver.
            size = "64MiB" if self._op == "send" else None
            body = [
                {"op": self._op, "peer": self.culprit, "size": size, "ranks": self._victim},
                {"op": answer, "peer": self._victim, "size": size, "ranks": self.culprit},
            ]
        loop = [{"op": "loop", "times": times, "body": body}] if times > 1 else body * times
        return [{"op": "init"}, *loop]

    def _call(self) -> Fields:
        """The op, rooted so that the others cannot finish without the culprit."""
        roots = {"broadcast": self.culprit, "scatter": self.culprit}
        roots |= {"reduce": self._victim, "gather": self._victim}
        timeout = self._timeout if self._op == _MONITORED else None
        return {"op": self._op, "root": roots.get(self._op), "timeout": timeout}

    def _times_timeout(self, factor: int) -> str:
        """Longer than the timeout, or than any default if the log does not give it."""
        return format_duration(factor * (self._diagnosis.timeout_s or 1800))


def exactly(seconds: float) -> str:
    return format_duration(seconds) if seconds == int(seconds) else f"{round(seconds * 1000)}ms"


def _also_eager(draft: Draft) -> Iterator[Draft]:
    """The watchdog sees a group's first collective only if its links are there beforehand."""
    yield draft
    eager = {"eager_init": True, "env": {"NCCL_RUNTIME_CONNECT": 0}}
    yield replace(draft, stack=draft.stack | eager)
