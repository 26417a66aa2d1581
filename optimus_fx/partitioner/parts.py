"""Tells encoders from the LLM by dataflow: an encoder depends on media, and not on the text."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch.fx import Node

from optimus_fx.capture.trace import Trace
from optimus_fx.errors import PlanError
from optimus_fx.graphs import (
    ancestors,
    arguments,
    aten,
    calls,
    is_matmul,
    is_source,
    is_view,
    is_within,
    kernel_name,
    origin,
    prefixes,
    result,
    shape,
    source,
    value,
)
from optimus_fx.plan import Plan
from optimus_fx.schedule.work import LLM

# Operations whose output holds the same token ids as an input.
_CARRIERS = {
    *("clone", "contiguous", "_to_copy", "copy", "cat", "constant_pad_nd", "index", "roll"),
    *("where", "masked_fill", "index_put", "slice_scatter", "select_scatter", "clamp", "mul"),
}


class Dataflow:
    """What each forward node depends on.

    An *anchored* node depends on both weights and data, and runs at one site. Any other node (a
    mask, a rotary table, a transposed weight) is computed again wherever it is needed.
    """

    def __init__(self, trace: Trace, plan: Plan) -> None:
        self.trace = trace
        self._encoder_modules = plan.encoder_modules or ()
        self.position = {node: index for index, node in enumerate(trace.graph.nodes)}
        forward = [n for n in trace.graph.nodes if n.op != "output" and not origin(n).backward]
        self.embedding = _token_embedding(forward, _named_encoders(plan))
        inputs = {node for node in forward if is_source(node, "batch")}
        self.text = frozenset(_text_inputs(forward, self.embedding) or inputs)
        self.media = frozenset(node for node in inputs - self.text if _is_media(node))
        self.inputs: dict[Node, frozenset[Node]] = {}
        self.anchored: dict[Node, None] = {}  # in graph order
        self._weights: dict[Node, tuple[str, ...]] = {}
        for node in forward:
            self._visit(node)
        self.anchored.setdefault(result(trace.graph))

    def weights_behind(self, node: Node) -> tuple[str, ...]:
        """The parameters that a node reads, other than through an anchored node."""
        return self._weights.get(node, ())

    def is_linear(self, node: Node) -> bool:
        if not calls(node, aten.mm.default, aten.addmm.default):
            return False
        features, weight = arguments(node)[-2:]
        is_weight = weight not in self.anchored and bool(self.weights_behind(weight))
        return is_weight and features in self.anchored

    def _visit(self, node: Node) -> None:
        sources = node.all_input_nodes
        own = [node] if is_source(node, "batch") else []
        self.inputs[node] = frozenset(own).union(*(self.inputs[item] for item in sources))
        weights = [source(node).name] if is_source(node, "parameter") else []
        for item in sources:
            weights += () if item in self.anchored else self._weights[item]
        self._weights[node] = tuple(dict.fromkeys(weights))
        reads_data = self.inputs[node] & (self.text | self.media) or (
            self.inputs[node] and is_matmul(node)
        )
        # A named encoder stays one when it runs on a dummy input that forward makes up.
        reads_data = reads_data or (
            (is_matmul(node) or calls(node, aten.convolution.default))
            and any(is_within(name, path) for name in weights for path in self._encoder_modules)
        )
        if (weights and reads_data) or any(item in self.anchored for item in sources):
            self.anchored[node] = None


def find_parts(flow: Dataflow, plan: Plan) -> dict[Node, str]:
    """The part of each anchored forward node: `LLM`, or an encoder's module path."""
    parts = _detect(flow) if plan.encoder_modules is None else dict.fromkeys(flow.anchored, LLM)
    for path in _named_encoders(plan):
        _declare(flow, parts, path)
    parts[result(flow.trace.graph)] = LLM
    return parts


def text_inputs(nodes: Collection[Node]) -> set[Node]:
    """The batch tensors that index the token embedding, and the labels."""
    return _text_inputs(nodes, _token_embedding(nodes, ()))


def is_in_module(flow: Dataflow, node: Node, path: str) -> bool:
    names = (origin(node).module, *flow.weights_behind(node))
    return any(is_within(name, path) for name in names)


