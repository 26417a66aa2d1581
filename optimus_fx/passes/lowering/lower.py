"""Tries each rule on each encoder node. Rules match operators, not module names."""

from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from optimus_fx.cost.measure import is_bounds
from optimus_fx.errors import PlanError
from optimus_fx.ir.graphs import NOT_LOWERED, is_triton, operations, remove_dead_nodes, site, value
from optimus_fx.ir.grid import LLM
from optimus_fx.ir.sizes import is_tensor
from optimus_fx.passes.lowering import attention, convolutions, norms, products
from optimus_fx.passes.lowering.rewrite import DTYPES, Declined, Objection, Rewrite
from optimus_fx.torch_private import tree_leaves

# A rule adds nothing to the rewrite if the node is not the end of its pattern.
Rule = Callable[[Rewrite, Node], None]


def lower_to_triton(
    graph: Graph,
    device: torch.device,
    objection: Objection | None = None,
) -> None:
    """Applies the rules. Needs sites and local shapes. Notes each refusal in `meta[NOT_LOWERED]`.

    A rewrite with an `objection` is discarded. Larger patterns come before their parts, and
    backward before forward, since backward reads what a fused forward no longer computes.
    """
    rules: list[Rule] = [*attention.RULES, *convolutions.RULES, *norms.RULES, *products.RULES]
    of_llm = [node for node in operations(graph) if site(node).part == LLM]
    _run(attention.causal_with_padding, of_llm, device, objection)
    for rule in rules:
        of_encoders = [node for node in operations(graph) if site(node).part != LLM]
        _run(rule, of_encoders, device, objection)
    remove_dead_nodes(graph)


def _run(rule: Rule, nodes: list[Node], device: torch.device, objection: Objection | None) -> None:
    for node in nodes:
        if node.next.prev is not node:  # an earlier rewrite erased it
            continue
        rewrite = Rewrite()
        try:
            rule(rewrite, node)
            if rewrite.replacements:
                _check_types(rewrite, device)
                rewrite.check()
                if objection is not None and (reason := objection(rewrite)):
                    raise Declined(reason)
                rewrite.apply()
        except Declined as refusal:
            for old in (node, *rewrite.old_nodes):
                old.meta[NOT_LOWERED] = str(refusal)
            rewrite.discard()


def _check_types(rewrite: Rewrite, device: torch.device) -> None:
    for node in filter(is_triton, rewrite.nodes):
        inputs = [arg for arg in node.all_input_nodes if not is_bounds(arg, node)]
        tensors = tree_leaves([value(arg) for arg in (*inputs, node)])
        for tensor in filter(is_tensor, tensors):
            if not tensor.numel():
                raise Declined("an empty tensor")
            if tensor.dtype not in DTYPES and (tensor is tensors[0] or tensor.dtype != torch.bool):
                raise Declined(f"no kernel takes {tensor.dtype}")
            if tensor.dtype == torch.bfloat16 and device.type == "cpu":
                raise (Declined if site(node).part == LLM else PlanError)(
                    "On a CPU, Triton kernels run in Triton's interpreter, whose bfloat16 results "
                    "are wrong. Use kernels='aten', or a float32 or float16 model."
                )
