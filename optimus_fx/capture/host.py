"""The part of a trace that runs on the CPU before the step: its guards and its label counts."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument, map_aggregate, map_arg

from optimus_fx.capture.loss import LabelCounts, Term
from optimus_fx.graphs import Source, ancestors, source


class HostProgram:
    """On the CPU, since a batch that fails one guard may trip a device assert in the next."""

    def __init__(
        self, graph: Graph, guards: Sequence[Node], counts: Mapping[Term, Node | float]
    ) -> None:
        needed = ancestors([*guards, *(item for item in counts.values() if isinstance(item, Node))])
        host = Graph()
        copies: dict[Node, Node] = {}
        calls: dict[str, Node] = {}
        for node in filter(needed.__contains__, graph.nodes):
            copy = host.node_copy(node, copies.__getitem__)
            copy.kwargs = map_aggregate(copy.kwargs, _on_cpu)
            # Every layer guards the same mask; computing that once is enough.
            copies[node] = calls.setdefault(repr((copy.target, copy.args, copy.kwargs)), copy)
            if copies[node] is not copy:
                host.erase_node(copy)
        self._terms = list(counts)
        own_counts = map_arg(list(counts.values()), copies.__getitem__)
        host.output((list(dict.fromkeys(copies[guard] for guard in guards)), own_counts))
        self.sources = [source(node) for node in host.find_nodes(op="placeholder")]
        self._module = GraphModule(torch.nn.Module(), host)

    def run(self, look_up: Callable[[Source], torch.Tensor]) -> LabelCounts | None:
        """None if a guard fails."""
        inputs = [look_up(item).cpu() for item in self.sources]
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                guards, counts = self._module.forward(*inputs)
        except (RuntimeError, IndexError):
            # What follows a failed guard may make no sense. A new trace reports any real fault.
            return None
        return dict(zip(self._terms, map(float, counts), strict=True)) if all(guards) else None


def _on_cpu(argument: Argument) -> Argument:
    return torch.device("cpu") if isinstance(argument, torch.device) else argument
