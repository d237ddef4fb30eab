"""Seeded random scenarios, for the property tests and for crosschecks against real gloo.

Durations are multiples of a unit and timeouts lie between multiples, so that a real run, which is
never exactly on time, still has one right outcome.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

Document = dict[str, Any]

SYMMETRIC = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
RANK_FAULTS = ("delay", "hang", "freeze", "kill", "exit", "error", "skip")
OTHER_FAULTS = ("oom", "cuda_error", "partition", "slow_link", "store_loss", "store_stall")
NODE_FAULTS = ("signal", "node_loss")
NCCL_FAULTS = ("kernel_hang", "watchdog_stall", "shm_quota")
VARIABLES = (
    ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"),
    ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"),
    ("TORCH_NCCL_BLOCKING_WAIT", "1"),
    ("TORCH_NCCL_USE_COMM_NONBLOCKING", "1"),
    ("TORCH_DISTRIBUTED_DEBUG", "DETAIL"),
    ("TORCH_DIST_INIT_BARRIER", "1"),
    ("NCCL_RUNTIME_CONNECT", "0"),
)


def well_formed(rng: random.Random, *, most_passes: int = 12, drawn: bool = True) -> Document:
    """A job on any stack that completes: its calls match, and its waits fit its timeouts."""
    nodes, per_node = rng.choice(((1, 2), (1, 3), (1, 4), (2, 2), (4, 1), (2, 3), (2, 4), (4, 2)))
    torch = rng.choice(("2.0", "2.2", "2.4", "2.5", "2.7", "2.11", "2.13"))
    groups = _groups(rng, nodes * per_node)
    steps = _Steps(rng, nodes * per_node, groups, most_passes, drawn)
    return {
        "cluster": {
            "nodes": nodes,
            "ranks_per_node": per_node,
            "intra_node": rng.choice(("nvlink", "shm", "socket")),
            "inter_node": rng.choice(("infiniband", "socket")),
        },
        "stack": {
            "backend": rng.choice(("nccl", "nccl", "gloo")),
            "torch": torch,
            "launcher": rng.choice(("none", "torchrun", "torchrun", "deepspeed", "slurm")),
            "rendezvous": rng.choice(("static", "c10d")),
            "eager_init": torch not in ("2.0", "2.2") and rng.random() < 0.3,
            "env": dict(rng.sample(VARIABLES, rng.choice((0, 0, 1)))),
        },
        "timeouts": {"process_group": "20m"},
        "groups": groups,
        "program": steps.program(group_timeout="20m"),
        "seed": rng.randrange(1000),
    }


def jittery(rng: random.Random) -> Document:
    """A well-formed training loop of drawn work and collectives, in groups and inner loops."""
    job = well_formed(rng)
    steps = _Steps(rng, job["cluster"]["nodes"] * job["cluster"]["ranks_per_node"], job["groups"])
    loop = {"op": "loop", "times": rng.randint(4, 9), "body": steps.training_pass(0)}
    job["program"] = steps.program("20m", [loop])
    return job


def troubled(rng: random.Random, make: Callable[..., Document] = well_formed) -> Document:
    """A well-formed job with short timeouts, and up to two faults of any kind."""
    job = make(rng)
    stack = job["stack"]
    job["timeouts"] = {"process_group": rng.choice((2.7, 6.3, 60))}
    if stack["launcher"] == "torchrun":
        stack["max_restarts"] = rng.choice((0, 0, 2))
    if rng.random() < 0.2:
        job["horizon"] = rng.uniform(1, 100)
    kinds = (
        RANK_FAULTS * 2 + OTHER_FAULTS + NODE_FAULTS + NCCL_FAULTS * (stack["backend"] == "nccl")
    )
    job["faults"] = [fault(rng, job, rng.choice(kinds)) for _ in range(rng.randrange(3))]
    for each in job["faults"]:
        if rng.random() < 0.25:
            del each["at"], each["nth"]
            each["after"] = round(rng.uniform(0, 10), 2)
        each["repeat"] = rng.random() < 0.15
    return job


def for_real_gloo(rng: random.Random) -> Document:
    """A few seconds' job on up to four gloo ranks, with at most one rank fault."""
    ranks = rng.choice((2, 3, 4, 4))
    groups = _groups(rng, ranks)
    job: Document = {
        "cluster": {"nodes": 1, "ranks_per_node": ranks, "intra_node": "socket"},
        "stack": {"backend": "gloo", "launcher": rng.choice(("none", "none", "torchrun"))},
        "timeouts": {"process_group": 4},
        "groups": groups,
        "program": _Steps(rng, ranks, groups, 2, False, unit_s=0.1).program(group_timeout=4),
        "horizon": 30,
    }
    if rng.random() < 0.9:
        job["faults"] = [fault(rng, job, rng.choice(RANK_FAULTS))]
    return job


