"""Process groups: one set of ranks, or a family that divides the world."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Discriminator, PlainSerializer, Tag

from .fields import Count, Model, Ranks, spelled
from .ranks import RankSet


class Family(Model):
    """Groups of `size` ranks, `stride` apart. Without `size` they span the world."""

    size: Count | None = None
    stride: Count = 1


def _unambiguous(value: object) -> object:
    if isinstance(value, int | str) and str(value).strip().isdecimal():
        raise ValueError(
            f"{value} could be a size or a rank. Write {{size: {value}}} for groups of that many "
            f"ranks, or [{value}] for that rank alone."
        )
    return value


_OneGroup = Annotated[
    Ranks, BeforeValidator(_unambiguous), PlainSerializer(lambda ranks: str(ranks).split(","))
]
GroupSpec = Annotated[
    Annotated[_OneGroup, Tag("<one>")] | Annotated[Family, Tag("<family>")],
    Discriminator(lambda value: "<family>" if isinstance(value, Mapping | Family) else "<one>"),
]


Dimension = Literal["tp", "cp", "ep", "dp", "pp"]
Degree = Annotated[
    Annotated[Count, Tag("<count>")]
    | Annotated[Literal["auto"], spelled(Literal["auto"], "a size"), Tag("<auto>")],
    Discriminator(lambda value: "<auto>" if str(value).isalpha() else "<count>"),
]
Parallel = dict[Annotated[Dimension, spelled(Dimension, "a kind of parallelism")], Degree]


def families(parallel: Parallel, world_size: int) -> dict[str, Family]:
    """The groups of a device mesh. The first dimension varies fastest."""
    given = math.prod(size for size in parallel.values() if size != "auto")
    found: dict[str, Family] = {}
    stride = 1
    for name, size in parallel.items():
        members = world_size // given if size == "auto" else size
        found[name] = Family(size=members, stride=stride)
        stride *= members
    return found


@dataclass(frozen=True)
class Layout:
    """Who is in which group of a name, in a world of known size."""

    ranks: RankSet
    """The members of all its groups."""
    size: int
    stride: int = 1
    is_family: bool = False

    @classmethod
    def of(cls, spec: RankSet | Family, world_size: int) -> "Layout":
        if isinstance(spec, RankSet):
            return cls(spec, len(spec))
        size = spec.size or world_size // spec.stride
        return cls(RankSet(range(world_size)), size, spec.stride, is_family=True)

    def members(self, rank: int) -> list[int]:
        """The ranks of the group that `rank` is in, in order."""
        if not self.is_family:
            return list(self.ranks)
        first = rank - rank // self.stride % self.size * self.stride
        return list(range(first, first + self.size * self.stride, self.stride))

    def groups(self) -> list[list[int]]:
        """Every group, by its first member."""
        if not self.is_family:
            return [list(self.ranks)]
        firsts = (rank for rank in self.ranks if rank // self.stride % self.size == 0)
        return [self.members(first) for first in firsts]

    def index(self, root_or_peer: int | None) -> int:
        """The place within a group of a step's `root` or `peer`, which only a family counts so."""
        if root_or_peer is None or self.is_family:
            return root_or_peer or 0
        return len(self.ranks & RankSet(range(root_or_peer)))
