"""Hands the ATen kernels of a segment to Inductor, which fuses the light ones among them."""

import functools
import itertools
import logging
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from optimus_fx.graphs import calls, is_attention, is_random, is_view, value
from optimus_fx.torch_private import OpOverload, compile_with_inductor, is_mutating

logger = logging.getLogger("optimus_fx")

_TensorKind = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]

_MAX_COMPILED = 4096


def fuse(module: GraphModule) -> GraphModule:
    """Each run of pure ATen nodes becomes a call of a `Fused`. Triton kernels, random draws and
    sums into gradients stay outside, so masks and aliasing are the same as without Inductor."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    members = {
        node.target: operator.attrgetter(node.target)(module)
        for node in module.graph.find_nodes(op="get_attr")
    }
    # A list, since FX's iterator starts again when `groupby` asks past its end.
    for is_pure, nodes in itertools.groupby(list(module.graph.nodes), _is_pure):
        run = list(nodes)
        inside = _fusable(run) if is_pure else {}
        for node in (node for node in run if node not in inside):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if inside:
            read = (item for node in inside for item in node.all_input_nodes)
            inputs = list(dict.fromkeys(item for item in read if item not in inside))
            outputs = [node for node in inside if any(user not in inside for user in node.users)]
            name = f"inductor_{len(members)}"
            members[name] = Fused(inputs, list(inside), outputs)
            call = graph.call_module(name, tuple(copies[node] for node in inputs))
            for index, node in enumerate(outputs):
                copies[node] = graph.call_function(operator.getitem, (call, index))
    return GraphModule(members, graph, "Segment")


def _is_pure(node: Node) -> bool:
    if calls(node, operator.getitem):
        return _is_pure(node.all_input_nodes[0])
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return False
    has_effect = is_mutating(node.target) or is_random(node.target, node.args, node.kwargs)
    return not has_effect and not is_attention(node) and node.meta.get("val") is not None


def _fusable(run: Sequence[Node]) -> dict[Node, None]:
    """All but views of the run's inputs; or nothing, if that is a single kernel."""
    inside: dict[Node, None] = {}
    for node in run:
        if not is_view(node) or any(item in inside for item in node.all_input_nodes):
            inside[node] = None
    leaving = (node for node in inside if any(user not in inside for user in node.users))
    is_worthwhile = sum(not is_view(node) for node in inside) > 1
    return inside if is_worthwhile and all(torch.is_tensor(value(n)) for n in leaving) else {}


@dataclass(frozen=True)
class _Code:
    text: str
    graph: Graph = field(compare=False)


class Fused(nn.Module):
    """Those with the same code share what Inductor has compiled."""

    def __init__(self, inputs: list[Node], nodes: list[Node], outputs: list[Node]) -> None:
        super().__init__()
        self.graph = Graph()
        copies = {node: self.graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
        for node in nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = self.graph.create_node("call_function", node.target, args, kwargs)
        self.graph.output(tuple(copies[node] for node in outputs))
        self._code = _Code(self.graph.python_code("self").src, self.graph)

    def forward(self, *inputs: torch.Tensor) -> Any:
        # Strides are known only now: a tensor from another rank or kernel has its own.
        kinds = tuple((item.shape, item.stride(), item.dtype, item.device) for item in inputs)
        return _compiled(self._code, kinds)(*inputs)


@functools.lru_cache(maxsize=_MAX_COMPILED)
def _compiled(code: _Code, kinds: tuple[_TensorKind, ...]) -> Callable[..., Any]:
    def module() -> GraphModule:
        graph = Graph()
        graph.output(graph.graph_copy(code.graph, {}))
        return GraphModule(nn.Module(), graph)

    examples = [
        torch.empty_strided(sizes, strides, dtype=dtype, device=device)
        for sizes, strides, dtype, device in kinds
    ]
    try:
        return compile_with_inductor(module(), examples)
    except Exception as error:  # other ranks wait for this one, and the result is the same
        logger.warning("Inductor failed, so these kernels run one by one: %s", error)
        return module()
