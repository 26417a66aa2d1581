"""Runs a convolution whose kernel covers its whole input as the matrix product that it is.

Models that take images of any size embed their patches so. ATen's convolutions are several times
slower on that shape.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node

from optimus_fx.ir.graphs import (
    arguments,
    aten,
    calls,
    emit,
    named,
    operations,
    remove_dead_nodes,
    shape,
    value,
)
from optimus_fx.ir.sizes import Size, blank

_CONVOLUTIONS = aten.convolution.default, aten.convolution_backward.default


def multiply_patches(graph: Graph) -> None:
    """Needs sites, and leaves no dead nodes."""
    for node in operations(graph):
        if calls(node, *_CONVOLUTIONS) and _covers_input(named(node)):
            with graph.inserting_before(node):
                _replace(node)
    remove_dead_nodes(graph)


def _covers_input(given: dict[str, Any]) -> bool:
    is_plain = not given["transposed"] and given["groups"] == 1 and not any(given["padding"])
    is_dense = all(step == 1 for step in given["dilation"])
    return is_plain and is_dense and shape(given["input"])[1:] == shape(given["weight"])[1:]


def _replace(node: Node) -> None:
    given, is_forward = named(node), calls(node, aten.convolution.default)
    rows, (outputs, *kernel) = shape(given["input"])[0], shape(given["weight"])
    inner, dtype = math.prod(kernel), value(given["input"]).dtype

    def call(sizes: Sequence[Size], target: Any, *args: Any) -> Node:
        return emit(node.graph, node, target, *args, val=blank(sizes, dtype))

    def reshaped(tensor: Node, *sizes: Size) -> Node:
        return call(sizes, aten.reshape.default, tensor, list(sizes))

    def product(left: Node, right: Node, bias: Node | None = None) -> Node:
        target = [aten.mm.default] if bias is None else [aten.addmm.default, bias]
        return call((shape(left)[0], shape(right)[1]), *target, left, right)

    def transposed(matrix: Node) -> Node:
        return emit(node.graph, node, aten.permute.default, matrix, [1, 0])

    x, weight = reshaped(given["input"], rows, inner), reshaped(given["weight"], outputs, inner)
    if is_forward:
        replaced = {node: product(x, transposed(weight), given["bias"])}
    else:
        grad = reshaped(given["grad_output"], rows, outputs)
        of_bias = call([outputs], aten.sum.dim_IntList, grad, [0])
        gradients = product(grad, weight), product(transposed(grad), x), of_bias
        replaced = {item: gradients[arguments(item)[1]] for item in node.users}
    for old, new in replaced.items():
        old.replace_all_uses_with(reshaped(new, *shape(old)))
