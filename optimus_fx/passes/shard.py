"""Rewrites a placed graph into the one that each tensor-parallel rank runs.

Starting from the weights' shards, the pass works out what each rank holds of each result, and adds
a collective where a partial sum is needed summed. An operation that cannot run on a shard gets its
input gathered, so any choice of weight shards is exact.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from optimus_fx.capture.grouped import CHOICE_DOTS, SUM_CHOICES
from optimus_fx.ir.dimensions import Labels, dimensions, tensor_arguments
from optimus_fx.ir.graphs import (
    arguments,
    aten,
    calls,
    is_accumulation,
    is_attention,
    is_layer,
    is_source,
    layer_backward,
    layer_forward,
    operations,
    result,
    shape,
    site,
    source,
    value,
)
from optimus_fx.ir.sizes import (
    IS_LAST_RANK,
    Size,
    blank,
    is_symbolic,
    is_tensor,
    memory_order,
    quotient,
)
from optimus_fx.partitioner.layout import Layout
from optimus_fx.partitioner.sharding import Shard, Unshardable, reshaped
from optimus_fx.passes.conversions import Conversions, State
from optimus_fx.passes.heads import share_heads
from optimus_fx.passes.vocabulary import on_vocabulary_shards

_LINEAR = (
    *(aten.reshape.default, aten.permute.default, aten.sum.dim_IntList, aten.clone.default),
    aten.index_select_backward.default,
)
_TAKES_SIZES = (
    *(aten.reshape.default, aten.expand.default),
    *(aten.slice_backward.default, aten.select_backward.default),
    aten.index_select_backward.default,
)


def shard(graph: Graph, layout: Layout, streams: Mapping[Node, int] | None = None) -> None:
    """Needs sites. Leaves local shapes in `val`, and whole tensors wherever parts meet.

    What enters or leaves a template is whole too, but for the residual stream under sequence
    parallelism. `streams` gives the dimension along which that is scattered: for each layer call of
    a record, or for a template's output node.
    """
    _Sharder(graph, layout, streams or {}).run()


def token_dimension(sizes: Sequence[Size], tp: int) -> int | None:
    """Returns the first dimension along which `tp` ranks can divide a tensor's tokens."""
    dims = range(len(sizes) - 1) if len(sizes) in (2, 3) and all(sizes) else ()
    return next((dim for dim in dims if quotient(sizes[dim], tp) is not None), None)


