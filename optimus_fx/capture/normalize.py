"""Rewrites a traced graph into few operators, whose views work on any strides."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from optimus_fx.capture.strides import in_order, note_layouts
from optimus_fx.errors import CaptureError
from optimus_fx.ir.graphs import (
    arguments,
    aten,
    calls,
    emit,
    is_attention,
    is_view,
    operations,
    origin,
    remove_dead_nodes,
    shape,
    value,
)
from optimus_fx.ir.sizes import Size, example_of, is_symbolic, memory_order
from optimus_fx.torch_private import named_arguments


def normalize(graph: Graph) -> None:
    """Needs a graph without in-place operations. Its views become `reshape`, `permute`, `expand`,
    `slice` and `select`, with explicit sizes and dimensions that count from the front."""
    remove_dead_nodes(graph)
    note_layouts(graph)
    for node in operations(graph):
        rule = _RULES.get(node.target)
        if rule is not None:
            with graph.inserting_before(node):
                replacement = rule(node)
            if replacement is not node:
                node.replace_all_uses_with(replacement)
                graph.erase_node(node)
    remove_dead_nodes(graph)


def restride(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Returns `tensor` with the memory layout that it had when traced."""
    if tensor.stride() == tuple(strides) and tensor.storage_offset() == 0:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def may_become_alias(node: Node) -> bool:
    """Whether `normalize` may drop this copy of a tensor."""
    if calls(node, aten.cat.default):
        return sum(value(tensor).numel() > 0 for tensor in arguments(node)[0]) < 2
    if calls(node, aten.pow.Tensor_Scalar):
        return bool(node.args[1] == 1)
    return calls(node, aten.lift_fresh_copy.default)


def reads_past_its_input(node: Node) -> bool:
    """Whether `node` is an `as_strided` of part of a tensor, which `normalize` refuses."""
    if _RULES.get(node.target) is not _as_strided:
        return False
    base = example_of(value(_first_input(node)))
    return bool(base.storage_offset()) or base.stride() != torch.empty_like(base).stride()


def _first_input(node: Node) -> Node:
    return arguments(node)[0]


def _call(node: Node, target: Any, *args: Any) -> Node:
    return emit(node.graph, node, target, *args, val=value(node))


def _reshape(node: Node) -> Node:
    base = _first_input(node)
    if calls(base, aten.reshape.default):
        base = _first_input(base)
    if shape(base) == shape(node):
        return base
    return _call(node, aten.reshape.default, base, list(shape(node)))


def _permute(node: Node) -> Node:
    base, *dims = arguments(node)
    order = list(range(len(shape(node))))
    if node.target is aten.permute.default:
        order = [order[dim] for dim in dims[0]]
    elif len(order) > 1:
        first, second = dims or (0, 1)
        order[first], order[second] = order[second], order[first]
    if calls(base, aten.permute.default):
        base, order = base.args[0], [base.args[1][dim] for dim in order]
    return base if order == sorted(order) else _call(node, aten.permute.default, base, order)


def _expand(node: Node) -> Node:
    base = _first_input(node)
    if shape(base) == shape(node):
        return base
    return _call(node, aten.expand.default, base, list(shape(node)))


def _sliced(node: Node, base: Node, dim: int, start: Any, end: Any, step: int = 1) -> Node:
    if shape(base) == shape(node):
        return base
    dim %= len(shape(base))
    return _call(node, aten.slice.Tensor, base, dim, *_bounds(shape(base)[dim], start, end, step))


def _bounds(size: Size, start: Size, end: Size, step: Size) -> tuple[Size, ...]:
    if not any(map(is_symbolic, (size, start, end, step))):
        return slice(start, end, step).indices(size)
    return 0 if start is None else start, size if end is None else end, step


def _slice(node: Node) -> Node:
    return _sliced(node, *named_arguments(aten.slice.Tensor, node.args, node.kwargs).values())


def _slice_backward(node: Node) -> Node:
    gradient, sizes, dim, start, end, step = arguments(node)
    if shape(gradient) == shape(node):
        return gradient
    bounds = _bounds(sizes[dim], start, end, step)
    return _call(node, node.target, gradient, sizes, dim % len(sizes), *bounds)


def _piece(node: Node) -> Node:
    """Turns one output of `split` or `unbind` into a view of its own."""
    pieces, index = arguments(node)
    if not calls(pieces, aten.unbind.int, aten.split.Tensor, aten.split_with_sizes.default):
        return node
    base = pieces.args[0]
    dim = named_arguments(pieces.target, pieces.args, pieces.kwargs)["dim"] % len(shape(base))
    if pieces.target is aten.unbind.int:
        return _call(node, aten.select.int, base, dim, index)
    start = sum(piece.shape[dim] for piece in value(pieces)[:index])
    return _sliced(node, base, dim, start, start + shape(node)[dim])


def _cat(node: Node) -> Node:
    """Drops empty operands. This also undoes a key-value cache, which appends to an empty one."""
    tensors, dim = named_arguments(aten.cat.default, node.args, node.kwargs).values()
    kept = [tensor for tensor in tensors if value(tensor).numel()] or tensors
    if any(value(tensor).dtype != value(node).dtype for tensor in kept):
        kept = [
            emit(node.graph, node, aten._to_copy.default, tensor, dtype=value(node).dtype)
            for tensor in kept
        ]
    if len(kept) > 1:
        return _call(node, aten.cat.default, kept, dim % len(shape(node)))
    takes_any_layout = all(is_attention(user) or is_view(user) for user in node.users)
    if takes_any_layout and example_of(value(kept[0])).stride(-1) == 1:
        return kept[0]
    return _call(node, aten.contiguous.default, kept[0])


def _stack(node: Node) -> Node:
    tensors, dim = named_arguments(aten.stack.default, node.args, node.kwargs).values()
    sizes = list(shape(node))
    sizes[dim] = 1
    slabs = [emit(node.graph, node, aten.reshape.default, tensor, sizes) for tensor in tensors]
    return _call(node, aten.cat.default, slabs, dim % len(sizes))


def _power(node: Node) -> Node:
    base, exponent = arguments(node)
    return base if exponent == 1 and value(base).dtype == value(node).dtype else node


def _as_strided(node: Node) -> Node:
    base = value(_first_input(node))
    if reads_past_its_input(node):
        raise CaptureError(
            f"Cannot trace module {origin(node).module!r}: it calls as_strided on part of a "
            "tensor. Call .clone() on that tensor first."
        )
    call = (restride, base.stride()) if torch.is_tensor(base) else (in_order, memory_order(base))
    node.update_arg(0, emit(node.graph, node, call[0], node.args[0], call[1], val=base))
    return node


_RULES: dict[Any, Callable[[Node], Node]] = {
    aten.detach.default: _first_input,
    aten.alias.default: _first_input,
    aten.lift_fresh_copy.default: _first_input,
    aten.view.default: _reshape,
    aten._unsafe_view.default: _reshape,
    aten._reshape_alias.default: _reshape,
    aten.unsqueeze.default: _reshape,
    aten.squeeze.default: _reshape,
    aten.squeeze.dim: _reshape,
    aten.squeeze.dims: _reshape,
    aten.t.default: _permute,
    aten.transpose.int: _permute,
    aten.permute.default: _permute,
    aten.expand.default: _expand,
    aten.slice.Tensor: _slice,
    aten.slice_backward.default: _slice_backward,
    operator.getitem: _piece,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.pow.Tensor_Scalar: _power,
    aten.as_strided.default: _as_strided,
    aten.as_strided_scatter.default: _as_strided,
}
