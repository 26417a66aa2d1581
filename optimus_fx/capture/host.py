"""The part of a trace that runs on the CPU before the step: its guards and its label count."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument, map_aggregate

from optimus_fx.graphs import Source, ancestors, source


@dataclass(frozen=True)
class HostResult:
    guards_hold: bool
    labels: float = 0.0


class HostProgram:
    """On the CPU, since a batch that fails one guard may trip a device assert in the next."""

    def __init__(self, graph: Graph, guards: Sequence[Node], label_count: Node | None) -> None:
        outputs = [*guards, *([] if label_count is None else [label_count])]
        needed = ancestors(outputs)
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
        count = None if label_count is None else copies[label_count]
        host.output((list(dict.fromkeys(copies[guard] for guard in guards)), count))
        self.sources = [source(node) for node in host.find_nodes(op="placeholder")]
        self._module = GraphModule(torch.nn.Module(), host)

    def run(self, look_up: Callable[[Source], torch.Tensor]) -> HostResult:
        inputs = [look_up(item).cpu() for item in self.sources]
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                guards, count = self._module.forward(*inputs)
        except (RuntimeError, IndexError):
            # What follows a failed guard may make no sense. A new trace reports any real fault.
            return HostResult(False)
        return HostResult(all(map(bool, guards)), 0.0 if count is None else float(count))


def _on_cpu(argument: Argument) -> Argument:
    return torch.device("cpu") if isinstance(argument, torch.device) else argument
