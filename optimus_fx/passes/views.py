"""Drops the views that autograd puts around each matrix product, as each costs the host a call."""

import torch
from torch.fx import Graph, Node

from optimus_fx.ir.graphs import (
    arguments,
    aten,
    calls,
    emit,
    has_tag,
    is_accumulation,
    is_random,
    operations,
    remove_dead_nodes,
    shape,
    site,
    value,
)
from optimus_fx.ir.sizes import blank, is_tensor

_RESHAPE = aten.reshape.default
_ACTIVATIONS = (
    *(aten.silu.default, aten.silu_backward.default),
    *(aten.gelu.default, aten.gelu_backward.default),
)


def drop_views(graph: Graph) -> None:
    """Runs an elementwise kernel before its operands' reshapes, joins a reshape of a reshape, and
    shares equal ones. Needs sites, and changes nothing that passes between stages."""
    known: dict[object, Node] = {}
    for node in operations(graph):
        if _is_elementwise(node) and (bases := _bases(node)):
            _sink_reshape(node, bases)
        elif calls(node, _RESHAPE):
            base = arguments(node)[0]
            if _is_reshape_beside(base, node):
                node.update_arg(0, base := arguments(base)[0])
            same = known.setdefault((base, shape(node), site(node)), node)
            same = base if shape(base) == shape(node) and base.op != "placeholder" else same
            if all(user.op != "output" and _are_beside(user, same) for user in node.users):
                node.replace_all_uses_with(same)
    remove_dead_nodes(graph)


def _are_beside(first: Node, second: Node) -> bool:
    return "placeholder" in (first.op, second.op) or site(first).home == site(second).home


def _is_reshape_beside(arg: Node, reader: Node) -> bool:
    return calls(arg, _RESHAPE) and all(_are_beside(x, reader) for x in (arg, arguments(arg)[0]))


def _is_elementwise(node: Node) -> bool:
    if not has_tag(node, torch.Tag.pointwise) and not calls(node, *_ACTIVATIONS):
        return False
    is_pure = not is_accumulation(node) and not is_random(node.target, node.args, node.kwargs)
    return is_pure and is_tensor(value(node)) and not calls(node, aten.clone.default)


def _bases(node: Node) -> dict[Node, Node]:
    """Maps each operand to the matrix that it is a reshape of, if all are of one shape."""
    operands = node.all_input_nodes
    if not all(shape(arg) == shape(node) and _is_reshape_beside(arg, node) for arg in operands):
        return {}
    bases = {arg: arguments(arg)[0] for arg in operands}
    shapes = set(map(shape, bases.values()))
    return bases if len(shapes) == 1 and len(shapes.pop()) == 2 else {}


def _sink_reshape(node: Node, bases: dict[Node, Node]) -> None:
    whole, users = value(node), list(node.users)
    node.meta["val"] = blank(shape(next(iter(bases.values()))), whole.dtype)
    for operand, base in bases.items():
        node.replace_input_with(operand, base)
    with node.graph.inserting_after(node):
        restored = emit(node.graph, node, _RESHAPE, node, list(whole.shape), val=whole)
    for user in users:
        user.replace_input_with(node, restored)
