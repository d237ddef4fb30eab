"""NCCL's double binary tree. It is built over nodes; the ranks of a node form a chain."""

from functools import lru_cache

import numpy as np

from hangsim.scenarios.pytorch import trees
from hangsim.scenarios.pytorch.trees import NO_PARENT

from ..time.arrays import Ints, constant


@lru_cache(maxsize=8)
def parents(nodes: int) -> tuple[Ints, Ints]:
    first, second = (constant(np.array(each, np.int64)) for each in trees.parents(nodes))
    return first, second


def links(node_of_member: Ints) -> tuple[Ints, Ints]:
    """Senders and receivers, as places in a group: data goes up each link and comes back down."""
    is_head = np.diff(node_of_member, prepend=-1) != 0
    heads, chained = np.flatnonzero(is_head), np.flatnonzero(~is_head)
    children, above = [chained], [chained - 1]
    for parent in parents(len(heads)):
        children.append(heads[parent != NO_PARENT])
        above.append(heads[parent[parent != NO_PARENT]])
    return np.concatenate(children + above), np.concatenate(above + children)