def fault(rng: random.Random, job: Document, kind: str) -> Document:
    """A fault on one rank, at a step that all ranks come to."""
    ranks = job["cluster"]["nodes"] * job["cluster"]["ranks_per_node"]
    name, passes = rng.choice(list(_common_steps(job["program"], 1)))
    extras: dict[str, Document] = {
        "delay": {"duration": rng.choice((1, 9))},
        "exit": {"code": rng.choice((0, 3))},
        "cuda_error": {"kind": rng.choice(("assert", "illegal_access"))},
        "partition": {"duration": rng.choice((1, 50, None))},
        "store_stall": {"duration": rng.choice((1, 50, None))},
        "signal": {"to": rng.choice(("rank", "all")), "name": rng.choice(("TERM", "USR1"))},
        "slow_link": {"bandwidth": rng.choice(("1MB/s", "1GB/s"))},
        "shm_quota": {"size": rng.choice(("1MiB", "70MiB"))},
    }
    trigger = {"ranks": rng.randrange(ranks), "at": name, "nth": rng.randint(1, passes)}
    return {"fault": kind, **trigger, **extras.get(kind, {})}


def _common_steps(steps: list[Document], passes: int) -> Any:
    for step in steps:
        if step["op"] == "loop":
            yield from _common_steps(step["body"], passes * step["times"])
        elif "name" in step and "ranks" not in step and step.get("group") != "some":
            yield step["name"], passes


def _groups(rng: random.Random, ranks: int) -> Document:
    groups: Document = {}
    if ranks % 2 == 0 and ranks > 2 and rng.random() < 0.7:
        groups |= {"near": {"size": 2}, "far": {"stride": 2}}
    if ranks > 2 and rng.random() < 0.4:
        groups["some"] = sorted(rng.sample(range(ranks), 2))
    return groups


class _Steps:
    def __init__(
        self,
        rng: random.Random,
        ranks: int,
        groups: Document,
        most_passes: int = 3,
        drawn: bool = True,
        unit_s: float = 0.5,
    ) -> None:
        self.rng = rng
        self.ranks = ranks
        self.groups = groups
        self.most_passes = most_passes
        self.drawn = drawn
        self.unit_s = unit_s
        self.made = 0

    def program(self, group_timeout: object, main: Sequence[Document] = ()) -> list[Document]:
        creation = [
            {"op": "new_group", "group": name, "timeout": group_timeout} for name in self.groups
        ]
        # Unnamed, so no fault strikes there: on leaving init, a rank races those still inside it.
        body = [{"op": "work", "takes": 3 * self.unit_s}, *(main or self.block(0))]
        return [{"op": "init"}, *creation, *body, self.named(op="barrier"), {"op": "destroy"}]

    def block(self, depth: int) -> list[Document]:
        return [step for _ in range(self.rng.randint(1, 4)) for step in self.piece(depth)]

    def piece(self, depth: int) -> list[Document]:
        rng = self.rng
        group = rng.choice((None, None, *self.groups))
        on = {"group": group} if group else {}
        size = rng.choice(("4KiB", "4KiB", "6MiB"))
        match rng.choice(("work", "work", "all", "all", "rooted", "pipe", "loop", "loop", "rare")):
            case "loop" if depth < 2:
                times = rng.randint(1, self.most_passes)
                return [{"op": "loop", "times": times, "body": self.block(depth + 1)}]
            case "all":
                queued = rng.random() < 0.2
                call = self.named(op=rng.choice(SYMMETRIC), size=size, wait=not queued, **on)
                return [call, *self.work(), {"op": "sync"}] if queued else [call]
            case "rooted":
                root = self.groups["some"][1] if group == "some" else rng.randrange(2)
                return [self.named(op=rng.choice(ROOTED), size=size, root=root, **on)]
            case "pipe":
                source, sink = rng.sample(("next", "previous"), 2)
                return [
                    {"op": "recv", "peer": source, "size": size, **on},
                    *self.work(),
                    {"op": "send", "peer": sink, "size": size, **on},
                ]
            case "rare":
                key = f"key{self.made}"
                return rng.choice(
                    (
                        [self.named(op="monitored_barrier", **on)],
                        [self.named(op="checkpoint", takes=self.unit_s)],
                        [
                            {"op": "store_set", "key": key, "ranks": rng.randrange(self.ranks)},
                            self.named(op="store_get", key=key),
                        ],
                    )
                )
        return self.work()

    def training_pass(self, depth: int) -> list[Document]:
        rng, body = self.rng, []
        for _ in range(rng.randint(1, 3)):
            spread = {"median": self.unit_s, "p99": rng.choice((2, 6)) * self.unit_s}
            body += [self.named(op="work", takes=spread), *self.work()]
            if depth < 2 and rng.random() < 0.3:
                body.append({"op": "loop", "times": 2, "body": self.training_pass(depth + 1)})
            for group in rng.sample((None, *self.groups), rng.randint(1, 1 + len(self.groups))):
                on = {"group": group} if group else {}
                body.append(self.named(op=rng.choice(SYMMETRIC), size="6MiB", **on))
        return body + (self.piece(2) if rng.random() < 0.5 else [])

    def work(self) -> list[Document]:
        rng = self.rng
        takes: object = rng.randint(0, 2) * self.unit_s
        if self.drawn and rng.random() < 0.2:
            takes = {"median": self.unit_s, "p99": 3 * self.unit_s}
        only = {"ranks": rng.randrange(self.ranks)} if rng.random() < 0.3 else {}
        return [self.named(op="work", takes=takes, **only)]

    def named(self, **step: object) -> Document:
        self.made += 1
        return {"name": f"{step['op']}{self.made}", **step}
