"""Rewrites a placed graph into the one that each tensor-parallel rank runs.

Every tensor is whole, a shard, or a partial sum. Starting from the weights' shards, the pass works
out each result's state, and adds an all-reduce where a partial sum is needed whole. An operation
that cannot run on a shard gets its input gathered, so any choice of weight shards is exact.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from optimus_fx.graphs import (
    Source,
    add_source,
    arguments,
    aten,
    blank,
    calls,
    emit,
    is_accumulation,
    is_source,
    operations,
    result,
    shape,
    site,
    source,
    value,
)
from optimus_fx.partitioner.dimensions import Labels, dimensions, tensor_arguments
from optimus_fx.partitioner.layout import Layout
from optimus_fx.partitioner.sharding import Shard, Unshardable, reshaped
from optimus_fx.passes.communication import all_reduce

State = Shard | Literal["whole", "partial"]
Spans = Sequence[Sequence[tuple[int, int]]]  # for each rank, the starts and lengths that it owns

TP_RANK = Source("scalar", "tp_rank")
_LINEAR = (aten.reshape.default, aten.permute.default, aten.sum.dim_IntList, aten.clone.default)
_TAKES_SIZES = (
    *(aten.reshape.default, aten.expand.default),
    *(aten.slice_backward.default, aten.select_backward.default),
)


def shard(graph: Graph, layout: Layout) -> None:
    """Needs sites. Leaves local shapes in `val`, and whole tensors wherever stages meet."""
    _Sharder(graph, layout).run()


def take_shard(whole: torch.Tensor, dim: int, spans: Spans, tp_rank: int) -> torch.Tensor:
    pieces = [whole.narrow(dim, start, length) for start, length in spans[tp_rank]]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def pad_shard(local: torch.Tensor, dim: int, spans: Spans, tp_rank: int) -> torch.Tensor:
    """The whole tensor with zeros for the other ranks' shards: a partial sum."""
    sizes = list(local.shape)
    sizes[dim] *= len(spans)
    padded = local.new_zeros(sizes)
    pieces = local.split([length for _, length in spans[tp_rank]], dim)
    for (start, length), piece in zip(spans[tp_rank], pieces, strict=True):
        padded.narrow(dim, start, length).copy_(piece)
    return padded


def on_first_rank(whole: torch.Tensor, tp_rank: int) -> torch.Tensor:
    return whole if tp_rank == 0 else torch.zeros_like(whole)


