"""Cuts a sharded graph into segments: the small graphs that the scheduler moves around."""

import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import has_side_effect, map_aggregate, map_arg

from optimus_fx.capture.strides import restore_layouts, restorers
from optimus_fx.cost.kernels import LEFT_OPERAND, flops
from optimus_fx.ir.graphs import (
    Site,
    Source,
    add_source,
    aten,
    calls,
    is_accumulation,
    is_layer,
    is_module_call,
    is_random,
    is_triton,
    is_view,
    kernel_name,
    operations,
    site,
    source,
    symbolic_arguments,
    value,
)
from optimus_fx.ir.grid import LLM, Collective, Phase
from optimus_fx.ir.sizes import blank, evaluator, is_symbolic
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes.bindings import bind
from optimus_fx.passes.chunks import AT_ONCE
from optimus_fx.passes.communication import COLLECTIVES
from optimus_fx.passes.conversions import TP_RANK
from optimus_fx.passes.fuse import fuse
from optimus_fx.passes.reuse import overwritable, overwrite
from optimus_fx.torch_private import mark_impure

SEED = Source("scalar", "seed")
SIZES = Source("scalar", "sizes")
_RESHAPES = aten.reshape.default, aten.permute.default
_MODULES: weakref.WeakValueDictionary[object, GraphModule] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive nodes of one stage and phase, or a single collective."""

    phase: Phase
    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    derived: dict[object, Any] = field(default_factory=dict, repr=False)  # its modules and slices

    @property
    def site(self) -> Site:
        return site(self.nodes[-1])

    @property
    def collective(self) -> Collective | None:
        return COLLECTIVES.get(self.nodes[0].target)

    @functools.cached_property
    def has_triton_product(self) -> bool:
        return any(is_triton(node) and kernel_name(node) in LEFT_OPERAND for node in self.nodes)

    @functools.cached_property
    def code(self) -> str:
        """A text that is equal for segments that can share a module, as in identical layers."""
        index = {node: f"%{count}" for count, node in enumerate((*self.inputs, *self.nodes))}
        lines = [
            (node.target, map_arg((node.args, node.kwargs), index.__getitem__), _stream(node))
            for node in self.nodes
        ]
        notes = list(map(restorers, self.nodes))
        outputs = [index[node] for node in self.outputs]
        return repr((len(self.inputs), lines, notes, outputs, self._overwritable))

    @functools.cached_property
    def _overwritable(self) -> list[int | None]:
        return overwritable(self.nodes)

    def module(self, device: torch.device, inductor: bool) -> GraphModule:
        key = self.code, device, inductor
        if key not in self.derived:
            self.derived[key] = _MODULES[key] = _MODULES.get(key) or self._new_module(*key[1:])
        return self.derived[key]

    def _new_module(self, device: torch.device, inductor: bool) -> GraphModule:
        graph = Graph()
        copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(self.inputs)}
        for node, placeholder in copies.items():
            placeholder.meta["val"] = value(node)
        scalars = {source(n): copies[n] for n in self.inputs if n.op == "placeholder"}
        for node, place in zip(self.nodes, self._overwritable, strict=True):
            if (stream := _stream(node)) is not None:
                position, is_sharded = stream
                tp_rank = scalars[TP_RANK] if is_sharded else 0
                graph.call_function(reseed, (device, scalars[SEED], position, tp_rank))
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if place is not None and not inductor:
                overwrite(copies[node], place)
        graph.output(tuple(copies[node] for node in self.outputs))
        restore_layouts(graph)
        if SIZES in scalars:
            _compute_sizes(graph, scalars[SIZES])
        root = torch.nn.Module()
        if inductor:
            root = fuse(GraphModule(root, graph))
            graph = root.graph
        bind(graph)
        module = GraphModule(root, graph, "Segment")
        mark_impure(module)
        return module


def _compute_sizes(graph: Graph, sizes: Node) -> None:
    """Inserts one call, at the top, that computes every symbolic size of the kernels."""
    nodes = [node for node in operations(graph) if symbolic_arguments(node)]
    needed = list(dict.fromkeys(size for node in nodes for size in symbolic_arguments(node)))
    with graph.inserting_before(operations(graph)[0]):
        values = graph.call_function(evaluator(needed), (sizes,))
        each = {x: graph.call_function(operator.getitem, (values, i)) for i, x in enumerate(needed)}
    for size, node in each.items():
        node.meta["val"] = size
    for node in nodes:
        node.args, node.kwargs = map_aggregate(
            (node.args, node.kwargs), lambda item: each[item] if is_symbolic(item) else item
        )


@has_side_effect
def reseed(device: torch.device, *stream: int) -> None:
    """Seeds one random kernel, so that neither the schedule nor the rank changes an unsharded
    tensor's dropout mask. A shard's seed includes its rank."""
    generator = torch.default_generator
    if device.type == "cuda":
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
    generator.manual_seed(hash(stream) % 2**63)


def cut_segments(graph: Graph, layout: Layout) -> tuple[Segment, ...]:
    """Producers come first. The LLM is cut at collectives, or else between layers. Encoders and
    weight gradients, which fill bubbles, are also cut after each heavy kernel.

    A layer call is a segment by itself, whose place its template's segments will take.
    """
    deferrable = _weight_gradient_nodes(graph)
    passes = defaultdict(list)
    for node in operations(graph):
        if not calls(node, operator.getitem) or not is_layer(node.args[0]):
            passes[_order(site(node))].append(node)
    segments = []
    for _, nodes in sorted(passes.items()):
        by_layer = layout.parts[site(nodes[0]).part].grid.tp == 1
        for run in _runs(nodes, deferrable, by_layer):
            phase: Phase = "W" if run[0] in deferrable else "B" if site(run[0]).backward else "F"
            fills = phase == "W" or site(run[0]).part != LLM
            segments += [
                segment_of(phase, piece) for piece in (kernel_runs(run) if fills else [run])
            ]
    return tuple(segments)


def _order(at: Site) -> tuple[bool, bool, str, int]:
    if at.backward:
        return True, at.part != LLM, at.part, -at.stage
    return False, at.part == LLM, at.part, at.stage


def _weight_gradient_nodes(graph: Graph) -> set[Node]:
    """Finds the backward nodes that feed only one parameter's gradient, and so can be deferred."""
    serves: dict[Node, Node] = {}
    for node in reversed(operations(graph)):
        if not site(node).backward or calls(node, *COLLECTIVES) or is_module_call(node):
            continue
        if AT_ONCE in node.meta:
            continue
        if is_accumulation(node):
            serves[node] = node.all_input_nodes[0]
        elif all(user in serves and site(user).home == site(node).home for user in node.users):
            totals = {serves[user] for user in node.users}
            serves.update({node: totals.pop()} if len(totals) == 1 else {})
    return {node for node in serves if not calls(node, operator.getitem) or node.args[0] in serves}


