"""The part of a trace that runs on the CPU before the step: its guards and its label counts."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.node import Argument, map_aggregate, map_arg

from optimus_fx.capture.loss import LabelCounts, Term
from optimus_fx.graphs import Source, add_source, ancestors, blank, is_source, origin, source, value
from optimus_fx.lengths import LENGTH, follow_length, generalise

LookUp = Callable[[Source], Any]

_MOST_REMEMBERED, _MOST_REMEMBERED_BYTES = 64, 1 << 18


class HostProgram:
    """On the CPU, since a batch that fails one guard may trip a device assert in the next.

    A guard on an attention mask is quadratic in the length, so it remembers inputs that passed.
    """

    def __init__(
        self, graph: Graph, guards: Sequence[Node], counts: Mapping[Term, Node | float]
    ) -> None:
        on_masks = [guard for guard in guards if any(map(_is_mask, ancestors([guard])))]
        others = [guard for guard in guards if guard not in on_masks]
        self._terms = list(counts)
        self._main = _Guards(graph, others, list(counts.values()))
        self._masks = _Guards(graph, on_masks, [])
        self._passed: dict[object, None] = {}

    @property
    def sources(self) -> list[Source]:
        return [*self._main.sources, *self._masks.sources]

    def generalise(self, others: Sequence["HostProgram"], lengths: Sequence[int]) -> None:
        """From then on it takes the length too. The `others` are itself at the later `lengths`."""
        self._main.generalise([other._main for other in others], lengths)
        self._masks.generalise([other._masks for other in others], lengths)

    def run(self, look_up: LookUp) -> LabelCounts | None:
        """None if a guard fails."""
        if (counts := self._main.run(look_up)) is None or not self._masks_hold(look_up):
            return None
        return dict(zip(self._terms, map(float, counts), strict=True))

    def failure(self, look_up: LookUp) -> str:
        """Who read the value that the first failed guard stands for, and what it came from."""
        return (self._main if self._main.run(look_up) is None else self._masks).failure(look_up)

    def _masks_hold(self, look_up: LookUp) -> bool:
        inputs = [look_up(item) for item in self._masks.sources]
        if sum(item.nbytes for item in inputs if torch.is_tensor(item)) > _MOST_REMEMBERED_BYTES:
            return self._masks.run(look_up) is not None
        key = tuple(map(_content, inputs))
        if key not in self._passed and self._masks.run(look_up) is not None:
            self._passed = dict.fromkeys([*self._passed, key][-_MOST_REMEMBERED:])
        return key in self._passed


class _Guards:
    def __init__(self, graph: Graph, guards: Sequence[Node], results: list[Node | float]) -> None:
        needed = ancestors([*guards, *(item for item in results if isinstance(item, Node))])
        host = Graph()
        copies: dict[Node, Node] = {}
        calls: dict[str, Node] = {}
        for node in filter(needed.__contains__, graph.nodes):
            copy = host.node_copy(node, copies.__getitem__)
            copy.kwargs = map_aggregate(copy.kwargs, _on_cpu)
            copy.target = copy.name if copy.op == "placeholder" else copy.target  # an identifier
            # Every layer guards the same mask; computing that once is enough.
            copies[node] = calls.setdefault(repr((copy.target, copy.args, copy.kwargs)), copy)
            if copies[node] is not copy:
                host.erase_node(copy)
        self._guards = list(dict.fromkeys(copies[guard] for guard in guards))
        host.output((self._guards, map_arg(results, copies.__getitem__)))
        self._module = GraphModule(torch.nn.Module(), host)

    @property
    def sources(self) -> list[Source]:
        return [source(node) for node in self._module.graph.find_nodes(op="placeholder")]

    def generalise(self, others: Sequence["_Guards"], lengths: Sequence[int]) -> None:
        graph = self._module.graph
        generalise([own._module.graph for own in (self, *others)], lengths)
        follow_length(graph, add_source(graph, LENGTH, blank((), torch.int64)))
        self._module.recompile()

    def run(self, look_up: LookUp) -> list[Any] | None:
        try:
            guards, results = self._call(self._module.forward, look_up)
        except (RuntimeError, IndexError):
            # What follows a failed guard may make no sense. A new trace reports any real fault.
            return None
        return results if all(guards) else None

    def failure(self, look_up: LookUp) -> str:
        interpreter = Interpreter(self._module, garbage_collect_values=False)
        with contextlib.suppress(RuntimeError, IndexError):
            self._call(interpreter.run, look_up)
        failed = (guard for guard in self._guards if not interpreter.env.get(guard, False))
        guard = next(failed, self._module.graph.output_node())
        read = (n for n in ancestors([guard]) if is_source(n, "batch", "buffer"))
        names = ", ".join(sorted(source(node).name for node in read)) or "the length"
        return f"{origin(guard).module or 'forward'} reads another value from {names}"

    def _call(self, function: Callable[..., Any], look_up: LookUp) -> Any:
        inputs = (look_up(item) for item in self.sources)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return function(*(item.cpu() if torch.is_tensor(item) else item for item in inputs))


def _is_mask(node: Node) -> bool:
    return torch.is_tensor(mask := value(node)) and mask.dtype == torch.bool and mask.dim() == 4


def _content(item: Any) -> object:
    if not torch.is_tensor(item):
        return item
    flat = item.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return item.shape, flat.view(torch.uint8).numpy().tobytes()


def _on_cpu(argument: Argument) -> Argument:
    return torch.device("cpu") if isinstance(argument, torch.device) else argument
