"""Lets one graph serve every sequence length.

Passes need plain numbers, so a symbolic trace is made concrete at three lengths, and each goes
through them. What then differs among the three graphs must lie on a line, which the first notes.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from optimus_fx.graphs import Source, kernel_name

Line = tuple[int, int]  # a slope and an offset

LENGTH = Source("scalar", "length")
_ARGUMENTS, _SIZES = "arguments_by_length", "sizes_by_length"


class NotGeneral(Exception):
    """Why each length needs a trace of its own."""


def generalise(graphs: Sequence[Graph], lengths: Sequence[int]) -> None:
    """Notes on the first graph's nodes how their arguments and sizes follow the length."""
    if len({len(graph.nodes) for graph in graphs}) > 1:
        raise NotGeneral("its graph differs among lengths")
    places = {node: index for graph in graphs for index, node in enumerate(graph.nodes)}

    def described(node: Node) -> list[Any]:
        leaves = [("node", places[x]) if isinstance(x, Node) else x for x in _leaves(node)]
        return [*leaves, node.meta["source"] if node.op == "placeholder" else node.target]

    for nodes in zip(*(graph.nodes for graph in graphs), strict=True):
        first = nodes[0]
        if lines := _lines(first, list(map(described, nodes)), lengths):
            first.meta[_ARGUMENTS] = first.target, lines
        if torch.is_tensor(first.meta.get("val")):
            sizes = [node.meta["val"].shape for node in nodes]
            if lines := _lines(first, sizes, lengths):
                first.meta[_SIZES] = tuple(lines.get(i, (0, n)) for i, n in enumerate(sizes[0]))


def argument_lines(node: Node) -> dict[int, Line]:
    """By their places among the node's flattened arguments."""
    target, lines = node.meta.get(_ARGUMENTS, (None, {}))
    return lines if target is node.target else {}  # `emit` copies the note to other operators


def size_lines(node: Node) -> tuple[Line, ...]:
    """Empty if the node's shape is the same at every length."""
    return node.meta.get(_SIZES, ())


def follow_length(graph: Graph, length: Node) -> None:
    """Has the noted arguments computed from `length`, a placeholder."""
    computed: dict[Line, Node] = {}

    def follow(node: Node) -> None:
        lines, places = argument_lines(node), itertools.count()

        def argument(leaf: Any) -> Any:
            if (line := lines.get(next(places))) is None:
                return leaf
            if line not in computed:
                computed[line] = graph.call_function(size_at, (line, length))
            return computed[line]

        with graph.inserting_before(node):
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), argument)

    for node in list(filter(argument_lines, graph.nodes)):
        follow(node)


def size_at(line: Line, length: int) -> int:
    return line[0] * length + line[1]


def sizes_at(lines: Sequence[Line], length: int) -> tuple[int, ...]:
    return tuple(size_at(line, length) for line in lines)


def on_parabola(length: int, lengths: Sequence[int]) -> Callable[[Iterable[float]], float]:
    """From a quantity's values at three `lengths`, its value at `length`."""
    weights = [
        math.prod((length - other) / (own - other) for other in lengths if other != own)
        for own in lengths
    ]
    return lambda values: sum(map(operator.mul, weights, values))


def _leaves(node: Node) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate((node.args, node.kwargs), leaves.append)
    return leaves


def _lines(node: Node, rows: Sequence[Sequence[Any]], lengths: Sequence[int]) -> dict[int, Line]:
    """Of the columns that differ among the rows."""
    if len(set(map(len, rows))) > 1:
        raise NotGeneral(f"{kernel_name(node)} has other arguments at other lengths")
    lines = {}
    for place, (first, *others) in enumerate(zip(*rows, strict=True)):
        if all(item is first or item == first for item in others):
            continue
        if all(type(item) is int for item in (first, *others)):
            slope = (others[0] - first) // (lengths[1] - lengths[0])
            lines[place] = slope, first - slope * lengths[0]
        if place not in lines or [size_at(lines[place], n) for n in lengths[1:]] != others:
            raise NotGeneral(f"{kernel_name(node)} does not follow the length in a straight line")
    return lines
