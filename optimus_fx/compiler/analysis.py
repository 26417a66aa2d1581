"""Assigns a trace's nodes to the LLM or an encoder, and pairs a trace with real sizes."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Graph, Node

from optimus_fx.capture.record import Skipped
from optimus_fx.capture.trace import Trace, layer_call
from optimus_fx.ir.graphs import calls, is_layer, layer_backward, operations, origin, with_sizes
from optimus_fx.ir.sizes import Sizes, evaluate
from optimus_fx.partitioner.experts import Experts, find_experts
from optimus_fx.partitioner.frozen import Frozen, find_frozen
from optimus_fx.partitioner.parts import Dataflow, find_parts
from optimus_fx.plan import Plan


@dataclass(frozen=True, eq=False)
class Analysis:
    flow: Dataflow
    part_of: dict[Node, str]

    @property
    def trace(self) -> Trace:
        return self.flow.trace

    @functools.cached_property
    def experts(self) -> Experts:
        return find_experts(self.flow, self.part_of)

    @functools.cached_property
    def frozen(self) -> dict[str, Frozen]:
        """Maps each frozen encoder to the work that may be cached."""
        return find_frozen(self.flow, self.part_of)


class TracedMicrobatch(NamedTuple):
    """A microbatch's analysis and sizes. `cached` names the encoders that need not run."""

    analysis: Analysis
    sizes: Sizes
    skipped: Skipped = Skipped()
    cached: frozenset[str] = frozenset()

    def kernels(self) -> dict[Node, list[Node]]:
        """Maps each node of the record to its unsharded kernels, with their real shapes."""
        kernels = {}
        for node, fixed in at_sizes(self.analysis.trace.graph, self.sizes).items():
            kernels[node] = [fixed]
            if is_layer(node):
                call, is_backward = layer_call(node), calls(node, layer_backward)
                sizes = tuple(evaluate(size, self.sizes) for size in call.sizes)
                inside = at_sizes(call.joint.graph, sizes).values()
                kernels[node] = [x for x in inside if origin(x).backward == is_backward]
        return kernels


def analyse(trace: Trace, plan: Plan) -> Analysis:
    flow = Dataflow(trace, plan)
    return Analysis(flow, find_parts(flow, plan))


@functools.lru_cache(maxsize=16)
def at_sizes(graph: Graph, sizes: Sizes) -> dict[Node, Node]:
    """Maps each kernel to a copy whose sizes are numbers, and each layer call to itself."""
    nodes = operations(graph)
    kernels = (node for node in nodes if not is_layer(node))
    copies = with_sizes(kernels, lambda size: evaluate(size, sizes))
    return {node: node if is_layer(node) else copies[node] for node in nodes}
