"""Rules for linear layers, with their biases, activations and gates, and for their gradients."""

from typing import Any, NamedTuple

from torch.fx import Node

from optimus_fx.ir.graphs import arguments, aten, calls, kernel_name, shape, site, value
from optimus_fx.passes.lowering.patterns import match
from optimus_fx.passes.lowering.rewrite import Declined, Rewrite, are_alike, sole_user
from optimus_fx.triton_kernels.activation import activation, activation_backward, gated_backward
from optimus_fx.triton_kernels.column_sum import column_sum
from optimus_fx.triton_kernels.linear import (
    add_product,
    linear,
    linear_activation,
    linear_activation_backward,
)

_QUICK_GATE = ("sigmoid", ("mul", "x", 1.702))
_QUICK_GELU_BACKWARD = (
    "add",
    ("mul", "grad", _QUICK_GATE),
    ("mul", ("sigmoid_backward", ("mul", "grad", "x"), _QUICK_GATE), 1.702),
)


class _Layer(NamedTuple):
    product: Node
    left: Node
    right: Node
    bias: Node | None


class _Activation(NamedTuple):
    kind: str
    before: Node
    gradient: Node | None = None


def _layer(node: Any) -> _Layer | None:
    """Returns the linear layer that gives `node`, through a reshape and a later bias."""
    if calls(node, aten.mm.default):
        return _Layer(node, node.args[0], node.args[1], None)
    if calls(node, aten.addmm.default) and not node.kwargs:
        bias, left, right = node.args
        return _Layer(node, left, right, bias) if shape(bias) == shape(node)[1:] else None
    if not calls(node, aten.reshape.default, aten.add.Tensor) or node.kwargs:
        return None
    inner, second = node.args
    if not isinstance(inner, Node) or not sole_user(inner):
        return None
    if node.target is aten.reshape.default:
        return _layer(inner)
    layer = None if calls(inner, aten.add.Tensor) else _layer(inner)
    if layer is None or layer.bias is not None or not isinstance(second, Node):
        return None
    is_bias = shape(second) == shape(layer.product)[1:] == shape(inner)[-1:]
    return layer._replace(bias=second) if is_bias and are_alike(inner, node) else None


def _kind(node: Node) -> str:
    name = kernel_name(node).removesuffix("_backward")
    return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else name


def _activation(node: Any) -> _Activation | None:
    if calls(node, aten.gelu.default, aten.silu.default, aten.relu.default):
        return _Activation(_kind(node), node.args[0])
    bound = match(node, ("mul", "x", _QUICK_GATE))
    return _Activation("quick_gelu", bound["x"]) if bound and are_alike(node, bound["x"]) else None


def _activation_backward(node: Node) -> _Activation | None:
    if calls(node, aten.gelu_backward.default, aten.silu_backward.default):
        gradient, before, kind = *arguments(node)[:2], _kind(node)
    elif bound := match(node, ("threshold_backward", "grad", "x", 0)):
        gradient, before, kind = bound["grad"], bound["x"], "relu"
    elif bound := match(node, _QUICK_GELU_BACKWARD):
        gradient, before, kind = bound["grad"], bound["x"], "quick_gelu"
    else:
        return None
    return _Activation(kind, before, gradient) if are_alike(node, gradient, before) else None


def _gated(node: Any) -> tuple[_Activation, Node] | None:
    """Matches `activation(before) * factor`."""
    if not calls(node, aten.mul.Tensor) or not are_alike(node, *node.args):
        return None
    for gate, factor in (node.args, node.args[::-1]):
        if (act := _activation(gate)) and sole_user(gate) and gate is not factor:
            return act, factor
    return None


def _gate_gradients(rewrite: Rewrite, node: Node) -> None:
    """Fuses the products of a gate's gradient with the factor and with the activation."""
    act = _activation_backward(node)
    scaled: Any = act and act.gradient
    if not act or not calls(scaled, aten.mul.Tensor) or not are_alike(node, *scaled.args):
        return
    for gradient, factor in (scaled.args, scaled.args[::-1]):
        for other in gradient.users:
            gate = (match(other, ("mul", "grad", "gate"), grad=gradient) or {}).get("gate")
            if other is not scaled and _activation(gate) == (act.kind, act.before, None):
                inputs = gradient, act.before, factor, act.kind
                both = rewrite.call(min(other, scaled), gated_backward, *inputs)
                rewrite.replace(node, both, 0)
                return rewrite.replace(other, both, 1)


