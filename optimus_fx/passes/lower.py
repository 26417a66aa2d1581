"""Replaces the encoders' linear layers and norms, forward and backward, with Triton kernels.

Rules match operators, not module names, and leave as ATen whatever they do not know.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from optimus_fx.errors import PlanError
from optimus_fx.graphs import (
    arguments,
    aten,
    calls,
    emit,
    kernel_name,
    operations,
    remove_dead_nodes,
    shape,
    site,
    value,
)
from optimus_fx.passes.patterns import match
from optimus_fx.schedule.work import LLM
from optimus_fx.torch_private import OpOverload, named_arguments, tree_leaves
from optimus_fx.triton_kernels.activation import activation_backward
from optimus_fx.triton_kernels.column_sum import column_sum
from optimus_fx.triton_kernels.linear import add_product, linear, linear_activation
from optimus_fx.triton_kernels.norm import (
    MAX_WIDTH,
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
)

_QUICK_GATE = ("sigmoid", ("mul", "x", 1.702))
_QUICK_GELU = ("mul", "x", _QUICK_GATE)
_QUICK_GELU_BACKWARD = (
    "add",
    ("mul", "grad", _QUICK_GATE),
    ("mul", ("sigmoid_backward", ("mul", "grad", "x"), _QUICK_GATE), 1.702),
)
_INVERSE_RMS = ("rsqrt", ("add", ("mean", ("pow", "x", 2), "dims", True), "eps"))
_RMS_SLOPE = ("mul", ("mul", ("sum", ("mul", "grad", "x")), -0.5), ("pow", "rstd", 3))
_RMS_CORRECTION = ("mul", ("div", ("expand", _RMS_SLOPE), "width"), ("mul", "x", 2.0))


def lower_to_triton(graph: Graph, device: torch.device) -> None:
    """Needs sites and local shapes."""
    rules = (
        _activation_backward,
        _rms_norm,
        _rms_norm_backward,
        _norm,
        _product,
        _bias,
        _activation,
    )
    for rule in (*rules, _bias_gradient):
        for node in operations(graph):
            if site(node).part != LLM and _has_kernel_type(node, device):
                with graph.inserting_before(node):
                    rule(node)
        remove_dead_nodes(graph)


def _has_kernel_type(node: Node, device: torch.device) -> bool:
    first = next(iter(tree_leaves(value(node))), None)
    first = value(node.all_input_nodes[0]) if first is None and node.all_input_nodes else first
    if not torch.is_tensor(first) or not first.numel():
        return False
    if first.dtype == torch.bfloat16 and device.type == "cpu":
        raise PlanError(
            "Plan.kernels='triton' runs in Triton's interpreter on a CPU, whose bfloat16 results "
            "are wrong. Use kernels='aten', or a float32 or float16 model."
        )
    return first.dtype in (torch.float32, torch.float16, torch.bfloat16)


def _become(node: Node, target: Any, *args: Any) -> None:
    node.target, node.args, node.kwargs = target, args, {}


def _output(node: Node, index: int) -> Node:
    return emit(node.graph, node, operator.getitem, node, index)


def _is_local(inner: Node, reader: Node) -> bool:
    return site(inner).home == site(reader).home


def _product(node: Node) -> None:
    if calls(node, aten.mm.default):
        _become(node, linear, *node.args, None)
    elif calls(node, aten.addmm_.default):
        _become(node, add_product, *node.args)
    elif calls(node, aten.addmm.default) and not node.kwargs:
        bias, left, right = node.args
        if shape(bias) == shape(node)[1:]:
            _become(node, linear, left, right, bias)


def _linear_behind(node: Any, reader: Node) -> Node | None:
    """The Triton linear layer whose output `node` is, reshaped at most."""
    if calls(node, aten.reshape.default) and len(node.args[0].users) == 1:
        node = node.args[0]
    return node if calls(node, linear) and _is_local(node, reader) else None


def _bias(node: Node) -> None:
    """A linear layer on a strided input adds its bias afterwards."""
    if not calls(node, aten.add.Tensor) or node.kwargs or len(node.all_input_nodes) != 2:
        return
    product, bias = arguments(node)
    layer = _linear_behind(product, node)
    if layer is None or layer.args[2] is not None or len(product.users) > 1:
        return
    same_type = value(bias).dtype == value(layer).dtype
    if same_type and shape(bias) == shape(layer)[1:] == shape(node)[-1:]:
        fused = emit(node.graph, node, linear, *layer.args[:2], bias, val=value(layer))
        _become(node, aten.reshape.default, fused, list(shape(node)))


def _activation_kind(node: Node) -> str:
    name = kernel_name(node).removesuffix("_backward")
    return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else name


def _activation(node: Node) -> None:
    if calls(node, aten.gelu.default, aten.silu.default, aten.relu.default):
        kind, before = _activation_kind(node), node.args[0]
    elif found := match(node, _QUICK_GELU):
        kind, before = "quick_gelu", found["x"]
    else:
        return
    layer = _linear_behind(before, node)
    if layer is None:
        return
    graph, both = node.graph, (value(layer), value(layer))
    with graph.inserting_before(layer):
        fused = emit(graph, layer, linear_activation, *layer.args, kind, val=both)
        activated = _output(fused, 1)
    _become(layer, operator.getitem, fused, 0)  # backward still reads the activation's input
    _become(node, aten.reshape.default, activated, list(shape(node)))


def _activation_backward(node: Node) -> None:
    if calls(node, aten.gelu_backward.default, aten.silu_backward.default):
        gradient, before, kind = *arguments(node)[:2], _activation_kind(node)
    elif found := match(node, ("threshold_backward", "grad", "x", 0)):
        gradient, before, kind = found["grad"], found["x"], "relu"
    elif found := match(node, _QUICK_GELU_BACKWARD):
        gradient, before, kind = found["grad"], found["x"], "quick_gelu"
    else:
        return
    if shape(gradient) == shape(before) and value(gradient).dtype == value(node).dtype:
        _become(node, activation_backward, gradient, before, kind)


def _bias_gradient(node: Node) -> None:
    if calls(node, aten.sum.dim_IntList) and site(node).backward and not node.kwargs:
        summed, dims = arguments(node)[:2]
        if dims and sorted(dims) == list(range(len(shape(summed)) - 1)):
            sums = emit(node.graph, node, column_sum, summed, val=value(node).reshape(-1))
            _become(node, aten.reshape.default, sums, list(shape(node)))


def _norm(node: Node) -> None:
    """The norms that are one ATen operator."""
    name = kernel_name(node)
    if not name.startswith(("native_layer_norm", "_fused_rms_norm")):
        return
    assert isinstance(node.target, OpOverload)
    named = named_arguments(node.target, node.args, node.kwargs)
    tensors = [named.get(key) for key in ("input", "weight", "bias")]
    widths = named.pop("normalized_shape")
    if len(widths) != 1 or widths[0] > MAX_WIDTH or named.get("eps", 0) is None:
        return
    if len({value(tensor).dtype for tensor in tensors if tensor is not None}) != 1:
        return
    if name == "native_layer_norm":
        _become(node, layer_norm, *named.values())
    elif name == "_fused_rms_norm":
        _become(node, rms_norm, *named.values())
    elif name == "native_layer_norm_backward":
        keys = "grad_out", "input", "mean", "rstd", "weight"
        _become(node, layer_norm_backward, *(named[key] for key in keys))
    else:
        _become(
            node,
            rms_norm_backward,
            *(named[key] for key in ("grad_out", "input", "rstd", "weight")),
        )


def _rms_norm(node: Node) -> None:
    """An RMS norm written out as `x * rsqrt(mean(x ** 2) + eps)`."""
    found = match(node, ("mul", "x", _INVERSE_RMS))
    if not found or isinstance(found["eps"], Node) or value(node).dtype != torch.float32:
        return
    x, graph = found["x"], node.graph
    if list(found["dims"]) not in ([-1], [len(shape(x)) - 1]) or shape(x)[-1] > MAX_WIDTH:
        return
    rstd = next(item for item in node.all_input_nodes if item is not x)
    if value(x).dtype == torch.float32 and _is_local(rstd, node):
        with graph.inserting_before(rstd):
            norm = emit(
                graph, rstd, rms_norm, x, None, found["eps"], val=(value(node), value(rstd))
            )
            node.replace_all_uses_with(_output(norm, 0))
        _become(rstd, operator.getitem, norm, 1)


def _rms_norm_backward(node: Node) -> None:
    """Autograd adds two terms to x's gradient: `grad * rstd`, and a correction through the mean."""
    found = match(node, _RMS_CORRECTION)
    if not found or not match(
        found["rstd"], ("getitem", ("triton.rms_norm", "x"), 1), x=found["x"]
    ):
        return
    for direct in found["grad"].users:
        sums = _running_sums(direct)
        if match(direct, ("mul", "grad", "rstd"), **found) and set(sums) & set(_running_sums(node)):
            inputs = found["grad"], found["x"], found["rstd"], None
            both = emit(node.graph, node, rms_norm_backward, *inputs, val=(value(node), None))
            _become(node, operator.getitem, both, 0)
            other = next(item for item in sums[0].all_input_nodes if item is not direct)
            sums[0].replace_all_uses_with(other)
            return


def _running_sums(term: Node) -> list[Node]:
    """The additions that a term passes through before anything else reads it."""
    sums = []
    while len(term.users) == 1 and match(term := next(iter(term.users)), ("add", "a", "b")):
        sums.append(term)
    return sums
