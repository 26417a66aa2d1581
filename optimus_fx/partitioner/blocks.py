"""Finds the blocks that tensor parallelism can shard, attention and MLP alike, by dataflow.

Take a linear layer, and suppose its input features are divided among the ranks. Walk back through
the forward graph, working out the shard that each tensor then needs. If the walk ends on the output
features of other linear layers, and nothing outside reads a sharded tensor, this is a block: it
needs one all-reduce in each direction, as in Megatron-LM. Another linear layer may read the same
features, as a LoRA adapter does; then its input features are divided too.
"""

import contextlib
import functools
import heapq
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from torch.fx import Node

from optimus_fx.capture.template import Joint
from optimus_fx.capture.trace import layer_call
from optimus_fx.errors import PlanError
from optimus_fx.ir.dimensions import dimensions, tensor_arguments
from optimus_fx.ir.graphs import (
    ancestors,
    arguments,
    aten,
    calls,
    is_attention,
    is_matmul,
    is_module_call,
    is_source,
    is_view,
    joined,
    kernel_name,
    layer_forward,
    origin,
    shape,
    source,
)
from optimus_fx.ir.sizes import Size
from optimus_fx.partitioner.parts import Anchors
from optimus_fx.partitioner.sharding import (
    UNDECIDED,
    RepeatingShard,
    Shard,
    Unshardable,
    reshaped,
    shares_heads,
)

_LARGEST_SUGGESTION = 32


@dataclass
class Blocks:
    """The weight shards of a part's blocks. `summed` are whole weights inside one, as `q_norm`, of
    whose gradient each rank sees part. `whole` says why an attention module is in no block."""

    shards: dict[str, Shard] = field(default_factory=dict)
    summed: set[str] = field(default_factory=set)
    count: int = 0
    whole: dict[str, str] = field(default_factory=dict)

    def add(self, walk: "_Walk") -> None:
        self.summed |= walk.summed
        for node, shard in walk.needed.items():
            if is_source(node, "parameter"):
                self.shards.setdefault(source(node).name, shard)

    def add_layer(self, layer: Node, inner: "Blocks") -> None:
        """Adds a template's blocks, which name weights by their place in the layer's inputs."""

        def name(place: str) -> str:
            return source(arguments(layer)[1 + int(place)]).name

        self.count += inner.count
        self.summed.update(map(name, inner.summed))
        self.whole |= {joined(origin(layer).module, path): why for path, why in inner.whole.items()}
        for place, shard in inner.shards.items():
            self.shards.setdefault(name(place), shard)


def find_blocks(
    flow: Anchors, nodes: Collection[Node], tp: int, plan_field: str, within: str = ""
) -> Blocks:
    """Finds the blocks among one part's forward `nodes`. Refuses a `tp` that does not fit the
    heads. For a template, `within` is its layer's path, which errors put before module names."""
    blocks = Blocks()
    # Only the LLM's record knows which rank is the last, and so may have a short shard.
    divide = Shard.nearly_even if flow.embedding in nodes else Shard.even
    claimed = (
        _shard_vocabulary(flow, nodes, functools.partial(divide, ranks=tp), blocks)
        if tp > 1
        else set()
    )
    for last in sorted(nodes, key=flow.position.__getitem__, reverse=True) if tp > 1 else ():
        if calls(last, layer_forward):
            blocks.add_layer(last, _of_template(layer_call(last).joint, tp, plan_field, last))
        if last in claimed or not flow.is_linear(last):
            continue
        walk = _Walk(flow, {last}, claimed)
        try:
            walk.from_linear(last, tp)
        except Unshardable as reason:
            attention = _attention_before(flow, last)
            if attention is not None:
                _refuse_if_others_fit(flow, last, attention, tp, plan_field, within, reason)
                blocks.whole[origin(attention).module] = str(reason)
            continue
        claimed.update(walk.needed, walk.ends)
        blocks.count += 1
        blocks.add(walk)
    return blocks


def _of_template(joint: Joint, tp: int, plan_field: str, layer: Node) -> Blocks:
    if (Blocks, tp) not in joint.derived:
        flow, within = Anchors(joint.graph), origin(layer).module
        joint.derived[Blocks, tp] = find_blocks(flow, flow.anchored, tp, plan_field, within)
    return joint.derived[Blocks, tp]


