"""Runs a segment's heavy kernel in slices of its tokens or heads, with other work in between."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from optimus_fx.cost.kernels import LEFT_OPERAND, TRITON_ATTENTION, flops, nbytes
from optimus_fx.ir.graphs import (
    arguments,
    aten,
    is_accumulation,
    is_triton,
    kernel_name,
    shape,
    symbolic_arguments,
    value,
)
from optimus_fx.passes.segment import Segment, segment_of
from optimus_fx.torch_private import mark_impure

Tensor = torch.Tensor
Span = tuple[int, int, int]

_WITH_OUT = {aten.mm.default: aten.mm.out, aten.addmm.default: aten.addmm.out}
_TILE = 128  # rows


@dataclass(frozen=True)
class Sliced:
    """The first slice runs what comes `before` the kernel, and the last what comes `after`.

    A weight gradient sums over its tokens, so each slice adds to the total. Any other product has
    a row of its result for each token. Attention is cut between key heads.
    """

    before: Segment | None
    kernel: Node
    after: Segment | None

    @property
    def is_attention(self) -> bool:
        return kernel_name(self.kernel) in TRITON_ATTENTION

    @property
    def rows(self) -> int:
        if self.is_attention:
            return math.prod(shape(self.kernel.args[0])[:-1])
        return shape(self._operands[0])[is_accumulation(self.kernel)]

    @property
    def most_slices(self) -> int:
        return shape(self.kernel.args[1])[1] if self.is_attention else self.rows

    @property
    def repeated_bytes(self) -> int:
        """The bytes that every slice moves again: the weight, or its gradient both ways."""
        if is_accumulation(self.kernel):
            return 2 * nbytes(value(self.kernel))
        return 0 if self.is_attention else nbytes(value(self._operands[1]))

    @property
    def _operands(self) -> tuple[Node, ...]:
        return arguments(self.kernel)[LEFT_OPERAND[kernel_name(self.kernel)] :]

    def module(self) -> nn.Module:
        """Returns a module that takes a span, the results so far, and the kernel's arguments."""
        if is_accumulation(self.kernel):
            return _GradientSlice(self.kernel.target)
        if is_triton(self.kernel):
            return _TritonSlice(self.kernel.target, self.is_attention)
        return _ProductSlice(self.kernel.target)


def sliced(segment: Segment) -> Sliced | None:
    """Splits a segment around its only heavy kernel, if that is a matmul or Triton's attention."""
    if _cut not in segment.derived:
        segment.derived[_cut] = _cut(segment)  # cached, so that its modules are reused
    return segment.derived[_cut]


def _cut(segment: Segment) -> Sliced | None:
    heavy = [index for index, node in enumerate(segment.nodes) if flops(node)]
    if len(heavy) != 1 or not _can_slice(kernel := segment.nodes[heavy[0]]):
        return None
    pieces = segment.nodes[: heavy[0]], segment.nodes[heavy[0] + 1 :]
    before, after = (segment_of(segment.phase, own) if own else None for own in pieces)
    return Sliced(before, kernel, after)


def _can_slice(kernel: Node) -> bool:
    if symbolic_arguments(kernel):
        return False
    if is_triton(kernel) or is_accumulation(kernel):
        return True
    has_row_bias = kernel_name(kernel) == "addmm" and len(shape(kernel.args[0])) > 1
    return kernel.target in _WITH_OUT and not kernel.kwargs and not has_row_bias


class _ProductSlice(nn.Module):
    """Fills some rows of a product's result, which the first slice allocates."""

    def __init__(self, kernel: Any) -> None:
        super().__init__()
        self._kernel = kernel

    def forward(self, span: Span, result: Tensor | None, *operands: Tensor) -> Tensor:
        *bias, left, right = operands
        rows = bounds(len(left), span)
        result = left.new_empty(len(left), right.shape[1]) if result is None else result
        _WITH_OUT[self._kernel](*bias, left[rows], right, out=result[rows])
        return result


class _TritonSlice(nn.Module):
    def __init__(self, kernel: Any, by_heads: bool) -> None:
        super().__init__()
        self._kernel, self._by_heads = kernel, by_heads

    def forward(self, span: Span, results: Any, *args: Any) -> Any:
        count = args[1].shape[1] if self._by_heads else len(args[0])
        return self._kernel(*args, part=bounds(count, span), out=results)


class _GradientSlice(nn.Module):
    """Adds some tokens' share to a weight's gradient."""

    def __init__(self, kernel: Any) -> None:
        super().__init__()
        self._kernel = kernel
        mark_impure(self)

    def forward(self, span: Span, _: object, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        tokens = bounds(len(right), span)
        return self._kernel(total, left[:, tokens], right[tokens])


def bounds(count: int, span: Span) -> slice:
    """Returns a span's rows. Given enough tiles, it cuts between them, to add no partial tile."""
    first, last, units = span
    size = _TILE if count >= _TILE * units else 1
    tiles = -(-count // size)
    return slice(tiles * first // units * size, min(tiles * last // units * size, count))
