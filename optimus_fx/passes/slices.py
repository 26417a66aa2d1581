"""Runs a segment's matrix product in slices along its tokens, with other work in between."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from optimus_fx.cost.kernels import LEFT_OPERAND, flops, nbytes
from optimus_fx.graphs import arguments, aten, is_accumulation, kernel_name, shape, value
from optimus_fx.passes.segment import Segment, segment_of
from optimus_fx.torch_private import mark_impure, tree_leaves, tree_map

Tensor = torch.Tensor
Span = tuple[int, int, int]

_WITH_OUT = {aten.mm.default: aten.mm.out, aten.addmm.default: aten.addmm.out}


@dataclass(frozen=True)
class Sliced:
    """The first slice runs what comes `before` the product, and the last what comes `after`.

    A weight gradient sums over its tokens, so each slice adds to the total. Any other product has
    a row of its result for each token.
    """

    before: Segment | None
    product: Node
    after: Segment | None

    @property
    def left(self) -> int:
        return LEFT_OPERAND[kernel_name(self.product)]

    @property
    def tokens(self) -> int:
        return shape(arguments(self.product)[self.left])[is_accumulation(self.product)]

    @property
    def repeated_bytes(self) -> int:
        """What every slice moves: the weight, or its gradient both ways."""
        if is_accumulation(self.product):
            return 2 * nbytes(value(self.product))
        return nbytes(value(arguments(self.product)[self.left + 1]))

    def module(self) -> nn.Module:
        """It takes a span, the results so far, and the product's arguments."""
        if is_accumulation(self.product):
            return _GradientSlice(self.product.target)
        return _ProductSlice(self.product.target, self.left)


def sliced(segment: Segment) -> Sliced | None:
    """None unless the segment's one heavy kernel is a plain product of two matrices."""
    heavy = [index for index, node in enumerate(segment.nodes) if flops(node)]
    if len(heavy) != 1 or kernel_name(product := segment.nodes[heavy[0]]) not in LEFT_OPERAND:
        return None
    left = arguments(product)[LEFT_OPERAND[kernel_name(product)]]
    has_row_bias = kernel_name(product) == "addmm" and len(shape(product.args[0])) > 1
    if len(shape(left)) != 2 or product.kwargs or has_row_bias:
        return None
    pieces = segment.nodes[: heavy[0]], segment.nodes[heavy[0] + 1 :]
    before, after = (segment_of(segment.phase, own) if own else None for own in pieces)
    return Sliced(before, product, after)


class _ProductSlice(nn.Module):
    """Fills some rows of a product's results, which the first slice allocates."""

    def __init__(self, kernel: Any, left: int) -> None:
        super().__init__()
        self._kernel, self._left = kernel, left

    def forward(self, span: Span, results: Any, *operands: Any) -> Any:
        args, tokens = list(operands), len(operands[self._left])
        rows = _bounds(tokens, span)
        args[self._left] = left = args[self._left][rows]
        if self._kernel in _WITH_OUT:
            results = left.new_empty(tokens, args[-1].shape[1]) if results is None else results
            _WITH_OUT[self._kernel](*args, out=results[rows])
            return results
        pieces = self._kernel(*args)
        if results is None:
            results = tree_map(lambda piece: piece.new_empty(tokens, piece.shape[1]), pieces)
        for whole, piece in zip(tree_leaves(results), tree_leaves(pieces), strict=True):
            whole[rows] = piece
        return results


class _GradientSlice(nn.Module):
    """Adds some tokens' share to a weight's gradient."""

    def __init__(self, kernel: Any) -> None:
        super().__init__()
        self._kernel = kernel
        mark_impure(self)

    def forward(self, span: Span, _: object, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        tokens = _bounds(len(right), span)
        return self._kernel(total, left[:, tokens], right[tokens])


def _bounds(tokens: int, span: Span) -> slice:
    first, last, units = span
    return slice(tokens * first // units, tokens * last // units)
