"""NCCL's double binary tree over the hosts of a communicator."""

NO_PARENT = -1


def parents(hosts: int) -> tuple[list[int], list[int]]:
    """Each host's parent in the two trees. Nearly every leaf of one is inside the other."""
    first = [_parent(host, hosts) for host in range(hosts)]
    if hosts % 2:
        shifted = first[-1:] + first[:-1]
        return first, [each if each == NO_PARENT else (each + 1) % hosts for each in shifted]
    return first, [each if each == NO_PARENT else hosts - 1 - each for each in reversed(first)]


def neighbours(hosts: int) -> list[list[int]]:
    """Each host's parents and children."""
    found: list[set[int]] = [set() for _ in range(hosts)]
    for tree in parents(hosts):
        for host, parent in enumerate(tree):
            if parent != NO_PARENT:
                found[host].add(parent)
                found[parent].add(host)
    return [sorted(each) for each in found]


def _parent(host: int, hosts: int) -> int:
    lowest_bit = host & -host
    cleared = host ^ lowest_bit
    raised = cleared | (lowest_bit << 1)
    return NO_PARENT if host == 0 else raised if raised < hosts else cleared
