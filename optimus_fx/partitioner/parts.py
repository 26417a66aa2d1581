"""Tells encoders from the LLM by dataflow: an encoder depends on media, and not on the text."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch.fx import Graph, Node

from optimus_fx.capture.grouped import GROUPED_MM
from optimus_fx.capture.trace import Trace
from optimus_fx.errors import PlanError
from optimus_fx.ir.graphs import (
    ancestors,
    arguments,
    aten,
    calls,
    is_matmul,
    is_module_call,
    is_source,
    is_view,
    is_within,
    origin,
    prefixes,
    result,
    shape,
    source,
)
from optimus_fx.ir.grid import LLM
from optimus_fx.plan import Plan


class Anchors:
    """What each forward node of a record or a template depends on.

    An *anchored* node depends on both weights and data, and runs at one site. Any other node (a
    mask, a rotary table, a transposed weight) is computed again wherever it is needed.
    """

    def __init__(
        self, graph: Graph, data: Collection[str] = (), encoder_modules: Collection[str] = ()
    ) -> None:
        """`data` are the batch's fields that hold text or media."""
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.embedding: Node | None = None
        self.inputs: dict[Node, frozenset[str]] = {}  # fields of the batch
        self.anchored: dict[Node, None] = {}  # in graph order
        self._data, self._encoder_modules = data, encoder_modules
        self._weights: dict[Node, tuple[str, ...]] = {}
        for node in _forward(graph):
            self._visit(node)

    def weights_behind(self, node: Node) -> tuple[str, ...]:
        """The parameters that a node reads, other than through an anchored node."""
        return self._weights.get(node, ())

    def is_linear(self, node: Node) -> bool:
        if not calls(node, aten.mm.default, aten.addmm.default, GROUPED_MM):
            return False
        features, weight = arguments(node)[-2:]
        is_weight = weight not in self.anchored and bool(self.weights_behind(weight))
        return is_weight and features in self.anchored

    def _visit(self, node: Node) -> None:
        sources = node.all_input_nodes
        fields = node.meta["provenance"].fields if "provenance" in node.meta else ()
        self.inputs[node] = frozenset(fields).union(*(self.inputs[arg] for arg in sources))
        weights = [source(node).name] if is_source(node, "parameter") else []
        for arg in sources:
            weights += () if arg in self.anchored else self._weights[arg]
        self._weights[node] = tuple(dict.fromkeys(weights))
        reads_data = not self.inputs[node].isdisjoint(self._data) or (
            self.inputs[node] and is_matmul(node)
        )
        # A named encoder stays one when it runs on a dummy input that forward makes up.
        reads_data = reads_data or (
            (is_matmul(node) or calls(node, aten.convolution.default))
            and any(is_within(name, path) for name in weights for path in self._encoder_modules)
        )
        is_given = is_source(node, "activation") or is_module_call(node)
        if is_given or (weights and reads_data) or any(arg in self.anchored for arg in sources):
            self.anchored[node] = None


class Dataflow(Anchors):
    """A record's `Anchors`, with the batch's fields divided into text and media."""

    def __init__(self, trace: Trace, plan: Plan) -> None:
        self.trace, forward = trace, _forward(trace.graph)
        embedding = token_embedding(forward, _named_encoders(plan), _carried_fields)
        given = [node.meta["provenance"] for node in forward if "provenance" in node.meta]
        fields = {name for provenance in given for name in provenance.fields}
        self.text = frozenset(text_inputs(forward, embedding, _carried_fields) or fields)
        self.media = trace.media - self.text
        super().__init__(trace.graph, self.text | self.media, plan.encoder_modules or ())
        self.embedding = embedding
        self.anchored.setdefault(result(trace.graph))


def _forward(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op != "output" and not origin(node).backward]


def find_parts(flow: Dataflow, plan: Plan) -> dict[Node, str]:
    """The part of each anchored forward node: `LLM`, or an encoder's module path."""
    parts = _detect(flow) if plan.encoder_modules is None else dict.fromkeys(flow.anchored, LLM)
    for path in _named_encoders(plan):
        _declare(flow, parts, path)
    parts[result(flow.trace.graph)] = LLM
    return parts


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
    for node in filter(flow.inputs.__getitem__, flow.anchored):
        feeders = [arg for arg in node.all_input_nodes if arg in parts]
        names = list(dict.fromkeys(parts[arg] for arg in feeders))
        weights = flow.weights_behind(node)
        media = [flow.inputs[arg] & flow.media for arg in feeders]
        if LLM in names or flow.inputs[node] & flow.text or not flow.inputs[node] & flow.media:
            parts[node] = LLM
        elif not names:
            shared = text_modules | flow.trace.outline.lists
            paths = prefixes(weights[0] if weights else origin(node).module)
            parts[node] = next((path for path in paths if path and path not in shared), LLM)
        elif len(names) > 1 and not frozenset.intersection(*media):
            parts[node] = LLM  # where two encoders' features meet
        elif any(_branch(name, names[0]) in text_modules for name in weights):
            parts[node] = LLM  # a decoder's own projection of the features, as in cross-attention
        else:
            parts[node] = _unite(parts, names)
    # What reads no field of the batch, as a layer on learnt queries, goes with its readers.
    for node in reversed(flow.anchored):
        readers = {parts[user] for user in node.users if user in parts}
        parts.setdefault(node, min(readers - {LLM}, default=LLM))
    return {node: parts[node] for node in flow.anchored}


def _declare(flow: Dataflow, parts: dict[Node, str], path: str) -> None:
    """Makes a module, and all that feeds it, an encoder, unless it is already in one."""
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
    """Merges the encoders with these `names` into the first, and returns its name."""
    first, *others = dict.fromkeys(names)
    if others:
        parts.update({node: first for node, name in parts.items() if name in others})
    return first


def _branch(name: str, encoder: str) -> str | None:
    """The outermost module around a parameter that is not also around the encoder."""
    return next((path for path in prefixes(name) if not is_within(encoder, path)), None)


def _carried_fields(index: Node) -> set[str]:
    provenances = (node.meta.get("provenance") for node in ancestors([index], is_view))
    return {name for provenance in provenances if provenance for name in provenance.carries}


def token_embedding(
    forward: Iterable[Node], encoders: Collection[str], carried: Callable[[Node], set[Any]]
) -> Node | None:
    """Finds the lookup in the largest table that the batch indexes, outside `encoders` if it can.
    `carried` gives the batch's tensors whose values reach an index unchanged."""

    def merit(node: Node) -> tuple[bool, int]:
        is_outside = not any(is_within(origin(node).module, path) for path in encoders)
        return is_outside, shape(node.args[0])[0]

    tables = (node for node in forward if calls(node, aten.embedding.default))
    lookups = [n for n in tables if carried(arguments(n)[1]) and type(shape(n.args[0])[0]) is int]
    return max(lookups, key=merit, default=None)


def text_inputs(
    forward: Iterable[Node], embedding: Node | None, carried: Callable[[Node], set[Any]]
) -> set[Any]:
    """The batch's tensors that index the token embedding, and the labels."""
    if embedding is None:
        return set()
    losses = [node for node in forward if calls(node, aten.nll_loss_forward.default)]
    return set().union(*(carried(arguments(node)[1]) for node in (embedding, *losses)))