def _layer_and_activation_backward(rewrite: Rewrite, node: Node) -> None:
    act = _activation_backward(node)
    layer = act and _layer(act.gradient)
    if not act or not act.gradient or not layer or layer.bias is not None:
        return
    if len(act.gradient.users) == 1 + (act.kind == "quick_gelu"):
        before = rewrite.reshaped(layer.product, act.before, shape(layer.product))
        inputs = layer.left, layer.right, before, act.kind
        rewrite.replace(node, rewrite.call(layer.product, linear_activation_backward, *inputs))


def _lone_activation_backward(rewrite: Rewrite, node: Node) -> None:
    if act := _activation_backward(node):
        inputs = act.gradient, act.before, act.kind
        rewrite.replace(node, rewrite.call(node, activation_backward, *inputs))


def _layer_and_gate(rewrite: Rewrite, node: Node) -> None:
    if (gated := _gated(node)) and (layer := _layer(gated[1])):
        act, factor = gated
        if act.before is not factor:
            gate = rewrite.reshaped(layer.product, act.before, shape(layer.product))
            _activate(rewrite, layer, factor, node, gate, act.kind)


def _gate(rewrite: Rewrite, node: Node) -> None:
    if gated := _gated(node):
        act, factor = gated
        rewrite.replace(node, rewrite.call(node, activation, act.before, factor, act.kind))


def _layer_and_activation(rewrite: Rewrite, node: Node) -> None:
    if (act := _activation(node)) and (layer := _layer(act.before)):
        _activate(rewrite, layer, act.before, node, None, act.kind)


def _activate(
    rewrite: Rewrite, layer: _Layer, before: Node, after: Node, gate: Node | None, kind: str
) -> None:
    """Fuses a layer with its activation. Stores the layer's output only if others read it."""
    is_read = len(before.users) > 1 + (kind == "quick_gelu" and gate is None)
    both = rewrite.call(layer.product, linear_activation, *layer[1:], gate, kind, is_read)
    rewrite.replace(before if is_read else None, both, 0)
    rewrite.replace(after, both, 1)


def _lone_activation(rewrite: Rewrite, node: Node) -> None:
    if act := _activation(node):
        rewrite.replace(node, rewrite.call(node, activation, act.before, None, act.kind))


def _layer_and_bias(rewrite: Rewrite, node: Node) -> None:
    if calls(node, aten.add.Tensor) and (layer := _layer(node)):
        rewrite.replace(node, rewrite.call(layer.product, linear, *layer[1:]))


def _product(rewrite: Rewrite, node: Node) -> None:
    if calls(node, aten.addmm_.default):
        rewrite.replace(node, rewrite.call(node, add_product, *node.args))
    elif calls(node, aten.bmm.default, aten.baddbmm.default):
        raise Declined("a batched product; attention is lowered only where it is PyTorch's SDPA")
    elif calls(node, aten.mm.default, aten.addmm.default):
        if not (layer := _layer(node)):
            raise Declined("it is scaled, or adds a matrix")
        rewrite.replace(node, rewrite.call(node, linear, *layer[1:]))


def _bias_gradient(rewrite: Rewrite, node: Node) -> None:
    if site(node).backward and sums_columns(node) and value(node).is_floating_point():
        rewrite.replace(node, rewrite.call(node, column_sum, node.args[0]))


def sums_columns(node: Any) -> bool:
    if not calls(node, aten.sum.dim_IntList) or node.kwargs or not value(node).numel():
        return False
    summed, dims = node.args[:2]
    return bool(dims) and sorted(dims) == list(range(len(shape(summed)) - 1))


RULES = (
    *(_gate_gradients, _layer_and_activation_backward, _lone_activation_backward),
    *(_layer_and_gate, _gate, _layer_and_activation, _lone_activation),
    *(_layer_and_bias, _product, _bias_gradient),
)
