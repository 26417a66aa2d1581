"""Sends each token's rows to the replicas that hold its experts, and brings the results back.

Between a dispatch and its combine, a rank has as many rows as were sent to it. Nodes there keep the
shapes of an even load, for costs, but take their number of rows from their inputs.
"""

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import has_side_effect

from optimus_fx.capture.grouped import (
    CHOICE_DOTS,
    GROUPED_MM,
    GROUPED_OUTER,
    GROUPED_SUM,
    SPREAD_TOKENS,
    SUM_CHOICES,
)
from optimus_fx.errors import PlanError
from optimus_fx.ir.graphs import (
    Source,
    add_source,
    after_results,
    arguments,
    aten,
    calls,
    emit,
    is_accumulation,
    is_layer,
    is_source,
    kernel_name,
    operations,
    origin,
    shape,
    site,
    source,
    symbolic_arguments,
    value,
)
from optimus_fx.ir.grid import LLM
from optimus_fx.ir.sizes import blank, is_tensor, memory_order
from optimus_fx.partitioner.experts import ExpertCall, expert_calls, parameter_of
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes.communication import COLLECTIVES, Route, combine, dispatch, exchange_counts

Tensor = torch.Tensor
LOADS = Source("scalar", "expert_loads")  # for each layer's path, a list of `note_load`'s notes
IS_PADDING = Source("scalar", "is_padding")


@has_side_effect
def note_load(counts: Tensor, notes: list[tuple[str, bool, Tensor]], module: str, ep: int) -> None:
    notes.append((module, ep > 1, counts))


def arrange(route: Route) -> tuple[Tensor, Tensor]:
    """Rows arrive by sender. Returns the order that sorts them by expert, and each one's count."""
    senders, experts = route.counts.shape
    ids = torch.arange(experts, device=route.counts.device).repeat(senders)
    of_rows = ids.repeat_interleave(route.counts.flatten(), output_size=sum(route.receives))
    return of_rows.argsort(stable=True), route.counts.sum(0)


def by_expert(rows: Tensor, order: Tensor) -> Tensor:
    return rows.index_select(0, order)


def by_sender(rows: Tensor, order: Tensor) -> Tensor:
    return rows.new_empty(rows.shape).index_copy_(0, order, rows)


def sliced_rows_backward(gradient: Tensor, widths: list[int], *bounds: int) -> Tensor:
    return aten.slice_backward.default(gradient, [len(gradient), *widths], *bounds)


def route_tokens(graph: Graph, layout: Layout) -> None:
    """Needs sites and TP's collectives. Also has each call of the experts note their load."""
    for call in list(expert_calls(graph)):
        weight, counts, ep = parameter_of(call.operands[-1]), call.counts, 1
        if weight is not None and site(call.sort).part == LLM:
            ep = layout.parameters[source(weight).name].ep
        if ep > 1:
            counts = _Router(graph, layout, call, ep).run()
        notes = add_source(graph, LOADS, nothing := blank((), torch.int64))
        with graph.inserting_after(after_results(counts)):
            emit(graph, counts, note_load, counts, notes, origin(call.sort).module, ep, val=nothing)


class _Router:
    def __init__(self, graph: Graph, layout: Layout, call: ExpertCall, ep: int) -> None:
        self._graph, self._layout, self._call, self._ep = graph, layout, call, ep
        self._rows = shape(call.order)[0]
        self._weights = {source(parameter_of(x) or x).name for x in call.operands}

    def run(self) -> Node:
        """Returns the node of the counts of this rank's own experts."""
        sort, order, counts = self._call
        own, products = blank([shape(counts)[0] // self._ep], torch.int64), list(counts.users)
        route = self._after(after_results(sort), exchange_counts, counts, val=value(counts))
        # What needs the counts comes after the rows are spread, so that spreading hides the wait.
        spreads = sorted(user for user in order.users if calls(user, SPREAD_TOKENS))
        arranged = self._after(spreads[0], arrange, route, val=(value(order), own))
        arrival = self._after(arranged, operator.getitem, arranged, 0, val=value(order))
        own_counts = self._after(arrival, operator.getitem, arranged, 1, val=own)
        for node in products:
            node.replace_input_with(counts, own_counts)
        arrived = []
        for spread in spreads:
            readers = list(spread.users)
            sent = self._after(max(spread, own_counts), dispatch, spread, route)
            arrived.append(self._after(sent, by_expert, sent, arrival))
            for reader in readers:
                reader.replace_input_with(spread, arrived[-1])
        returned: dict[Node, Node] = {}
        for reader in sorted(x for x in order.users if calls(x, SUM_CHOICES, CHOICE_DOTS)):
            if (rows := arguments(reader)[0]) not in returned:
                sent = self._after(after_results(rows), by_sender, rows, arrival)
                returned[rows] = self._after(sent, combine, sent, route)
            reader.replace_input_with(rows, returned[rows])
        self._adapt(set(arrived))
        return own_counts

    def _after(
        self, previous: Node, target: Callable[..., Any], *args: Any, val: Any = None
    ) -> Node:
        like = args[0]
        with self._graph.inserting_after(previous):
            val = blank(shape(like), value(like).dtype) if val is None else val
            return emit(self._graph, like, target, *args, val=val)

    def _adapt(self, received: set[Node]) -> None:
        """Leaves the number of received rows open, and gives weights a rank's number of experts."""
        inputs, weights = self._graph.find_nodes(op="placeholder"), self._weights
        by_experts = {
            x for x in inputs if is_source(x, "parameter", "gradient") and source(x).name in weights
        }
        for node in operations(self._graph):
            reads = node.all_input_nodes
            if is_layer(node) or calls(node, by_sender):
                continue
            is_of_weights = not by_experts.isdisjoint(reads) and not calls(node, GROUPED_MM)
            has_rows = not received.isdisjoint(reads)
            if is_of_weights or (has_rows and calls(node, GROUPED_OUTER, GROUPED_SUM)):
                by_experts.add(node)
            elif has_rows:
                self._open_rows(node, received | by_experts)
                received.add(node)
        for node in by_experts:
            if is_tensor(val := value(node)) and val.shape[0] == arguments(self._call.sort)[1]:
                sizes = val.shape[0] // self._ep, *val.shape[1:]
                node.meta["val"] = blank(sizes, val.dtype, memory_order(val))

    def _open_rows(self, node: Node, known: Collection[Node]) -> None:
        others = (value(arg) for arg in node.all_input_nodes if arg not in known)
        is_fixed = any(is_tensor(x) and x.dim() > 1 and x.shape[0] == self._rows for x in others)
        if calls(node, aten.reshape.default, aten.expand.default, aten.slice_backward.default):
            first, *widths = arguments(node)[1]
            is_fixed |= first != self._rows
            if calls(node, aten.slice_backward.default):
                node.target = sliced_rows_backward
            node.update_arg(1, widths if node.target is sliced_rows_backward else [-1, *widths])
        if (
            is_fixed
            or symbolic_arguments(node)
            or is_accumulation(node)
            or calls(node, *COLLECTIVES)
        ):
            raise PlanError(
                f"Plan.llm has ep={self._ep}, but the experts' activation has {kernel_name(node)}, "
                "which cannot run on another replica's tokens. Use ep=1."
            )