def _named_encoders(plan: Plan) -> list[str]:
    planned = plan.encoder if isinstance(plan.encoder, Mapping) else ()
    return [*(plan.encoder_modules or ()), *planned]


def _detect(flow: Dataflow) -> dict[Node, str]:
    text_modules = {
        prefix
        for node in flow.anchored
        if flow.inputs[node] & flow.text
        for name in flow.weights_behind(node)
        for prefix in prefixes(name)
    }
    parts: dict[Node, str] = {}
    for node in flow.anchored:
        feeders = [item for item in node.all_input_nodes if item in parts]
        names = list(dict.fromkeys(parts[item] for item in feeders))
        weights = flow.weights_behind(node)
        media = [flow.inputs[item] & flow.media for item in feeders]
        if LLM in names or flow.inputs[node] & flow.text or not flow.inputs[node] & flow.media:
            parts[node] = LLM
        elif not names:
            shared = text_modules | flow.trace.outline.lists
            parts[node] = next((path for path in prefixes(weights[0]) if path not in shared), LLM)
        elif len(names) > 1 and not frozenset.intersection(*media):
            parts[node] = LLM  # where two encoders' features meet
        elif any(_branch(name, names[0]) in text_modules for name in weights):
            parts[node] = LLM  # a decoder's own projection of the features, as in cross-attention
        else:
            parts[node] = _unite(parts, names)
    return parts


def _declare(flow: Dataflow, parts: dict[Node, str], path: str) -> None:
    """Make a module, and all that feeds it, an encoder, unless it is in one already."""
    inside = [node for node in parts if is_in_module(flow, node, path)]
    if flow.embedding in inside or result(flow.trace.graph) in inside:
        raise PlanError(
            f"The plan names {path!r} as an encoder, but it holds the LLM's token embedding or the "
            "loss. Name a module that runs before the LLM, or leave the choice to dataflow."
        )
    if all(parts[node] == LLM for node in inside):
        feeding = ancestors(inside)
        members = [node for node in parts if node in feeding]
        names = [parts[node] for node in members if parts[node] != LLM]
        parts.update(dict.fromkeys(members, _unite(parts, [*names, path])))


def _unite(parts: dict[Node, str], names: Collection[str]) -> str:
    first, *others = dict.fromkeys(names)
    if others:
        parts.update({node: first for node, name in parts.items() if name in others})
    return first


def _branch(name: str, encoder: str) -> str | None:
    """The outermost module around a parameter that is not also around the encoder."""
    return next((path for path in prefixes(name) if not is_within(encoder, path)), None)


def _is_media(node: Node) -> bool:
    return value(node).is_floating_point() or value(node).dtype == torch.uint8


def _carried_inputs(index: Node) -> set[Node]:
    """The batch tensors whose values reach `index` as they are."""

    def carries(node: Node) -> bool:
        if node.op != "call_function" or not torch.is_tensor(value(node)):
            return False
        if value(node).dtype == torch.bool or value(node).is_floating_point():
            return False
        return is_view(node) or kernel_name(node) in _CARRIERS

    found = ancestors([index], carries)
    return {node for node in found if is_source(node, "batch") and not _is_media(node)}


def _token_embedding(forward: Iterable[Node], encoders: Collection[str]) -> Node | None:
    """The largest table that the batch indexes directly, if possible outside the `encoders`."""

    def merit(node: Node) -> tuple[bool, int]:
        is_outside = not any(is_within(origin(node).module, path) for path in encoders)
        return is_outside, shape(node.args[0])[0]

    lookups = [
        node
        for node in forward
        if calls(node, aten.embedding.default) and _carried_inputs(arguments(node)[1])
    ]
    return max(lookups, key=merit, default=None)


def _text_inputs(forward: Iterable[Node], embedding: Node | None) -> set[Node]:
    if embedding is None:
        return set()
    losses = [node for node in forward if calls(node, aten.nll_loss_forward.default)]
    return set().union(*(_carried_inputs(arguments(node)[1]) for node in (embedding, *losses)))
