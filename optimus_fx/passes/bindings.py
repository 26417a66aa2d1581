"""Calls the commonest operators through `torch`'s own functions, which cost the host half as much
as `torch.ops` does."""

from typing import Any

import torch
from torch.fx import Graph
from torch.fx.node import has_side_effect

from optimus_fx.ir.graphs import aten, operations

# Each takes the operator's arguments as they are.
_BINDINGS: dict[Any, Any] = {
    aten.reshape.default: torch.reshape,
    aten.permute.default: torch.permute,
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.add.Tensor: torch.add,
    aten.mul.Tensor: torch.mul,
    aten.addcmul.default: torch.addcmul,
    aten.neg.default: torch.neg,
    aten.cat.default: torch.cat,
    aten.rsqrt.default: torch.rsqrt,
    aten.mul.Scalar: torch.mul,
    aten.div.Scalar: torch.div,
    aten.pow.Tensor_Scalar: torch.pow,
    aten.sum.dim_IntList: torch.sum,
    aten.mean.dim: torch.mean,
    aten.clone.default: torch.clone,
    aten.expand.default: torch.Tensor.expand,
    aten.add_.Tensor: has_side_effect(torch.Tensor.add_),
    aten.mul_.Tensor: has_side_effect(torch.Tensor.mul_),
    aten.addmm_.default: has_side_effect(torch.Tensor.addmm_),
    aten.addcmul_.default: has_side_effect(torch.Tensor.addcmul_),
}


def bind(graph: Graph) -> None:
    """Swaps in the bindings. It must run last, as other passes know operators by their targets."""
    for node in operations(graph):
        node.target = _BINDINGS.get(node.target, node.target)
