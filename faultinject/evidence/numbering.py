"""Keeps a rank's first number, when the survivors of a failure init again under new ones."""

from collections import defaultdict
from dataclasses import replace

from .process import Process


def restore_numbers(attempt: dict[int, Process]) -> None:
    """Rewrites the members of groups, and the peers of calls, in the Run's numbers."""
    first_numbers: dict[str, dict[int, int]] = defaultdict(dict)
    for rank, process in attempt.items():
        for group in process.history.groups.values():
            if group.own != rank and not process.member.stands_for:
                first_numbers[group.key][group.own] = rank
    for process in attempt.values() if first_numbers else ():
        for group in process.history.groups.values():
            group.members[:] = [first_numbers[group.key].get(each, each) for each in group.members]
        for number, call in process.calls.items():
            if call.group and call.peer is not None:
                peer = first_numbers[call.group.key].get(call.peer, call.peer)
                process.calls[number] = replace(call, peer=peer)