def _shard_vocabulary(
    flow: Anchors, nodes: Collection[Node], divide: Callable[[int, Size], Shard], blocks: Blocks
) -> set[Node]:
    """Shards the token embedding and each head that only a loss reads. Returns the heads' nodes."""
    claimed: set[Node] = set()
    ends = [node for node in nodes if calls(node, aten._log_softmax.default)]
    readers = {*ends, *(node for node in nodes if calls(node, aten.logsumexp.default))}
    for end in ends:
        if not any(calls(n, aten.nll_loss_forward.default) for n in _readers(end)):
            continue
        walk = _Walk(flow, set(readers), ())
        logits, dim = arguments(end)[:2]
        with contextlib.suppress(Unshardable):
            walk.run({logits: divide(dim % len(shape(end)), shape(end)[dim])})
            blocks.add(walk)
            claimed.update(walk.needed)
    if flow.embedding is not None and flow.embedding in nodes:
        table = arguments(flow.embedding)[0]
        is_only_looked_up = all(calls(user, aten.embedding.default) for user in table.users)
        if is_source(table, "parameter") and is_only_looked_up:
            with contextlib.suppress(Unshardable):
                blocks.shards[source(table).name] = divide(0, shape(table)[0])
    return claimed


def _readers(node: Node) -> Iterator[Node]:
    """Yields the readers of a node and of its views."""
    for user in node.users:
        yield from _readers(user) if is_view(user) else [user]


class _Walk:
    """Walks back from a block's end, and works out the shard that each tensor needs."""

    def __init__(self, flow: Anchors, ends: set[Node], claimed: Collection[Node]) -> None:
        self.needed: dict[Node, Shard] = {}
        self.summed: set[str] = set()
        self.ends = ends  # the linear layers that end the block, and the nodes that lead to them
        self._flow = flow
        self._claimed = claimed
        self._pending: list[tuple[int, Node]] = []

    def from_linear(self, last: Node, tp: int) -> None:
        features, weight = arguments(last)[-2:]
        shard = Shard.even(1, shape(weight)[-2], tp)
        self.run({features: shard, weight: _of_inputs(weight, shard)})
        inside = (node for node in self.needed if node in self._flow.anchored)
        if all(is_view(node) or self._flow.is_linear(node) for node in inside):
            raise Unshardable("it is one factorised linear layer")

    def run(self, starts: Mapping[Node, Shard]) -> None:
        for node, shard in starts.items():
            self._need(node, shard)
        while self._pending:
            _, node = heapq.heappop(self._pending)  # after all its users
            self._visit(node)
        inside = [node for node in self.needed if node in self._flow.anchored]
        if not any(map(self._flow.is_linear, inside)):
            raise Unshardable("no linear layer makes its input")

    def _need(self, node: Node, shard: Shard) -> None:
        if not self._flow.weights_behind(node) and node not in self._flow.anchored:
            return  # a mask or a table, which every rank computes whole
        if node not in self.needed:
            heapq.heappush(self._pending, (-self._flow.position[node], node))
        self.needed[node] = shard.merged(self.needed.get(node, shard))

    def _visit(self, node: Node) -> None:
        shard = self.needed[node]
        if is_source(node, "activation"):
            raise Unshardable("its features come from outside the layer")
        if node.op == "placeholder":
            if UNDECIDED in shard.owners:
                raise Unshardable(f"part of {source(node).name} is used elsewhere")
            return
        if node in self._flow.anchored:
            self._follow_readers(node, shard)
        if is_module_call(node):
            raise Unshardable(f"{origin(node).module or 'its layer'} is opaque, or another layer")
        if calls(node, aten.reshape.default):
            base = arguments(node)[0]
            if not _repeats_shared_heads(node, shard):
                self._need(base, reshaped(shard, shape(node), shape(base)))
        elif calls(node, operator.getitem) and node.args[1] == 0:
            self._need(arguments(node)[0], shard)
        elif calls(node, aten.slice.Tensor) and node.args[1] == shard.dim:
            base, dim, *bounds = arguments(node)
            if not all(type(bound) is int for bound in (shape(base)[dim], *bounds)):
                raise Unshardable("a slice of its features varies in size")
            if bounds[2] != 1:
                raise Unshardable("its features are interleaved")
            owners = bytearray([UNDECIDED]) * shape(base)[dim]
            owners[slice(*bounds)] = shard.owners
            self._need(base, Shard(dim, bytes(owners)))
        elif calls(node, aten.cat.default) and node.args[1] == shard.dim:
            if isinstance(shard, RepeatingShard):
                raise Unshardable("the features that it joins vary in size")
            owners = bytearray(shard.owners)
            for piece in arguments(node)[0]:
                size = shape(piece)[shard.dim]
                self._need(piece, Shard(shard.dim, bytes(owners[:size])))
                del owners[:size]
        else:
            self._visit_by_labels(node, shard)

    def _visit_by_labels(self, node: Node, shard: Shard) -> None:
        dims = dimensions(node)
        label = dims and dims.outputs[0][shard.dim]
        if dims is None or label is None:
            raise Unshardable(f"{kernel_name(node)} needs all its features")
        for tensor, labels in zip(tensor_arguments(node), dims.inputs, strict=True):
            if label in labels:
                dim = labels.index(label)
                if is_attention(node) and shares_heads(shape(tensor)[dim], max(shard.owners) + 1):
                    continue
                self._need(tensor, shard.resized(dim, shape(tensor)[dim]))
            elif tensor not in self._flow.anchored and not is_matmul(node):
                self.summed.update(self._flow.weights_behind(tensor))

    def _follow_readers(self, node: Node, shard: Shard) -> None:
        if node in self._claimed:
            raise Unshardable("it overlaps another block")
        for user in node.users:
            is_saved = origin(user).backward or (
                calls(user, operator.getitem) and all(origin(u).backward for u in user.users)
            )
            if user in self.needed or user in self.ends or is_saved:
                continue
            try:
                self._end_with(user, node, shard)
            except Unshardable:
                module = origin(user).module
                raise Unshardable(f"its features are also read by {module!r}") from None

    def _end_with(self, reader: Node, node: Node, shard: Shard) -> None:
        """Follows a sharded tensor forward, through casts and dropout, to a linear layer."""
        if reader.op == "output" or reader in self._claimed or UNDECIDED in shard.owners:
            raise Unshardable
        self.ends.add(reader)
        dims = dimensions(reader)
        if self._flow.is_linear(reader) and (arguments(reader)[-2], shard.dim) == (node, 1):
            self._need(arguments(reader)[-1], _of_inputs(arguments(reader)[-1], shard))
        elif calls(reader, aten.reshape.default):
            self._follow_readers(reader, reshaped(shard, shape(node), shape(reader)))
        elif calls(reader, operator.getitem) or (
            dims
            and dims.inputs[tensor_arguments(reader).index(node)] == dims.outputs[0]
            and dims.outputs[0][shard.dim] is not None
            and not is_attention(reader)
        ):
            self._follow_readers(reader, shard)
        else:
            raise Unshardable