def _runs(nodes: list[Node], deferrable: set[Node], by_layer: bool) -> Iterator[list[Node]]:
    """Groups nodes. Weight gradients follow the next all-reduce to overlap it, as in Megatron."""
    current: list[Node] = []
    deferred: list[Node] = []
    for node in nodes:
        if node in deferrable:
            deferred.append(node)
            continue
        if is_layer(node):
            yield from filter(None, (current, deferred, [node]))
            current, deferred = [], []
            continue
        is_collective = calls(node, *COLLECTIVES)
        is_new_layer = (
            by_layer and current and site(node).layer not in (None, site(current[-1]).layer)
        )
        if is_collective or is_new_layer:
            # Views at the end wait for the kernel that reads them, and so cost no segment.
            kernels = len(deferred)
            while kernels and calls(deferred[kernels - 1], *_RESHAPES):
                kernels -= 1
            yield from filter(None, (current, [node] if is_collective else [], deferred[:kernels]))
            current, deferred = [], deferred[kernels:]
        if not is_collective:
            current.append(node)
    yield from filter(None, (current, deferred))


def kernel_runs(nodes: list[Node]) -> list[list[Node]]:
    """Splits the nodes into pieces of one heavy kernel and the light kernels before it."""
    pieces: list[list[Node]] = [[]]
    is_full = False
    for node in nodes:
        if is_full and not calls(node, operator.getitem) and not _only_views(node, pieces[-1]):
            pieces.append([])
            is_full = False
        pieces[-1].append(node)
        is_full = is_full or bool(flops(node))
    return pieces


def _only_views(node: Node, piece: list[Node]) -> bool:
    return is_view(node) and node.all_input_nodes[0] in piece


def _stream(node: Node) -> tuple[int, bool] | None:
    if is_random(node.target, node.args, node.kwargs):
        return node.meta.get("draw", 0), node.meta["sharded"]
    return None


def segment_of(phase: Phase, nodes: Sequence[Node]) -> Segment:
    members = set(nodes)
    inputs = [arg for node in nodes for arg in node.all_input_nodes if arg not in members]
    if any(map(_stream, nodes)):
        inputs += [add_source(nodes[0].graph, s, blank((), torch.int64)) for s in (SEED, TP_RANK)]
    if any(map(symbolic_arguments, nodes)):
        inputs.append(add_source(nodes[0].graph, SIZES, blank((), torch.int64)))
    outputs = [node for node in nodes if not members.issuperset(node.users)]
    return Segment(phase, tuple(nodes), tuple(dict.fromkeys(inputs)), tuple(outputs))
