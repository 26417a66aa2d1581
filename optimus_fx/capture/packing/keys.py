"""Gives a divided layer's attention the keys and values of all CP ranks."""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from optimus_fx.capture.context import GATHER_RANKS, SCATTER_RANKS
from optimus_fx.capture.packing.tokenwise import operands_of
from optimus_fx.ir.graphs import after_results, aten, calls, emit, remove_dead_nodes, shape, value
from optimus_fx.ir.sizes import blank

_SWAPPED = [0, 2, 1, 3]  # heads and tokens


def gather_keys(kernels: Sequence[Node], ranks: int, order: Node, inverse: Node) -> None:
    """`kernels` are the forward and any backward. `order` sorts the gathered keys."""
    forward, graph = kernels[0], kernels[0].graph
    for own in dict.fromkeys(operands_of(forward)[1:]):
        with graph.inserting_before(forward):
            gathered = _gathered(own, forward, ranks, order)
        for kernel in kernels:
            first = 1 if kernel is forward else 2  # the query may be the key itself
            rest = (gathered if arg is own else arg for arg in kernel.args[first:])
            kernel.args = *kernel.args[:first], *rest
    for backward in kernels[1:]:
        wholes = (blank(shape(x), value(x).dtype, _SWAPPED) for x in operands_of(backward)[1:])
        backward.meta["val"] = value(backward)[0], *wholes
        for item in [x for x in backward.users if calls(x, operator.getitem) and x.args[1]]:
            readers, own_shape = list(item.users), shape(item)
            item.meta["val"] = value(backward)[item.args[1]]
            with graph.inserting_before(min(readers, default=after_results(backward).next)):
                scattered = _scattered(item, own_shape, ranks, inverse)
            for reader in readers:
                reader.replace_input_with(item, scattered)
    remove_dead_nodes(graph)


def _chain(start: Node, like: Node, *steps: tuple[Any, ...]) -> Node:
    """Each step has an operator, its further arguments, and its result's shape or None."""
    for target, *args, sizes in steps:
        val = sizes and blank(sizes, value(start).dtype)
        start = emit(like.graph, like, target, start, *args, val=val)
    return start


def _gathered(own: Node, like: Node, ranks: int, order: Node) -> Node:
    _, heads, tokens, width = shape(own)
    whole = [1, ranks * tokens, heads, width]
    return _chain(
        own,
        like,
        (aten.permute.default, _SWAPPED, None),
        (GATHER_RANKS, ranks, [ranks, 1, tokens, heads, width]),
        (aten.reshape.default, whole, whole),
        (aten.index_select.default, 1, order, whole),
        (aten.permute.default, _SWAPPED, None),
    )


def _scattered(gradient: Node, own_shape: Sequence[Any], ranks: int, inverse: Node) -> Node:
    _, heads, tokens, width = own_shape
    whole, by_rank = [1, ranks * tokens, heads, width], [ranks, 1, tokens, heads, width]
    return _chain(
        gradient,
        gradient,
        (aten.permute.default, _SWAPPED, None),
        (aten.index_select.default, 1, inverse, whole),
        (aten.reshape.default, by_rank, by_rank),
        (SCATTER_RANKS, by_rank[1:]),
        (aten.permute.default, _SWAPPED, None),
    )
