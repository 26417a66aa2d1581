"""Rewrites chains of light kernels as fewer that compute the same, up to rounding.

Autograd spells a norm's or a rotary embedding's backward in many passes over memory. Inductor would
fuse those, but it does not run on a CPU by default.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeGuard

from torch.fx import Graph, Node

from optimus_fx.ir.graphs import (
    arguments,
    aten,
    calls,
    emit,
    operations,
    remove_dead_nodes,
    shape,
    site,
    value,
)
from optimus_fx.ir.sizes import is_symbolic
from optimus_fx.passes.lowering.patterns import RMS_CORRECTIONS, match
from optimus_fx.passes.views import drop_views

_ADD, _MUL, _ADDMM = aten.add.Tensor, aten.mul.Tensor, aten.addmm.default
_SLOPES = {
    aten.silu.default: aten.silu_backward.default,
    aten.gelu.default: aten.gelu_backward.default,
}
_SCALINGS = _MUL, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar


def simplify(graph: Graph) -> None:
    """Needs sites. A rule reads only what its pattern read, and never merges two sites."""
    for rule in _RULES:
        _apply(rule, graph)
    drop_views(graph)
    _apply(_add_to_product, graph)


def _apply(rule: Callable[[Node], Node | None], graph: Graph) -> None:
    for node in operations(graph):
        if node.users and not node.kwargs and _is_float(node):
            with graph.inserting_before(node):
                if (replacement := rule(node)) is not None:
                    node.replace_all_uses_with(replacement)
    remove_dead_nodes(graph)


def _is_float(node: Node) -> bool:
    """Whether a node and its inputs have one floating-point type, so nothing is promoted."""
    dtype, *others = {getattr(value(arg), "dtype", None) for arg in (node, *node.all_input_nodes)}
    return not others and dtype is not None and dtype.is_floating_point


def _is_inner(arg: Any, reader: Node, *targets: object) -> TypeGuard[Node]:
    """Whether `arg` calls one of `targets`, for `reader` alone and at its site."""
    if not calls(arg, *targets) or arg.kwargs or len(arg.users) > 1:
        return False
    return site(arg) == site(reader) and _is_float(arg)


def _factor(arg: Any) -> float | None:
    """Returns the plain number by which `arg` scales its input, or None."""
    if not calls(arg, *_SCALINGS) or type(arg.args[1]) not in (int, float) or not arg.args[1]:
        return None
    return arg.args[1] if calls(arg, _MUL, aten.mul.Scalar) else 1 / arg.args[1]


def _is_moderate(factor: float | None) -> bool:
    """Whether a factor may be applied in another order. A mask's `finfo.min` would overflow."""
    return factor is not None and 1 / 8 <= abs(factor) <= 8