def _repeats_shared_heads(reshape: Node, shard: Shard) -> bool:
    """Whether it joins key-value heads that ranks share, and so stay whole, with their repeats."""
    copy = arguments(reshape)[0]
    is_repeat = calls(copy, aten.clone.default) and calls(copy.args[0], aten.expand.default)
    return is_repeat and shard.dim == 1 and shares_heads(shape(copy)[1], max(shard.owners) + 1)


def _of_inputs(weight: Node, features: Shard) -> Shard:
    """Divides a matrix, or each expert's, as its input features are."""
    return Shard(len(shape(weight)) - 2, features.owners)


def _attention_before(flow: Anchors, last: Node) -> Node | None:
    """The attention whose output reaches `last` with no linear layer, sum or routing in between."""

    def passes(node: Node) -> bool:
        stops = flow.is_linear(node) or calls(node, aten.add.Tensor, aten.topk.default)
        return node is last or not stops

    for node in sorted(ancestors([last], passes), key=flow.position.__getitem__):
        if node.op == "call_function" and (is_attention(node) or "softmax" in kernel_name(node)):
            return node
    return None


def _refuse_if_others_fit(
    flow: Anchors,
    last: Node,
    attention: Node,
    tp: int,
    plan_field: str,
    within: str,
    reason: Exception,
) -> None:
    """Raises if `tp` does not divide the heads, or if another degree would shard this block."""
    fitting = [1]
    for candidate in range(2, _LARGEST_SUGGESTION + 1):
        try:
            _Walk(flow, {last}, ()).from_linear(last, candidate)
        except Unshardable:
            continue
        fitting.append(candidate)
    count = shape(attention.args[0])[1] if is_attention(attention) else None
    if len(fitting) == 1 and not (type(count) is int and count % tp):
        return
    heads = "heads"
    if is_attention(attention):
        heads = f"{shape(attention.args[0])[1]} heads, or their key-value heads,"
    module = joined(within, origin(attention).module)
    raise PlanError(
        f"{plan_field} has tp={tp}, but the {heads} of {module!r} cannot be "
        f"divided among {tp} ranks: {reason}. Use tp in {fitting}."
    )
