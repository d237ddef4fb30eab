"""Which algorithm NCCL takes for a call.

It matters beyond speed: each algorithm has links of its own, which are connected at their first
use, where no timer looks. A barrier is an all-reduce of 4 bytes.
"""

from typing import NamedTuple

_POSSIBLE = {
    "all_reduce": ("ring", "tree", "nvls", "nvlstree", "collnetdirect", "collnetchain"),
    "all_gather": ("ring", "pat", "nvls", "collnetdirect"),
    "reduce_scatter": ("ring", "pat", "nvls", "collnetdirect"),
    "broadcast": ("ring",),
    "reduce": ("ring",),
}
_KNOWN = {name for names in _POSSIBLE.values() for name in names}


class Tuning(NamedTuple):
    """Among so many hosts, calls of `least` to under `below` bytes a rank leave the ring."""

    op: str
    hosts: int
    least: int
    below: int
    algorithm: str


MOST_TUNED_HOSTS = 8
SOCKET_TUNING = (
    *(
        Tuning("all_reduce", hosts, 0, below, "tree")
        for hosts, below in {3: 1536, 4: 1536, 5: 2816, 6: 4096, 7: 4608, 8: 4608}.items()
    ),
    *(
        Tuning(op, hosts, 1024, 65536, "pat")
        for op in ("all_gather", "reduce_scatter")
        for hosts in (6, 7, 8)
    ),
)
"""Where every link is a socket, so that NCCL takes each rank for a host. Measured on 2.28.9."""


def over_sockets(op: str, size: int, hosts: int) -> str:
    rows = (row for row in SOCKET_TUNING if (row.op, row.hosts) == (op, hosts))
    return next((row.algorithm for row in rows if row.least <= size < row.below), "ring")


def forced_algorithms(nccl_algo: str, *, falls_back: bool) -> dict[str, str | None]:
    """The ops that NCCL_ALGO leaves no choice, each with its algorithm. With None, the call fails.

    The variable is a list (`Ring,Tree`), an exclusion (`^Tree`), or one of those for each function
    (`ring;allreduce:tree`).
    """
    allowed = dict(_POSSIBLE)
    for clause in nccl_algo.lower().replace(" ", "").split(";"):
        function, _, names = clause.rpartition(":")
        named = _KNOWN.intersection(names.lstrip("^").split(","))
        for op, possible in _POSSIBLE.items() if named else ():
            if function in ("", op.replace("_", "")):
                allowed[op] = tuple(a for a in possible if (a in named) != names.startswith("^"))
    forced: dict[str, str | None] = {}
    for op, names_left in allowed.items():
        modelled = [name for name in names_left if name in ("ring", "tree", "pat")]
        if not names_left:
            forced[op] = "ring" if falls_back else None
        elif len(modelled) == 1 and names_left != _POSSIBLE[op]:
            forced[op] = modelled[0]
    return forced
