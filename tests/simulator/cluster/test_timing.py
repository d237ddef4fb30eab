import json
import re
from pathlib import Path

import pytest

from hangsim.simulator.cluster.tree import parents

TREES = Path(__file__).parents[2] / "conformance" / "measured" / "nccl-trees.json"


def test_trees_are_those_that_nccl_built():
    for nodes, lines in json.loads(TREES.read_text()).items():
        measured = [[int(p) for p in re.findall(r"->\d+->(-?\d+)", line)] for line in lines]
        assert [list(pair) for pair in zip(*parents(int(nodes)), strict=True)] == measured


def all_reduce_s(play, step="", **overrides):
    return play(f"{{op: all_reduce, {step}}}", cluster__ranks_per_node=8, **overrides).ended_at_s


def test_tree_wins_for_small_messages_on_many_nodes_and_ring_for_huge_ones(play):
    for size, winner in (("4KiB", "tree"), ("64GiB", "ring")):
        times = {
            algorithm: all_reduce_s(
                play, f"size: {size}, algorithm: {algorithm}", cluster__nodes=64
            )
            for algorithm in ("ring", "tree")
        }
        assert min(times, key=times.get) == winner
        assert all_reduce_s(play, f"size: {size}", cluster__nodes=64) <= times[winner]


def test_own_bandwidth_gives_the_textbook_ring_time(play):
    hardware = {"intra_node": {"latency": 0, "bandwidth": "10GB/s"}}
    took_s = all_reduce_s(play, "size: 8GB, algorithm: ring", cluster__hardware=hardware)
    assert took_s == pytest.approx(2 * 7 / 8 * 8 / 10, rel=0.001)
