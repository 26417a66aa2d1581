"""Calls the commonest operators through `torch`'s own functions, which cost the host half as much
as `torch.ops` does."""

from typing import Any

import torch
from torch.fx import Graph

from optimus_fx.graphs import aten, operations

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
}


def bind(graph: Graph) -> None:
    """The last pass: others know operators by their targets."""
    for node in operations(graph):
        node.target = _BINDINGS.get(node.target, node.target)