class _Sharder:
    def __init__(self, graph: Graph, layout: Layout) -> None:
        self._graph = graph
        self._layout = layout
        self._states: dict[Node, Any] = {}  # a list of states for a node with several outputs
        self._gathered: dict[Node, Node] = {}
        self._sliced_from: dict[object, Shard] = {}
        self._reads = {node: len(node.users) for node in graph.nodes}
        self._reader: Node = result(graph)  # the node being visited

    def run(self) -> None:
        for node in self._graph.find_nodes(op="placeholder"):
            if is_source(node, "parameter", "gradient"):
                self._states[node] = self._layout.parameters[source(node).name].shard or "whole"
        for node in operations(self._graph):
            self._reader = node
            with self._graph.inserting_before(node):
                self._states[node] = self._visit(node)
        with self._graph.inserting_before(self._graph.output_node()):
            self._graph.output_node().args = (self._whole(result(self._graph)),)
        for node, state in self._states.items():
            node.meta["val"] = _local(value(node), state)
            node.meta["sharded"] = isinstance(state[0] if isinstance(state, list) else state, Shard)
            if isinstance(state, Shard) and calls(node, *_TAKES_SIZES):
                node.update_arg(1, list(shape(node)))

    def _state(self, node: Node) -> Any:
        return self._states.get(node, "whole")

    def _tp(self, node: Node) -> int:
        return self._layout.parts[site(node).part].grid.tp

    def _visit(self, node: Node) -> Any:
        if calls(node, operator.getitem):
            states, index = self._state(arguments(node)[0]), arguments(node)[1]
            return states[index] if isinstance(states, list) else "whole"
        for item in node.all_input_nodes:
            if item.op != "placeholder" and site(item).home != site(node).home:
                node.replace_input_with(item, self._whole(item))
        if is_accumulation(node):
            return self._visit_accumulation(node)
        if self._stays_partial(node):
            node.args = map_arg(node.args, lambda item: self._partial(item, node))
            return "partial"
        for item in node.all_input_nodes:
            if self._state(item) == "partial":
                node.replace_input_with(item, self._whole(item))
        if any(isinstance(self._state(item), Shard) for item in node.all_input_nodes):
            try:
                return self._visit_sharded(node)
            except Unshardable:
                node.args, node.kwargs = map_arg((node.args, node.kwargs), self._whole)
        return "whole"

    def _visit_accumulation(self, node: Node) -> State:
        total, share = arguments(node)
        placement = self._layout.parameters[source(total).name]
        if placement.shard is not None:
            node.update_arg(1, self._sharded(share, placement.shard, node))
        elif placement.summed and self._tp(node) > 1:
            if self._state(share) == "partial" and self._reads[share] > 1:
                share = self._whole(share)  # another reader's all-reduce would overwrite it
            node.update_arg(1, self._partial(share, node))
        else:
            node.update_arg(1, self._whole(share))
        return placement.shard or "whole"

    def _stays_partial(self, node: Node) -> bool:
        """Whether to put off the all-reduce, so that q, k and v share one.

        It works in place, so it can be put off only for a tensor that nothing else reads.
        """
        inputs = node.all_input_nodes
        partial = [item for item in inputs if self._state(item) == "partial"]
        if not partial or any(self._reads[item] > 1 for item in partial):
            return False
        if calls(node, aten._to_copy.default):
            return site(node).backward and value(node).is_floating_point()
        if not calls(node, aten.add.Tensor) or len(inputs) != 2:
            return calls(node, *_LINEAR)
        # A residual's gradient may join the sum early, as it does in a post-norm layer.
        more_follow = site(node).backward and all(calls(u, aten.add.Tensor) for u in node.users)
        return len(partial) == 2 or more_follow

    def _visit_sharded(self, node: Node) -> Any:
        first = next(
            item for item in tensor_arguments(node) if isinstance(self._state(item), Shard)
        )
        given: Shard = self._state(first)
        if calls(node, aten.reshape.default):
            return reshaped(given, shape(first), shape(node))
        if calls(node, aten.slice.Tensor) and node.args[1] == given.dim:
            _, dim, start, end, step = arguments(node)
            bounds = self._local_bounds(node, given, start, end, step)
            node.args = (first, dim, *bounds)
            piece = Shard(dim, given.owners[start:end])
            self._sliced_from[piece, shape(first), start] = given
            return piece
        if calls(node, aten.slice_backward.default) and node.args[2] == given.dim:
            _, sizes, dim, start, end, step = arguments(node)
            whole = self._sliced_from.get((given, tuple(sizes), start))
            if whole is None:
                raise Unshardable("the forward slice was not sharded")
            node.args = (first, sizes, dim, *self._local_bounds(node, whole, start, end, step))
            return whole
        if calls(node, aten.cat.default) and node.args[1] == given.dim:
            return self._visit_cat(node, given.dim)
        return self._visit_by_labels(node, first, given)

    def _local_bounds(self, node: Node, of: Shard, start: int, end: int, step: int) -> list[int]:
        if step != 1 or end <= start:
            raise Unshardable("a strided or empty slice")
        return [of.local_offset(bound, self._tp(node)) for bound in (start, end)] + [1]

    def _visit_cat(self, node: Node, dim: int) -> Shard:
        pieces = arguments(node)[0]
        shards = [
            state
            if isinstance(state := self._state(piece), Shard) and state.dim == dim
            else Shard.even(dim, shape(piece)[dim], self._tp(node))
            for piece in pieces
        ]
        node.update_arg(
            0, [self._sharded(*pair, node) for pair in zip(pieces, shards, strict=True)]
        )
        return Shard(dim, b"".join(piece.owners for piece in shards))

    def _visit_by_labels(self, node: Node, first: Node, given: Shard) -> Any:
        dims, tensors = dimensions(node), tensor_arguments(node)
        label = dims and dims.inputs[tensors.index(first)][given.dim]
        if dims is None or label is None:
            raise Unshardable("the operation needs that dimension whole")

        def state_of(labels: Labels, val: Any, otherwise: State) -> State:
            if label in labels:
                return given.resized(labels.index(label), val.shape[labels.index(label)])
            return otherwise if torch.is_tensor(val) and val.is_floating_point() else "whole"

        has_several = isinstance(value(node), tuple | list)
        outputs = value(node) if has_several else [value(node)]
        states = [state_of(*pair, "partial") for pair in zip(dims.outputs, outputs, strict=True)]
        wanted = [state_of(x, value(t), "whole") for x, t in zip(dims.inputs, tensors, strict=True)]
        if states == ["whole"]:
            raise Unshardable("an integer sum")
        if states == ["partial"] and calls(node, aten.addmm.default, aten.baddbmm.default):
            wanted[0] = "partial"  # the bias counts once
        remaining = iter(wanted)

        def convert(item: Node) -> Node:
            state = next(remaining)
            if isinstance(state, Shard):
                return self._sharded(item, state, node)
            return self._whole(item) if state == "whole" else self._partial(item, node)

        node.args, node.kwargs = map_arg((node.args, node.kwargs), convert)
        return states if has_several else states[0]

    def _convert(self, like: Node, state: State, target: Any, item: Node, *args: Any) -> Node:
        tp_rank = add_source(self._graph, TP_RANK, blank((), torch.int64))
        node = emit(self._graph, like, target, item, *args, tp_rank, val=value(item))
        self._states[node] = state
        return node

    def _whole(self, item: Node) -> Node:
        if self._state(item) == "whole" or isinstance(self._state(item), list):
            return item
        if item.op == "placeholder":  # a weight has no site of its own
            return self._reduced(item, self._reader)
        if item not in self._gathered:
            self._gathered[item] = self._reduced(item, item)
        return self._gathered[item]

    def _reduced(self, item: Node, like: Node) -> Node:
        return emit(self._graph, like, all_reduce, self._partial(item, like), val=value(item))

    def _partial(self, item: Node, like: Node) -> Node:
        state = self._state(item)
        if isinstance(state, Shard):
            return self._convert(like, "partial", pad_shard, item, *_spans(state))
        if state == "whole":
            return self._convert(like, "partial", on_first_rank, item)
        return item

    def _sharded(self, item: Node, wanted: Shard, like: Node) -> Node:
        if self._state(item) == wanted:
            return item
        return self._convert(like, wanted, take_shard, self._whole(item), *_spans(wanted))


def _spans(of: Shard) -> tuple[int, Spans]:
    spans: list[list[tuple[int, int]]] = [[] for _ in range(max(of.owners) + 1)]
    start = 0
    for owner, run in itertools.groupby(of.owners):
        length = len(list(run))
        spans[owner].append((start, length))
        start += length
    return of.dim, spans


def _local(val: Any, state: Any) -> Any:
    if isinstance(state, list):
        return tuple(itertools.starmap(_local, zip(val, state, strict=True)))
    if not isinstance(state, Shard):
        return val
    order = sorted(range(val.dim()), key=lambda dim: -val.stride(dim))
    return torch.empty_permuted(state.local_shape(val.shape), order, dtype=val.dtype, device="meta")
