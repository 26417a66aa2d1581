"""Computes weight gradients straight into their totals, with no temporary of the weight's size."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import has_side_effect

from optimus_fx.capture.grouped import GROUPED_OUTER, add_grouped_outer_
from optimus_fx.ir.graphs import (
    arguments,
    aten,
    calls,
    emit,
    is_accumulation,
    is_layer,
    operations,
    remove_dead_nodes,
    shape,
    site,
    value,
)


@has_side_effect
def addmm_wide_(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Adds a product of bfloat16 matrices to a float32 total. Only CUDA has the kernel."""
    return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def accumulate_in_place(graph: Graph, is_cuda: bool) -> None:
    """Turns `total.add_(a @ b)` into `total.addmm_(a, b)`, and an embedding's into `index_add_`.
    Experts' products are added in place too."""
    for node in filter(is_accumulation, operations(graph)):
        if is_layer(node):
            continue
        total, share = arguments(node)
        if not _is_private(share, node):
            continue
        base = share.args[0]
        types = value(share).dtype, value(total).dtype
        addmm: Any = aten.addmm_.default if types[0] == types[1] else None
        if is_cuda and types == (torch.bfloat16, torch.float32):
            addmm = addmm_wide_
        if addmm and calls(share, aten.mm.default):
            node.target, node.args = addmm, (total, *share.args)
        elif addmm and calls(share, aten.permute.default) and calls(base, aten.mm.default):
            if _is_private(base, node):
                right, left = (_transposed(operand, node) for operand in base.args)
                node.target, node.args = addmm, (total, left, right)
        elif calls(share, GROUPED_OUTER):
            node.target, node.args = add_grouped_outer_, (total, *share.args)
        elif calls(share, aten.permute.default) and calls(base, GROUPED_OUTER):
            if _is_private(base, node) and list(arguments(share)[1]) == [0, 2, 1]:
                counts, left, right = base.args
                node.target, node.args = add_grouped_outer_, (total, counts, right, left)
        elif calls(share, aten.embedding_dense_backward.default) and not share.args[4]:
            node.target, node.args = aten.index_add_.default, (total, 0, *_rows(share, node))
    remove_dead_nodes(graph)


def _is_private(share: Node, reader: Node) -> bool:
    return share.op == "call_function" and len(share.users) == 1 and site(share) == site(reader)


def _transposed(matrix: Node, reader: Node) -> Node:
    if calls(matrix, aten.permute.default) and _is_private(matrix, reader):
        return arguments(matrix)[0]
    with reader.graph.inserting_before(reader):
        return emit(reader.graph, reader, aten.permute.default, matrix, [1, 0])


def _rows(lookup: Node, reader: Node) -> tuple[Node, Node]:
    """Returns the rows of the table that a lookup's backward adds to, and what it adds."""
    graph = reader.graph
    gradient, indices, _, padding, _ = arguments(lookup)
    count = value(indices).numel()
    with graph.inserting_before(reader):
        rows = emit(graph, reader, aten.reshape.default, indices, [count])
        added = emit(graph, reader, aten.reshape.default, gradient, [count, shape(lookup)[1]])
        if padding >= 0:
            column = emit(graph, reader, aten.reshape.default, rows, [count, 1])
            is_padding = emit(graph, reader, aten.eq.Scalar, column, padding)
            added = emit(graph, reader, aten.masked_fill.Scalar, added, is_padding, 0)
        if value(added).dtype != (dtype := value(reader).dtype):
            added = emit(graph, reader, aten._to_copy.default, added, dtype=dtype)
    return rows, added
