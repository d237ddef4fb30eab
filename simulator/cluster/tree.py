"""NCCL's double binary tree. It is built over nodes; the ranks of a node form a chain."""

import numpy as np

from ..time.arrays import Ints

NO_PARENT = -1


def parents(nodes: int) -> tuple[Ints, Ints]:
    """Each node's parent in the two trees. Nearly every leaf of one is inside the other."""
    node = np.arange(nodes)
    first = _first_tree(node, nodes)
    if nodes % 2:
        shifted = _first_tree((node - 1) % nodes, nodes)
        return first, np.where(shifted == NO_PARENT, NO_PARENT, (shifted + 1) % nodes)
    mirrored = _first_tree(nodes - 1 - node, nodes)
    return first, np.where(mirrored == NO_PARENT, NO_PARENT, nodes - 1 - mirrored)


def links(node_of_member: Ints) -> tuple[Ints, Ints]:
    """Senders and receivers, as places in a group: data goes up each link and comes back down."""
    is_head = np.diff(node_of_member, prepend=-1) != 0
    heads, chained = np.flatnonzero(is_head), np.flatnonzero(~is_head)
    children, above = [chained], [chained - 1]
    for parent in parents(len(heads)):
        children.append(heads[parent != NO_PARENT])
        above.append(heads[parent[parent != NO_PARENT]])
    return np.concatenate(children + above), np.concatenate(above + children)


def _first_tree(node: Ints, nodes: int) -> Ints:
    lowest_bit = node & -node
    cleared = node ^ lowest_bit
    raised = cleared | (lowest_bit << 1)
    return np.where(node == 0, NO_PARENT, np.where(raised < nodes, raised, cleared))
