"""Lays out the wait-for graph: victims on the left, and arrows towards the culprits."""

from dataclasses import dataclass
from typing import NamedTuple

from hangsim.diagnosis import Run
from hangsim.scenarios import RankSet

from .shapes import WIDTH, SvgShape, fitted, short_label

NODE_WIDTH, NODE_HEIGHT = 195, 46
_ROW = 64
_MOST_COLUMNS = 4
_MOST_NODES = 16


class _Node(NamedTuple):
    """Ranks that wait in the same step, equally far from the culprits."""

    ranks: RankSet
    on: RankSet
    doing: str
    column: int
    """Counted from the culprits."""


@dataclass(frozen=True)
class WaitDiagram:
    """The picture of who waited for whom."""

    height: int
    nodes: list[tuple[SvgShape, str]]
    """Each with its second line."""
    arrows: list[str]
    """SVG paths."""
    left_out: int


def lay_out(run: Run) -> WaitDiagram | None:
    if not run.waits:
        return None
    everyone, culprits = _nodes(run), RankSet(run.culprits)
    nodes = everyone[:_MOST_NODES]
    columns = [node.column for node in nodes]
    pitch = min(340.0, (WIDTH - NODE_WIDTH - 70) / max(1, *columns))
    rows = max(map(columns.count, columns))
    shapes = []
    for at, node in enumerate(nodes):
        row = columns[:at].count(node.column) + (rows - columns.count(node.column)) / 2
        style = "node culprit" if node.ranks & culprits else "node"
        x, y = 2 + (max(columns) - node.column) * pitch, 4 + row * _ROW
        hint = f"{node.ranks.label} {node.doing}" + (f", for {node.on.label}" if node.on else "")
        shapes.append(SvgShape(style, x, y, NODE_WIDTH, short_label(node.ranks), hint))
    arrows = [
        _arrow(start, end)
        for source, start in zip(nodes, shapes, strict=True)
        for target, end in zip(nodes, shapes, strict=True)
        if source.on & target.ranks and (target.column < source.column or not source.column)
    ]
    second_lines = (fitted(node.doing, NODE_WIDTH - 16) for node in nodes)
    placed = list(zip(shapes, second_lines, strict=True))
    return WaitDiagram(rows * _ROW, placed, arrows, len(everyone) - len(nodes))


def _nodes(run: Run) -> list[_Node]:
    """Those who wait for nobody, and then one node for each step at each distance from them."""
    culprits = RankSet(run.culprits)
    awaited = RankSet.union(wait.on for wait in run.waits)
    idle = awaited - RankSet.union(wait.ranks for wait in run.waits)
    nodes = {
        (0, doing): _Node(idle & row.ranks, RankSet(), doing, 0)
        for row in run.ranks
        if idle & row.ranks and (doing := f"at {row.where}" if row.where else "finished")
    }
    for wait in run.waits:
        behind = (node.column + 1 for node in nodes.values() if node.ranks & wait.on)
        column = 0 if wait.ranks & culprits else min(min(behind, default=0), _MOST_COLUMNS - 1)
        doing = f"waiting in {wait.where}"
        known = nodes.get((column, doing), _Node(RankSet(), RankSet(), doing, column))
        nodes[column, doing] = _Node(known.ranks | wait.ranks, known.on | wait.on, doing, column)
    return list(nodes.values())


def _arrow(source: SvgShape, target: SvgShape) -> str:
    start_x, start_y = source.x + NODE_WIDTH, source.y + NODE_HEIGHT / 2
    end_y = target.y + NODE_HEIGHT / 2
    if target.x > source.x:
        middle = (start_x + target.x) / 2
        return f"M{start_x},{start_y} C{middle},{start_y} {middle},{end_y} {target.x - 3},{end_y}"
    # A cycle stays within the last column, and its two directions get different bends.
    bend, shift = (66, -12) if target.y >= source.y else (28, -12)
    start_y, end_y, out = start_y + shift, end_y - shift, start_x + bend
    return f"M{start_x},{start_y} C{out},{start_y} {out},{end_y} {start_x + 3},{end_y}"
