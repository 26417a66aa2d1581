"""Rules for patch embeddings: a convolution is a linear layer on its patches."""

import math
from typing import Any

from torch.fx import Node

from optimus_fx.ir.graphs import aten, calls, named, shape, value
from optimus_fx.ir.sizes import Size, blank
from optimus_fx.passes.lowering.rewrite import Declined, Rewrite, result_of
from optimus_fx.triton_kernels.column_sum import column_sum
from optimus_fx.triton_kernels.linear import linear
from optimus_fx.triton_kernels.patches import patches, patches_backward

_MAX_OVERLAP = 4  # the patches are about this many times the input's size


def _geometry(given: dict[str, Any]) -> tuple[list[int], ...]:
    """Returns the window, step and padding. Declines a convolution that the kernels cannot do."""
    window = list(shape(given["weight"])[2:])
    step, padding = ((list(given[key]) * 3)[: len(window)] for key in ("stride", "padding"))
    if given["transposed"] or given["groups"] != 1 or set(given["dilation"]) != {1}:
        raise Declined("a transposed, grouped or dilated convolution")
    if math.prod(window) > _MAX_OVERLAP * math.prod(step):
        raise Declined("its patches overlap too much to be copied out")
    if not math.prod(shape(given["input"])):
        raise Declined("an empty tensor")
    return window, step, padding


def _matrix(rewrite: Rewrite, like: Node, weight: Node) -> Node:
    return rewrite.reshaped(like, weight, (shape(weight)[0], math.prod(shape(weight)[1:])))


def _patches(rewrite: Rewrite, like: Node, given: dict[str, Any], count: Size) -> Node:
    val = blank((count, math.prod(shape(given["weight"])[1:])), value(given["input"]).dtype)
    return rewrite.call(like, patches, given["input"], *_geometry(given), val=val)


def _convolution(rewrite: Rewrite, node: Node) -> None:
    if not calls(node, aten.convolution.default):
        return
    given, (samples, channels, *grid) = named(node), shape(node)
    rows = _patches(rewrite, node, given, samples * math.prod(grid))
    weight = rewrite.permuted(rows, _matrix(rewrite, rows, given["weight"]), [1, 0])
    output = rewrite.call(node, linear, rows, weight, given["bias"])
    output = rewrite.reshaped(node, output, (samples, *grid, channels))
    order = [0, len(grid) + 1, *range(1, len(grid) + 1)]
    rewrite.replace(node, rewrite.permuted(node, output, order))


def _convolution_backward(rewrite: Rewrite, node: Node) -> None:
    """Gives each gradient its own node, so that the weight's can be put off."""
    if not calls(node, aten.convolution_backward.default):
        return
    given = named(node)
    rewrite.unread += node.all_input_nodes
    sizes, geometry = shape(given["input"]), _geometry(given)
    samples, channels, *grid = shape(given["grad_output"])
    gradient = rewrite.permuted(node, given["grad_output"], [0, *range(2, len(grid) + 2), 1])
    gradient = rewrite.reshaped(node, gradient, (samples * math.prod(grid), channels))
    if of_input := result_of(node, 0):
        weight = _matrix(rewrite, gradient, given["weight"])
        rows = rewrite.call(node, linear, gradient, weight, None)
        val = blank(sizes, value(rows).dtype)
        summed = rewrite.call(node, patches_backward, rows, sizes, *geometry, val=val)
        rewrite.replace(of_input, summed)
    if of_weight := result_of(node, 1):
        rows = _patches(rewrite, gradient, given, shape(gradient)[0])
        left = rewrite.permuted(rows, gradient, [1, 0])
        rewrite.replace(of_weight, rewrite.call(node, linear, left, rows, None))
    if of_bias := result_of(node, 2):
        rewrite.replace(of_bias, rewrite.call(node, column_sum, gradient))


RULES = _convolution, _convolution_backward