def _call(like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    return emit(like.graph, like, target, *args, val=value(like), **kwargs)


def _both_ways(node: Node) -> list[tuple[Any, Any]]:
    first, second = arguments(node)
    return [(first, second), (second, first)]


def _sigmoid_gate(node: Node) -> Node | None:
    """`x * sigmoid(k * x)` is `silu(k * x) / k`, whose backward is one kernel on one tensor."""
    for x, gate in _both_ways(node) if calls(node, _MUL) else ():
        if not calls(gate, aten.sigmoid.default) or site(gate) != site(node):
            continue
        scaled = gate.args[0]
        if not calls(scaled, _MUL) or scaled.args[0] is not x or not (k := _factor(scaled)):
            continue
        if not 1 <= k <= 2 or (backward := _gate_backward(node, x, gate, k)) is None:
            continue
        result = _call(node, aten.div.Tensor, _call(node, aten.silu.default, scaled), k)
        for total, gradient in backward:
            with node.graph.inserting_before(total):
                fused = _call(total, aten.silu_backward.default, gradient, scaled)
                total.replace_all_uses_with(fused)
        return result
    return None


def _gate_backward(product: Node, x: Node, gate: Node, k: float) -> list[tuple[Node, Node]] | None:
    """Finds the sum `g * gate + k * sigmoid_backward(g * x, gate)` and its `g`. Returns [] if there
    is no backward, and None if anything else reads the gate."""
    readers = [user for user in gate.users if user is not product]
    if not readers:
        return []
    if len(readers) != 2:
        return None
    direct, slope = sorted(readers, key=lambda user: not calls(user, _MUL))
    if not calls(direct, _MUL) or direct.args[1] is not gate or len(direct.users) != 1:
        return None
    total, gradient = next(iter(direct.users)), arguments(direct)[0]
    if not calls(total, _ADD) or total.kwargs or site(total).home != site(product).home:
        return None
    through = next((other for term, other in _both_ways(total) if term is direct), None)
    is_match = (
        _is_inner(through, total, _MUL)
        and through.args == (slope, k)
        and _is_inner(slope, total, aten.sigmoid_backward.default)
        and _is_inner(inner := slope.args[0], total, _MUL)
        and inner.args == (gradient, x)
        and shape(gradient) == shape(x)
    )
    return [(total, gradient)] if is_match else None


def _rms_backward(node: Node) -> Node | None:
    """With `n = x * rstd`, the gradient is `rstd * (g - n * mean(g * n))`. That is half the
    kernels, and the forward need not keep `x` beside `n`."""
    matches = (match(node, ("add", "rest", correction)) for correction in RMS_CORRECTIONS)
    if not (bound := next(filter(None, matches), None)) or type(bound["width"]) is not int:
        return None
    x, rstd, gradient, direct = bound["x"], bound["rstd"], bound["grad"], ("mul", "grad", "rstd")
    rest = match(bound["rest"], ("add", "carried", direct), **bound)
    normed = next((n for n in rstd.users if match(n, ("mul", "x", "rstd"), **bound)), None)
    if not normed or not (rest or match(bound["rest"], direct, **bound)):
        return None
    is_rowwise = list(bound["dims"]) == [len(shape(x)) - 1] and shape(rstd) == (*shape(x)[:-1], 1)
    is_alike = all(shape(n) == shape(x) and _is_float(n) for n in (node, bound["rest"], normed))
    if not is_rowwise or not is_alike or shape(gradient) != shape(x) or normed > node:
        return None
    if any(site(n).home != site(node).home for n in (normed, bound["rest"])):
        return None
    along = _call(node, _MUL, gradient, normed), bound["dims"], True
    slope = emit(node.graph, node, aten.sum.dim_IntList, *along, val=value(rstd))
    inner = _call(node, aten.addcmul.default, gradient, normed, slope, value=-1 / bound["width"])
    if rest:
        return _call(node, aten.addcmul.default, rest["carried"], inner, rstd)
    return _call(node, _MUL, inner, rstd)


def _activate_again(node: Node) -> Node | None:
    """A gate's backward reads the activation's input anyway, so its result need not be kept."""
    for gate, gradient in _both_ways(node) if calls(node, _MUL) and site(node).backward else ():
        if not calls(gate, *_SLOPES) or site(gate) != replace(site(node), backward=False):
            continue
        is_read = any(calls(user, _SLOPES[gate.target]) for user in gate.args[0].users)
        if is_read and [
            user for user in gate.users if user.op == "output" or site(user).backward
        ] == [node]:
            again = emit(node.graph, node, gate.target, *gate.args, val=value(gate), **gate.kwargs)
            return _call(node, _MUL, again, gradient)
    return None


def _add_to_product(node: Node) -> Node | None:
    """Turns `a + b @ c` into `addmm`, as where the gradients of q, k and v meet."""
    for addend, product in _both_ways(node) if calls(node, _ADD) else ():
        is_alike = isinstance(addend, Node) and shape(addend) == shape(node)
        if is_alike and _is_inner(product, node, aten.mm.default) and shape(product) == shape(node):
            return None if addend is product else _call(node, _ADDMM, addend, *product.args)
    return None


def _halves(node: Node) -> Node | None:
    """Joins the gradients of two slices that make a whole, instead of padding and adding them."""
    halves = arguments(node) if calls(node, _ADD) else ()
    if not halves or not all(_is_inner(half, node, aten.slice_backward.default) for half in halves):
        return None
    if any(type(bound) is not int for half in halves for bound in half.args[3:]):
        return None
    first, second = sorted(map(arguments, halves), key=lambda args: args[3])
    sizes, dim = list(shape(node)), first[2]
    edges = (sizes, dim, 0, second[3], 1), (sizes, dim, first[4], sizes[dim], 1)
    if tuple((list(args[1]), *args[2:]) for args in (first, second)) != edges:
        return None
    return _call(node, aten.cat.default, [first[0], second[0]], dim)


def _scale_before_expanding(node: Node) -> Node | None:
    scales = calls(node, *_SCALINGS) and (_factor(node) is not None or is_symbolic(node.args[1]))
    if not scales or not _is_inner(base := node.args[0], node, aten.expand.default):
        return None
    small = arguments(base)[0]
    scaled = emit(node.graph, node, node.target, small, node.args[1], val=value(small))  # type: ignore[arg-type]
    return emit(node.graph, node, aten.expand.default, scaled, list(shape(node)))


def _multiply_add(node: Node) -> Node | None:
    """Turns `a + b * c` into `addcmul`, where `c` may itself be scaled by a number."""
    for addend, product in _both_ways(node) if calls(node, _ADD) else ():
        if not isinstance(addend, Node) or not _is_inner(product, node, _MUL):
            continue
        if not all(isinstance(arg, Node) for arg in product.args):
            continue
        for factor, other in _both_ways(product):
            if _is_inner(other, node, _MUL, aten.mul.Scalar) and _is_moderate(k := _factor(other)):
                return _call(node, aten.addcmul.default, addend, factor, other.args[0], value=k)
        return _call(node, aten.addcmul.default, addend, *product.args)
    return None


_RULES: tuple[Callable[[Node], Node | None], ...] = (
    _sigmoid_gate,
    _rms_backward,
    _activate_again,
    _halves,
    _scale_before_expanding,
    _multiply_add,
)
