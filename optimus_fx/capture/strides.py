"""Gives each operator's inputs the layout that they had when traced.

Passes change strides: a tensor arrives contiguous from another rank, or as another kernel wrote it.
Some ATen kernels, such as GroupNorm's backward, count on a `.contiguous()` that left no node when
traced, and silently misread any other layout. So only the operators listed here are trusted.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from optimus_fx.ir.graphs import (
    aten,
    emit,
    has_tag,
    is_attention,
    is_view,
    kernel_name,
    named,
    operations,
    shape,
    value,
)
from optimus_fx.ir.sizes import example_of, memory_order
from optimus_fx.torch_private import OpOverload, is_mutating, tree_leaves, tree_map_only

Tensor = torch.Tensor

ALIGNED_BYTES = 16  # CUDA's memory-efficient attention reads rows that start at such multiples
_BIAS_POSITIONS: dict[Any, int] = {
    aten._scaled_dot_product_efficient_attention.default: 3,
    aten._scaled_dot_product_efficient_attention_backward.default: 4,
}
_TRACED = "traced_layouts"
_REINTERPRETING_VIEWS = torch.ops.aten.view_as_complex.default, torch.ops.aten.view.dtype
_TAKE_ANY_LAYOUT = {
    *("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"),
    *("native_layer_norm", "embedding", "embedding_dense_backward"),
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
    *("nll_loss_forward", "nll_loss_backward", "sum", "mean", "all", "any", "cumsum"),
    *("gelu_backward", "silu_backward", "slice_backward", "select_backward", "constant_pad_nd"),
    *("cat", "_to_copy", "copy", "index", "index_put", "index_select", "masked_scatter"),
    *("new_zeros", "zeros_like", "ones_like", "as_strided_scatter"),
}


class _MemoryOrder(NamedTuple):
    order: tuple[int, ...]  # its dimensions in memory, the outermost first
    is_dense: bool
    has_dense_rows: bool


def note_layouts(graph: Graph) -> None:
    """Notes the layouts of each operator's inputs. Call it before any pass changes the graph."""
    for node in filter(_may_need_layout, operations(graph)):
        node.meta[_TRACED] = node.target, [_memory_order(value(arg)) for arg in _operands(node)]


def restore_layouts(graph: Graph) -> None:
    """Adds calls that copy an input only if its layout turns out to differ."""
    for node in operations(graph):
        if any(calls := restorers(node)):
            _restore(node, calls)
        if node.target in _BIAS_POSITIONS and named(node)["attn_bias"] is not None:
            _align_bias(node)


def restorers(node: Node) -> list[tuple[Any, ...] | None]:
    """Returns, for each operand, None or the function and arguments that restore its layout."""
    target, layouts = node.meta.get(_TRACED, (None, ()))
    if target is not node.target:  # `emit` copies the note to other operators
        return []

    def restorer(operand: Node, traced: _MemoryOrder | None) -> tuple[Any, ...] | None:
        if traced is None:
            return None
        if traced.is_dense and len(shape(operand)) == len(traced.order) and not is_attention(node):
            return in_order, traced.order
        return (with_dense_rows,) if traced.has_dense_rows else None

    return [restorer(*pair) for pair in zip(_operands(node), layouts, strict=False)]


def in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """Returns `tensor` dense in `order`. Resets size-1 strides too, from which ATen guesses."""
    if tensor.stride() == _dense_strides(tensor.shape, order):
        return tensor
    permuted = tensor.permute(order)
    dense = permuted.contiguous().view(-1).view(permuted.shape)
    return dense.permute([order.index(dim) for dim in range(len(order))])


@functools.lru_cache(maxsize=4096)
def _dense_strides(sizes: torch.Size, order: tuple[int, ...]) -> tuple[int, ...]:
    strides = {dim: math.prod(sizes[d] for d in order[at + 1 :]) for at, dim in enumerate(order)}
    return tuple(strides[dim] for dim in range(len(order)))


def with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def aligned_bias(bias: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Returns `bias` in the scores' shape, with dense rows that start at aligned addresses.
    It copies only a bias that is not aligned, and of that only the rows that differ."""
    scores = *query.shape[:3], key.shape[2]
    bias, step = bias.expand(scores), ALIGNED_BYTES // bias.element_size()
    *outer, inner = bias.stride()
    if inner == 1 and not any(start % step for start in (*outer, bias.storage_offset())):
        return bias
    distinct = [size if stride else 1 for size, stride in zip(scores, outer, strict=False)]
    rows = bias.as_strided((*distinct, scores[3]), bias.stride())
    padded = bias.new_empty((*distinct, scores[3] + -scores[3] % step))
    return padded[..., : scores[3]].copy_(rows).expand(scores)


def _align_bias(node: Node) -> None:
    bias, query, key = (named(node)[name] for name in ("attn_bias", "query", "key"))
    with node.graph.inserting_before(node):
        aligned = emit(node.graph, node, aligned_bias, bias, query, key, val=value(bias))
    node.update_arg(_BIAS_POSITIONS[node.target], aligned)


def _may_need_layout(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or is_mutating(node.target):
        return False
    if is_view(node) or has_tag(node, torch.Tag.pointwise):
        return node.target in _REINTERPRETING_VIEWS
    return kernel_name(node) not in _TAKE_ANY_LAYOUT


def _operands(node: Node) -> list[Node]:
    return [leaf for leaf in tree_leaves((node.args, node.kwargs)) if isinstance(leaf, Node)]


def _memory_order(val: object) -> _MemoryOrder | None:
    tensor = example_of(val)
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.numel() < 2:
        return None
    order = memory_order(tensor)
    is_dense = tensor.permute(order).is_contiguous()
    return _MemoryOrder(order, is_dense, tensor.stride(-1) == 1)


def _restore(node: Node, calls: list[tuple[Any, ...] | None]) -> None:
    pending = iter(calls)

    def restored(operand: Node) -> Node:
        if (call := next(pending, None)) is None:
            return operand
        function: Callable[..., Tensor] = call[0]
        return emit(node.graph, node, function, operand, *call[1:], val=value(operand))

    with node.graph.inserting_before(node):
        node.args, node.kwargs = tree_map_only(Node, restored, (node.args, node.kwargs))
