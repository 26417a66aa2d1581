"""Runs a segment's heavy kernels in slices of their tokens or heads, with other work in between."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from optimus_fx.ir.sizes import is_symbolic
from optimus_fx.passes.segment import Segment, kernel_runs, segment_of
from optimus_fx.torch_private import mark_impure

Tensor = torch.Tensor
Span = tuple[int, int, int]

_WITH_OUT = {aten.mm.default: aten.mm.out, aten.addmm.default: aten.addmm.out}
_TILE = 128  # rows
_USUAL_SIZE = 1024  # stands for a size that varies, in sharing a segment's units among its kernels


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


class Piece(NamedTuple):
    """One heavy kernel with the light ones around it, and the share of the segment that it is."""

    work: Sliced | Segment  # a segment, if it cannot be cut
    start: float
    end: float

    def units(self, count: int) -> tuple[int, int]:
        return round(self.start * count), round(self.end * count)

    def part_of(self, span: Span) -> Span | None:
        """Returns the piece's own span within its segment's, or None if it has no work there."""
        first, last, count = span
        start, end = self.units(count)
        if start == end or isinstance(self.work, Segment):
            return (0, 1, 1) if first <= start < last or start == last == count else None
        first, last = max(first, start), min(last, end)
        return (first - start, last - start, end - start) if first < last else None


def pieces(segment: Segment) -> list[Piece]:
    """Splits a segment by its heavy kernels. Returns [] unless one of them can be sliced."""
    if Piece not in segment.derived:  # cached, so that its modules are reused
        segment.derived[Piece] = _pieces(segment)
    return segment.derived[Piece]


def _pieces(segment: Segment) -> list[Piece]:
    heavy = [node for node in segment.nodes if flops(node)]
    if not any(map(_can_slice, heavy)):
        return []
    runs = kernel_runs(list(segment.nodes))
    runs[len(heavy) - 1 :] = [list(itertools.chain(*runs[len(heavy) - 1 :]))]
    works: list[Sliced | Segment] = []
    for kernel, run in zip(heavy, runs, strict=True):
        around = run[: run.index(kernel)], run[run.index(kernel) + 1 :]
        if _can_slice(kernel):
            before, after = (segment_of(segment.phase, own) if own else None for own in around)
            works.append(Sliced(before, kernel, after))
        else:
            works.append(segment_of(segment.phase, run))
    edges = [0.0, *itertools.accumulate(map(_usual_flops, heavy))]
    shares = itertools.pairwise(edge / edges[-1] for edge in edges)
    return [Piece(work, *share) for work, share in zip(works, shares, strict=True)]


def _usual_flops(kernel: Node) -> float:
    work = flops(kernel)
    if is_symbolic(work):
        work = work.xreplace(dict.fromkeys(work.free_symbols, _USUAL_SIZE))
    return max(float(work), 1.0)


def _can_slice(kernel: Node) -> bool:
    if symbolic_arguments(kernel):
        return False
    if is_triton(kernel) or is_accumulation(kernel):
        return kernel_name(kernel) in (*LEFT_OPERAND, *TRITON_ATTENTION)
    return kernel.target in _WITH_OUT and not kernel.kwargs


class _ProductSlice(nn.Module):
    """Fills some rows of a product's result, which the first slice allocates."""

    def __init__(self, kernel: Any) -> None:
        super().__init__()
        self._kernel = kernel

    def forward(self, span: Span, result: Tensor | None, *operands: Tensor) -> Tensor:
        *bias, left, right = operands
        rows = bounds(len(left), span)
        bias = [x.expand(len(left), -1)[rows] if x.dim() > 1 else x for x in bias]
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
