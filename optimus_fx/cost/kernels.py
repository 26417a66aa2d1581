"""Reads a node's FLOPs and memory traffic from its shapes: numbers, or formulas in its sizes."""

import itertools
import math
from typing import Any

from torch.fx import Node

from optimus_fx.cost import formulas
from optimus_fx.ir.graphs import (
    arguments,
    is_attention,
    is_opaque,
    is_view,
    kernel_name,
    named,
    opaque_call,
    shape,
    value,
)
from optimus_fx.ir.sizes import is_tensor

# The position of each matrix product's left operand.
LEFT_OPERAND = {
    **dict.fromkeys(("mm", "bmm", "triton.linear", "triton.linear_activation"), 0),
    "triton.linear_activation_backward": 0,
    **dict.fromkeys(("addmm", "addmm_", "addmm_wide_", "baddbmm", "triton.add_product"), 1),
}
TRITON_ATTENTION = ("triton.attention", "triton.attention_backward")
_GROUPED = ("grouped_mm", "grouped_outer", "add_grouped_outer_")
_LOOKUPS = ("embedding", "index", "index_select", "index_add_")


def demands(node: Node) -> tuple[Any, Any, Any, bool]:
    """The arguments of `Hardware.kernel_seconds` for a node."""
    left = LEFT_OPERAND.get(name := kernel_name(node))
    inner = 0 if left is None else shape(node.args[left])[-1]
    return flops(node), traffic(node), inner, is_attention(node) or name in TRITON_ATTENTION


def flops(node: Node) -> Any:
    """Counts matrix products, attention and convolutions. Other kernels are bound by memory."""
    name = kernel_name(node)
    if name in LEFT_OPERAND:
        left, right = arguments(node)[LEFT_OPERAND[name] :][:2]
        outputs = math.prod(shape(left)[:-1]) * shape(right)[-1]
        return formulas.PRODUCT_FLOPS(outputs=outputs, inner=shape(left)[-1])
    if name in _GROUPED:
        left, right = arguments(node)[-2:]
        rows, inner = shape(left)
        return formulas.PRODUCT_FLOPS(outputs=rows * shape(right)[-1], inner=inner)
    if name in TRITON_ATTENTION:
        query, key, _, _, bounds, _, is_causal = arguments(node)[:7]
        return _attention_flops(name, query, key, is_causal, bounds)
    if is_attention(node):
        given = named(node)
        if "scores" in given:
            _, heads, _, width = shape(given["query"])
            sizes = {"heads": heads, "queries": given["scores"], "width": width}
            return _attention_formula(name)(**sizes, keys=1, visible=1)
        rest = given.get("is_causal"), given.get("bounds")
        return _attention_flops(name, given["query"], given["key"], *rest)
    if is_opaque(node):
        return _opaque_flops(node)
    if name not in ("convolution", "convolution_backward"):
        return 0.0
    given = named(node)
    outputs = value(given.get("grad_output", node)).numel()
    passes = sum(given.get("output_mask", [True])[:2])
    return formulas.PRODUCT_FLOPS(
        outputs=outputs * passes, inner=math.prod(shape(given["weight"])[1:])
    )


def _attention_formula(name: str) -> formulas.Formula:
    return formulas.ATTENTION_BACKWARD_FLOPS if "backward" in name else formulas.ATTENTION_FLOPS


def _attention_flops(name: str, query: Node, key: Node, is_causal: bool | None, bounds: Any) -> Any:
    *heads, queries, width = shape(query)
    formula = _attention_formula(name)
    rest = {"heads": math.prod(heads), "width": width, "visible": 0.5 if is_causal else 1}
    if isinstance(bounds, Node):  # only their number is a size, so the windows are taken as equal
        return formula(queries=queries, keys=queries, **rest) / (shape(bounds)[0] - 1)
    lengths = [(end - start,) * 2 for start, end in itertools.pairwise(bounds or ())]
    return sum(
        formula(queries=q, keys=k, **rest) for q, k in lengths or [(queries, shape(key)[-2])]
    )


def _opaque_flops(node: Node) -> Any:
    """Guesses that each row of the first input meets every weight once, and twice in backward."""
    if "backward" in kernel_name(node):
        makers = [own for own in node.all_input_nodes[0].all_input_nodes if is_opaque(own)]
        return 2 * sum(map(_opaque_flops, makers))
    tensors = [value(item) for item in arguments(node)[2:]]
    count = opaque_call(node).weights
    weights = sum(item.numel() for item in tensors[len(tensors) - count :])
    return 2.0 * weights * math.prod(tensors[0].shape[:-1]) if weights else 0.0


def traffic(node: Node) -> Any:
    """Bytes read and written."""
    if is_view(node):
        return 0
    if kernel_name(node) in _LOOKUPS:  # they touch only the rows that they move
        rows = node.args[-1] if kernel_name(node) == "index_add_" else node
        return 2 * nbytes(value(rows))
    return nbytes(value(node)) + sum(nbytes(value(item)) for item in node.all_input_nodes)


def nbytes(val: Any) -> Any:
    if isinstance(val, tuple | list):
        return sum(map(nbytes, val))
    return val.numel() * val.element_size() if is_tensor(val) else 0
