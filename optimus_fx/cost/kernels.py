"""Reads a node's FLOPs and memory traffic from its shapes."""

import math
from typing import Any

import torch
from torch.fx import Node

from optimus_fx.cost import formulas
from optimus_fx.graphs import arguments, is_attention, is_view, kernel_name, shape, value
from optimus_fx.torch_private import OpOverload, named_arguments

# The position of each matrix product's left operand.
LEFT_OPERAND = {
    **dict.fromkeys(("mm", "bmm", "triton.linear", "triton.linear_activation"), 0),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "triton.add_product"), 1),
}
_LOOKUPS = ("embedding", "index", "index_select", "index_add_")


def flops(node: Node) -> float:
    """Those of matrix products, attention and convolutions. The rest are bound by memory."""
    name = kernel_name(node)
    if name in LEFT_OPERAND:
        left, right = arguments(node)[LEFT_OPERAND[name] :][:2]
        outputs = math.prod(shape(left)[:-1]) * shape(right)[-1]
        return formulas.PRODUCT_FLOPS(outputs=outputs, inner=shape(left)[-1])
    if name not in ("convolution", "convolution_backward") and not is_attention(node):
        return 0.0
    assert isinstance(node.target, OpOverload)
    named = named_arguments(node.target, node.args, node.kwargs)
    if is_attention(node):
        *heads, queries, width = shape(named["query"])
        formula = formulas.ATTENTION_FLOPS
        if "backward" in name:
            formula = formulas.ATTENTION_BACKWARD_FLOPS
        sizes = {"heads": math.prod(heads), "queries": queries, "keys": shape(named["key"])[-2]}
        return formula(**sizes, width=width, visible=0.5 if named.get("is_causal") else 1)
    outputs = value(named.get("grad_output", node)).numel()
    passes = sum(named.get("output_mask", [True])[:2])
    return formulas.PRODUCT_FLOPS(
        outputs=outputs * passes, inner=math.prod(shape(named["weight"])[1:])
    )


def traffic(node: Node) -> int:
    """Bytes read and written."""
    if is_view(node):
        return 0
    if kernel_name(node) in _LOOKUPS:  # they touch only the rows that they move
        rows = node.args[-1] if kernel_name(node) == "index_add_" else node
        return 2 * nbytes(value(rows))
    return nbytes(value(node)) + sum(nbytes(value(item)) for item in node.all_input_nodes)


def nbytes(val: Any) -> int:
    if isinstance(val, tuple | list):
        return sum(map(nbytes, val))
    return val.numel() * val.element_size() if torch.is_tensor(val) else 0
