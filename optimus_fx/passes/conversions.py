"""What each tensor-parallel rank holds of a tensor, and the nodes that change that.

A tensor is whole, a shard, or a partial sum. With sequence parallelism a partial sum is
reduce-scattered, and the resulting shard of its tokens is called *scattered*.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch.fx import Graph, Node

from optimus_fx.ir.graphs import Source, add_source, aten, calls, emit, shape, site, value
from optimus_fx.ir.sizes import Size, blank
from optimus_fx.partitioner.layout import Layout
from optimus_fx.partitioner.sharding import Shard
from optimus_fx.passes.communication import all_gather, all_reduce, reduce_scatter

Tensor = torch.Tensor
State = Shard | Literal["whole", "partial"]
Spans = Sequence[Sequence[tuple[int, int]]]  # for each rank, the starts and lengths that it owns

TP_RANK = Source("scalar", "tp_rank")
_REPEATED_AFTER_GATHER = aten.reshape.default, aten.permute.default, aten._to_copy.default


def _in_cycles(tensor: Tensor, dim: int, length: int, unit: int) -> Tensor:
    """Splits `dim` in three: the repeats of a shard's owners, the owners, and their indices."""
    return tensor.unflatten(dim, (tensor.shape[dim] // (length * unit), length, unit))


def _length(spans: Sequence[tuple[int, int]]) -> int:
    return sum(length for _, length in spans)


def take_shard(whole: Tensor, dim: int, spans: Spans, unit: int, tp_rank: int) -> Tensor:
    cycles = _in_cycles(whole, dim, sum(map(_length, spans)), unit)
    pieces = [cycles.narrow(dim + 1, start, length) for start, length in spans[tp_rank]]
    local = pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces, dim + 1)
    return local.flatten(dim, dim + 2)


def widen_shard(local: Tensor, dim: int, spans: Spans, tp_rank: int) -> Tensor:
    """Pads a short shard with zeros to the first rank's length."""
    own, sizes = _length(spans[tp_rank]), list(local.shape)
    sizes[dim] = sizes[dim] * (_length(spans[0]) - own) // own
    return torch.cat([local, local.new_zeros(sizes)], dim) if sizes[dim] else local


def pad_shard(local: Tensor, dim: int, spans: Spans, unit: int, tp_rank: int) -> Tensor:
    """Pads a shard to the whole shape with zeros, which makes it a partial sum."""
    zeros = torch.zeros_like(local := widen_shard(local, dim, spans, tp_rank))
    shards = [local if rank == tp_rank else zeros for rank in range(len(spans))]
    return join_shards(shards, dim, spans, unit)


def on_first_rank(whole: Tensor, tp_rank: int) -> Tensor:
    return whole if tp_rank == 0 else torch.zeros_like(whole)


def stack_shards(whole: Tensor, dim: int, spans: Spans, unit: int) -> Tensor:
    cycles = _in_cycles(whole, dim, sum(map(_length, spans)), unit)
    of_ranks = ([cycles.narrow(dim + 1, *span) for span in owned] for owned in spans)
    shards = [runs[0] if len(runs) == 1 else torch.cat(runs, dim + 1) for runs in of_ranks]
    return torch.stack(shards).flatten(dim + 1, dim + 3)


def join_shards(stacked: Iterable[Tensor], dim: int, spans: Spans, unit: int) -> Tensor:
    """All of the shards have the first rank's length, as from `widen_shard`."""
    pieces: dict[int, Tensor] = {}
    for local, owned in zip(stacked, spans, strict=True):
        starts, lengths = zip(*owned, strict=True)
        local = local.narrow(dim, 0, local.shape[dim] * sum(lengths) // _length(spans[0]))
        cycles = _in_cycles(local, dim, sum(lengths), unit)
        pieces.update(zip(starts, cycles.split(lengths, dim + 1), strict=True))
    return torch.cat([pieces[start] for start in sorted(pieces)], dim + 1).flatten(dim, dim + 2)


class Conversions:
    """Adds the nodes that change a tensor's state, at the insertion point, with whole shapes."""

    def __init__(self, graph: Graph, layout: Layout) -> None:
        self.states: dict[Node, Any] = {}  # a list of states for a node with several outputs
        self.scattered: set[Node] = set()
        self._graph, self._layout = graph, layout
        self._reduced: dict[Node, Node] = {}
        self._gathered: dict[object, Node] = {}

    def state(self, node: Node) -> Any:
        return self.states.get(node, "whole")

    def tp(self, node: Node) -> int:
        return self._layout.parts[site(node).part].grid.tp

    def emit(self, like: Node, state: State, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = emit(self._graph, like, target, *args, **kwargs)
        self.states[node] = state
        return node

    def tp_rank(self) -> Node:
        return add_source(self._graph, TP_RANK, blank((), torch.int64))

    def whole(self, node: Node, reader: Node) -> Node:
        state = self.state(node)
        if state == "whole" or isinstance(state, list):
            return node
        if node.op == "placeholder" and node not in self.scattered:  # a weight has no site
            return self._gather(node, reader)
        if node in self.scattered:
            return self._gather_tokens(node, reader)
        if node not in self._reduced and state == "partial":
            self._reduced[node] = emit(self._graph, node, all_reduce, node, val=value(node))
        elif node not in self._reduced:
            self._reduced[node] = self._gather(node, node)
        return self.whole(self._reduced[node], reader)

    def partial(self, node: Node, like: Node) -> Node:
        state = self.state(node)
        if state == "partial":
            return node
        target, *args = (on_first_rank,) if state == "whole" else (pad_shard, *_division(state))
        return self.emit(like, "partial", target, node, *args, self.tp_rank(), val=value(node))

    def sharded(self, node: Node, wanted: Shard, like: Node) -> Node:
        if self.state(node) == wanted:
            return node
        args = self.whole(node, like), *_division(wanted), self.tp_rank()
        return self.emit(like, wanted, take_shard, *args, val=value(node))

    def scatter(self, partial: Node, wanted: Shard) -> Node:
        """Reduce-scatters a partial sum, or returns an earlier reader's reduction of it."""
        if partial not in self._reduced:
            sizes = [self.tp(partial), *wanted.local_shape(shape(partial))]
            call: Any = aten.reshape.default, partial, sizes
            if not _lies_in_rank_order(wanted, shape(partial)):
                call = stack_shards, partial, *_division(wanted)
            stacked = emit(self._graph, partial, *call, val=blank(sizes, value(partial).dtype))
            dense = blank(shape(partial), value(partial).dtype)
            self._reduced[partial] = self.emit(partial, wanted, reduce_scatter, stacked, val=dense)
            self.scattered.add(self._reduced[partial])
        return self._reduced[partial]

    def _gather(self, node: Node, like: Node) -> Node:
        state, dtype = self.state(node), value(node).dtype
        sizes = [max(state.owners) + 1, *state.local_shape(shape(node))]
        own = node
        if state.shortfall:
            args = node, state.dim, state.spans(), self.tp_rank()
            own = emit(self._graph, like, widen_shard, *args, val=blank(sizes[1:], dtype))
        stacked = emit(self._graph, like, all_gather, own, val=blank(sizes, dtype))
        call: Any = aten.reshape.default, stacked, list(shape(node))
        if not _lies_in_rank_order(state, shape(node)):
            call = join_shards, stacked, *_division(state)
        return emit(self._graph, like, *call, val=blank(shape(node), dtype))

    def _gather_tokens(self, node: Node, reader: Node) -> Node:
        """All-gathers a scattered tensor, once for all its views (q, k and v). Backward gathers
        again, as in Megatron-LM, so only the shard is kept. A recomputed layer does so anyway."""
        is_beside = node.op == "placeholder" or site(reader).part == site(node).part
        like = reader if is_beside else node
        key = node, site(like).home, site(like).backward and self._layout.recompute != "full"
        if key not in self._gathered:
            base, *rest = node.args or [None]
            if calls(node, *_REPEATED_AFTER_GATHER) and base in self.scattered:
                assert isinstance(base, Node)
                call: Any = node.target, self._gather_tokens(base, like), *rest
                options: Any = {"val": value(node), **node.kwargs}
                self._gathered[key] = emit(self._graph, like, *call, **options)
            else:
                self._gathered[key] = self._gather(node, like)
        return self._gathered[key]


def _division(shard: Shard) -> tuple[int, Spans, Size]:
    return shard.dim, shard.spans(), shard.unit


def _lies_in_rank_order(shard: Shard, sizes: Sequence[Size]) -> bool:
    is_once = sizes[shard.dim] == len(shard.owners) * shard.unit
    is_sorted = shard.owners == bytes(sorted(shard.owners))
    return math.prod(sizes[: shard.dim]) == 1 and is_once and is_sorted and not shard.shortfall