class _Sharder(Conversions):
    def __init__(self, graph: Graph, layout: Layout, streams: Mapping[Node, int]) -> None:
        super().__init__(graph, layout)
        self._streams = streams
        self._sliced_from: dict[object, Shard] = {}
        self._reads = {node: len(node.users) for node in graph.nodes}

    def run(self) -> None:
        for node in self._graph.find_nodes(op="placeholder"):
            if is_source(node, "parameter", "gradient"):
                self.states[node] = self._layout.parameters[source(node).name].shard or "whole"
        output = self._graph.output_node()
        if output in self._streams:
            for node in self._graph.find_nodes(op="placeholder"):
                if is_source(node, "activation") and source(node).name in ("0", "grad_0"):
                    self.states[node] = self._stream(node, output)
                    self.scattered.add(node)
        for node in operations(self._graph):
            with self._graph.inserting_before(node):
                self._cross_stages(node)
                if is_attention(node):
                    share_heads(node, self)
                if (replacement := on_vocabulary_shards(node, self)) is None:
                    self.states[node] = self._visit(node)
                    continue
            self._reads[replacement] = self._reads[node]
            node.replace_all_uses_with(replacement)
            self._graph.erase_node(node)
        with self._graph.inserting_before(output):
            results = result(self._graph)
            if isinstance(results, Node):
                output.args = (self.whole(results, results),)
            else:
                output.args = (tuple(self._at_boundary(group, output) for group in results),)
        for node, state in self.states.items():
            node.meta["val"] = _local(value(node), state)
            node.meta["sharded"] = isinstance(state[0] if isinstance(state, list) else state, Shard)
            if isinstance(state, Shard) and calls(node, *_TAKES_SIZES):
                node.update_arg(1, list(shape(node)))

    def _stream(self, arg: Node, layer: Node) -> Shard:
        dim = self._streams[layer]
        return Shard.even(dim, shape(arg)[dim], self.tp(layer))

    def _at_boundary(self, args: Sequence[Any], layer: Node) -> list[Any]:
        """Converts the tensors that pass between a record and a template, the stream first."""
        handed = []
        for place, arg in enumerate(args):
            if arg is None or is_source(arg, "gradient"):
                handed.append(arg)
                continue
            # A template's output serves both passes, so each result is converted at its own site.
            like = arg if layer.op == "output" and arg.op != "placeholder" else layer
            if place or layer not in self._streams:
                handed.append(self.whole(arg, like))
            else:
                wanted = self._stream(arg, layer)
                arg = self.scatter(arg, wanted) if self.state(arg) == "partial" else arg
                handed.append(self.sharded(arg, wanted, like))
        return handed

    def _visit_layer(self, node: Node) -> list[State]:
        call, *inputs = arguments(node)
        states: list[State] = ["whole"] * len(value(node))
        if calls(node, layer_backward):
            node.args = call, inputs[0], *self._at_boundary(inputs[1:], node)
        else:
            weights = call.template.weights
            others = [None if at in weights else arg for at, arg in enumerate(inputs)]
            handed = enumerate(self._at_boundary(others, node))
            node.args = call, *(inputs[at] if at in weights else arg for at, arg in handed)
        if node in self._streams and (calls(node, layer_forward) or call.returned[:1] == (0,)):
            dim = self._streams[node]
            states[0] = Shard.even(dim, value(node)[0].shape[dim], self.tp(node))
            self.scattered.add(node)
        return states

    def _cross_stages(self, node: Node) -> None:
        """Converts inputs from other stages: to a rank's own tokens within a part, else whole."""
        for arg in node.all_input_nodes:
            if arg.op == "placeholder" or site(arg).home == site(node).home:
                continue
            is_within_part = site(arg).part == site(node).part
            sent = self._summed(arg, node) if is_within_part else arg
            if not is_within_part or sent not in self.scattered:
                sent = self.whole(sent, node)
            node.replace_input_with(arg, sent)

    def _visit(self, node: Node) -> Any:
        """Converts a node's inputs as it needs them, and returns the state of its result."""
        if calls(node, operator.getitem):
            base, index = arguments(node)
            state = self.state(base)[index] if isinstance(self.state(base), list) else "whole"
            if base in self.scattered and isinstance(state, Shard):
                self.scattered.add(node)
            return state
        if is_layer(node):
            return self._visit_layer(node)
        if is_accumulation(node):
            return self._visit_accumulation(node)
        if calls(node, SUM_CHOICES, CHOICE_DOTS) and self.state(arguments(node)[0]) == "partial":
            # A token's choices are summed first, so that the all-reduce moves one row for each.
            node.args = node.args[0], *map_arg(node.args[1:], lambda arg: self.whole(arg, node))
            return "partial"
        if self._stays_partial(node):
            is_index = calls(node, aten.index_select_backward.default)
            node.args = map_arg(node.args, lambda arg: arg if is_index else self.partial(arg, node))
            return "partial"
        for arg in node.all_input_nodes:
            node.replace_input_with(arg, self._summed(arg, node))
        tokens = [arg for arg in node.all_input_nodes if arg in self.scattered]
        if has_features := self._reads_feature_shards(node):
            for arg in tokens:
                node.replace_input_with(arg, self.whole(arg, node))
        if not tokens and not has_features:
            return "whole"
        try:
            state = self._visit_sharded(node)
        except Unshardable:
            if self._is_summed_next(node):
                node.update_arg(0, self.partial(arguments(node)[0], node))
                return "partial"
            node.args, node.kwargs = map_arg(
                (node.args, node.kwargs), lambda x: self.whole(x, node)
            )
            return "whole"
        if not has_features and state != "partial":
            self.scattered.add(node)
        return state

    def _is_summed_next(self, node: Node) -> bool:
        """Whether it splits up repeated heads to sum them, after which less has to travel."""
        is_summed = all(calls(user, aten.sum.dim_IntList) for user in node.users)
        return is_summed and site(node).backward and calls(node, aten.reshape.default)

    def _reads_feature_shards(self, node: Node) -> bool:
        states = (self.state(arg) for arg in node.all_input_nodes if arg not in self.scattered)
        return any(isinstance(state, Shard) for state in states)

    def _summed(self, arg: Node, reader: Node) -> Node:
        """Reduces a partial sum: scattered if `reader` can run on some tokens, or else whole."""
        if self.state(arg) != "partial":
            return arg
        has_rule = calls(reader, aten.reshape.default) or dimensions(reader) is not None
        if self._layout.sequence_parallel and has_rule and not self._reads_feature_shards(reader):
            sizes, tp = shape(arg), self.tp(arg)
            beside = (other for other in reader.all_input_nodes if other in self.scattered)
            options = [self.state(other) for other in beside if shape(other) == sizes]
            if (dim := token_dimension(sizes, tp)) is not None:
                options.append(Shard.even(dim, sizes[dim], tp))
            if options:
                return self.scatter(arg, options[0])
        return self.whole(arg, reader)

    def _visit_accumulation(self, node: Node) -> State:
        total, share = arguments(node)
        placement = self._layout.parameters[source(total).name]
        if placement.shard is not None:
            node.update_arg(1, self.sharded(share, placement.shard, node))
        elif placement.summed and self.tp(node) > 1:
            if self.state(share) == "partial" and self._reads[share] > 1:
                share = self.whole(share, node)  # another reader's all-reduce would overwrite it
            node.update_arg(1, self.partial(share, node))
        else:
            node.update_arg(1, self.whole(share, node))
        return placement.shard or "whole"

    def _stays_partial(self, node: Node) -> bool:
        """Whether to put off the all-reduce, so that q, k and v share one.

        An all-reduce works in place, so it can be put off only for a tensor with one reader.
        """
        inputs = node.all_input_nodes
        partial = [arg for arg in inputs if self.state(arg) == "partial"]
        if not partial or any(self._reads.get(arg, len(arg.users)) > 1 for arg in partial):
            return False
        if calls(node, aten._to_copy.default):
            return site(node).backward and value(node).is_floating_point()
        if calls(node, aten.cat.default):  # the chunks of a head share one
            return len(partial) == len(inputs)
        if not calls(node, aten.add.Tensor) or len(inputs) != 2:
            return calls(node, *_LINEAR)
        # A residual's gradient may join the sum early, as it does in a post-norm layer.
        more_follow = site(node).backward and all(calls(u, aten.add.Tensor) for u in node.users)
        return len(partial) == 2 or more_follow

    def _visit_sharded(self, node: Node) -> Any:
        """Runs a node on shards and returns its result's state, or raises `Unshardable`."""
        first = next(arg for arg in tensor_arguments(node) if isinstance(self.state(arg), Shard))
        given: Shard = self.state(first)
        if calls(node, aten.reshape.default):
            return reshaped(given, shape(first), shape(node))
        is_cut = calls(node, aten.slice.Tensor, aten.cat.default) and node.args[1] == given.dim
        is_cut |= calls(node, aten.slice_backward.default) and node.args[2] == given.dim
        if not is_cut:
            return self._visit_by_labels(node, first, given)
        if any(is_symbolic(shape(arg)[given.dim]) for arg in (node, *node.all_input_nodes)):
            raise Unshardable("its pieces vary in size")
        if calls(node, aten.slice.Tensor):
            _, dim, start, end, step = arguments(node)
            bounds = self._local_bounds(node, given, start, end, step)
            node.args = (first, dim, *bounds)
            piece = Shard(dim, given.owners[start:end])
            self._sliced_from[piece, shape(first), start] = given
            return piece
        if calls(node, aten.slice_backward.default):
            _, sizes, dim, start, end, step = arguments(node)
            whole = self._sliced_from.get((given, tuple(sizes), start))
            if whole is None:
                raise Unshardable("the forward slice was not sharded")
            node.args = (first, sizes, dim, *self._local_bounds(node, whole, start, end, step))
            return whole
        return self._visit_cat(node, given.dim)

    def _local_bounds(self, node: Node, of: Shard, start: int, end: int, step: int) -> list[int]:
        if step != 1 or is_symbolic(start) or is_symbolic(end) or end <= start:
            raise Unshardable("a strided or empty slice")
        return [of.local_offset(bound, self.tp(node)) for bound in (start, end)] + [1]

    def _visit_cat(self, node: Node, dim: int) -> Shard:
        pieces = arguments(node)[0]
        shards = [
            state
            if isinstance(state := self.state(piece), Shard) and state.dim == dim
            else Shard.even(dim, shape(piece)[dim], self.tp(node))
            for piece in pieces
        ]
        node.update_arg(0, [self.sharded(*pair, node) for pair in zip(pieces, shards, strict=True)])
        return Shard(dim, b"".join(piece.owners for piece in shards))

    def _visit_by_labels(self, node: Node, first: Node, given: Shard) -> Any:
        dims, tensors = dimensions(node), tensor_arguments(node)
        label = dims and dims.inputs[tensors.index(first)][given.dim]
        if dims is None or label is None:
            raise Unshardable("the operation needs that dimension whole")

        def state_of(labels: Labels, val: Any, otherwise: State) -> State:
            if label in labels:
                return given.resized(labels.index(label), val.shape[labels.index(label)])
            return otherwise if is_tensor(val) and val.is_floating_point() else "whole"

        has_several = isinstance(value(node), tuple | list)
        outputs = value(node) if has_several else [value(node)]
        states = [state_of(*pair, "partial") for pair in zip(dims.outputs, outputs, strict=True)]
        wanted = [state_of(x, value(t), "whole") for x, t in zip(dims.inputs, tensors, strict=True)]
        if states == ["whole"]:
            raise Unshardable("an integer sum")
        if states == ["partial"] and calls(node, aten.addmm.default, aten.baddbmm.default):
            wanted[0] = "partial"  # the bias counts once
        remaining = iter(wanted)

        def convert(arg: Node) -> Node:
            state = next(remaining)
            if isinstance(state, Shard):
                return self.sharded(arg, state, node)
            return self.whole(arg, node) if state == "whole" else self.partial(arg, node)

        node.args, node.kwargs = map_arg((node.args, node.kwargs), convert)
        return states if has_several else states[0]


def _local(val: Any, state: Any) -> Any:
    if isinstance(state, list):
        return tuple(itertools.starmap(_local, zip(val, state, strict=True)))
    if not isinstance(state, Shard):
        return val
    return blank(state.local_shape(val.shape, IS_LAST_RANK), val.dtype, memory_order(val))
