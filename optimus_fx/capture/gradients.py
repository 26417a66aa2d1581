"""Makes a graph add each weight's gradient to a running total instead of returning it."""

import torch
from torch.fx import Graph, Node

from optimus_fx.ir.graphs import (
    Origin,
    Source,
    add_source,
    after_results,
    aten,
    calls,
    emit,
    origin,
    shape,
    value,
)
from optimus_fx.ir.sizes import blank


def total_of(graph: Graph, name: str, sizes: tuple[int, ...], dtype: torch.dtype) -> Node:
    return add_source(graph, Source("gradient", name), blank(sizes, dtype))


def accumulate(graph: Graph, total: Node, gradient: Node) -> None:
    """Adds each use's share where it arises, so that a tied weight's stages need not meet."""
    shares = [gradient]
    while shares:
        share = shares.pop()
        if _is_plain_sum(share):
            shares += share.args  # type: ignore[arg-type]
            continue
        is_input = share.op == "placeholder"
        with graph.inserting_after(graph.output_node().prev if is_input else after_results(share)):
            node = emit(graph, share, aten.add_.Tensor, total, share, val=value(total))
        node.meta = {"val": value(total), "origin": Origin(origin(share).module, backward=True)}


def _is_plain_sum(node: Node) -> bool:
    return (
        calls(node, aten.add.Tensor)
        and len(node.users) <= 1
        and not node.kwargs
        and all(isinstance(arg, Node) and shape(arg) == shape(node) for arg in node.args)
    )
