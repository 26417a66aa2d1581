"""Runs the passes: once on each template, and once on the record around them."""

import functools
import importlib.util
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
import torch
from cachetools import LRUCache
from torch.fx import Graph, Node

from optimus_fx.capture.packing.rows import Packing
from optimus_fx.capture.template import Joint
from optimus_fx.capture.trace import LayerCall, layer_call
from optimus_fx.clock import is_reproducible
from optimus_fx.compiler.analysis import TracedMicrobatch
from optimus_fx.cost.hardware import Cluster
from optimus_fx.errors import PlanError
from optimus_fx.ir.graphs import (
    Site,
    Source,
    arguments,
    calls,
    is_layer,
    layer_backward,
    layer_forward,
    operations,
    origin,
    result,
    shape,
    site,
    source,
)
from optimus_fx.ir.grid import LLM, Grid
from optimus_fx.ir.sizes import Size, Sizes, evaluate, evaluator, index_of, quotient
from optimus_fx.partitioner.layout import Layout, Part, Placement
from optimus_fx.partitioner.partition import locate
from optimus_fx.passes.accumulate import accumulate_in_place
from optimus_fx.passes.calls import Body, Call, Lowered, Scope, Value, connect
from optimus_fx.passes.chunks import finish_chunks
from optimus_fx.passes.experts import route_tokens
from optimus_fx.passes.features import keep_features, take_features
from optimus_fx.passes.lowering.choices import KernelChoices
from optimus_fx.passes.multiples import Multiples, graph_in_shares, in_shares, shares
from optimus_fx.passes.patches import multiply_patches
from optimus_fx.passes.place import place
from optimus_fx.passes.recompute import recompute
from optimus_fx.passes.segment import cut_segments
from optimus_fx.passes.shard import shard, token_dimension
from optimus_fx.passes.simplify import simplify
from optimus_fx.plan import Plan
from optimus_fx.planner.ranking import request_of
from optimus_fx.schedule.search import Request

_ENCODER = "encoder"  # a template's graph is the same in any of them
_MOST_BODIES = 32  # of one template
_USUAL_TP = 8
# Each chunk of a head reads the weight and writes its gradient, which these many rows make up for.
_CPU_CHUNK_ROWS, GPU_CHUNK_ROWS = 64, 512


class Target(NamedTuple):
    """What to compile for. With `choices`, a Triton kernel is used only where it won its trial."""

    plan: Plan
    device: torch.device
    cluster: Cluster
    choices: KernelChoices | None = None
    is_frugal: bool = False  # as the plan was, before the planner filled it in

    @property
    def request(self) -> Request:
        return request_of(self.plan, self.cluster.memory)


class _Variant(NamedTuple):
    """The layout settings that a layer's passes depend on. Its stage is not among them."""

    part: str
    tp: int
    recompute: str
    sequence_parallel: bool
    stream: int | None  # the dimension along which its first input and result are scattered
    weights: tuple[tuple[str, Placement], ...]  # by their places among the template's inputs


def lowering_key(traced: TracedMicrobatch, layout: Layout) -> object:
    """Microbatches with equal keys can share the result of `lower`."""
    return traced.analysis, traced.cached, multiples(traced, layout)


def lower(traced: TracedMicrobatch, layout: Layout, target: Target) -> Lowered:
    """Places the record on stages, and runs the passes on it and on its templates."""
    analysis, divided = traced.analysis, multiples(traced, layout)
    graph = place(analysis.trace.graph, locate(layout, analysis.flow, analysis.part_of))
    for part, frozen in analysis.frozen.items() if target.plan.encoder_cache else ():
        positions = [analysis.flow.position[node] for node in frozen.features]
        (take_features if part in traced.cached else keep_features)(graph, part, positions)
    graph, sizes = graph_in_shares(graph, divided), shares(traced.sizes, divided)
    streams = {
        node: dim
        for node in filter(is_layer, operations(graph))
        if (dim := _stream(node, layout, divided)) is not None
    }
    body = _run_passes(graph, layout, streams, target, sizes)
    return _with_layers(body, layout, streams, divided, target, sizes)


def _run_passes(
    graph: Graph, layout: Layout, streams: Mapping[Node, int], target: Target, sizes: Sizes
) -> Body:
    """`sizes` are used only for trials of Triton kernels."""
    finish_chunks(graph)
    shard(graph, layout, streams)
    accumulate_in_place(graph, target.device.type == "cuda")
    if target.plan.kernels == "triton" or target.choices:
        # Triton has no wheels on some systems.
        from optimus_fx.passes.lowering.lower import lower_to_triton

        choices = target.choices
        objection = functools.partial(choices.objection, sizes=sizes) if choices else None
        lower_to_triton(graph, target.device, objection)
    multiply_patches(graph)
    simplify(graph)
    route_tokens(graph, layout)
    recompute(graph, layout.recompute)
    return Body(graph, cut_segments(graph, layout))


def multiples(traced: TracedMicrobatch, layout: Layout) -> Multiples:
    """Returns the varying sizes that sequence parallelism divides, with their divisors."""
    divisor_of: dict[sympy.Symbol, int] = {}
    computed = set()  # a layer's input has these sizes only by a guard, so it cannot be divided
    for node in traced.analysis.trace.layers if layout.sequence_parallel else ():
        call, tp = layer_call(node), layout.parts[traced.analysis.part_of[node]].grid.tp
        shapes = _stream_shapes(call.joint) if call.template.results and tp > 1 else ()
        for sizes in ([_in_record(call, size) for size in own] for own in shapes if own):
            dim = token_dimension([evaluate(size, traced.sizes) for size in sizes], tp)
            if dim is not None and isinstance(sizes[dim], sympy.Symbol):
                divisor_of[sizes[dim]] = math.lcm(tp, divisor_of.get(sizes[dim], 1))
        if shapes and shapes[0]:
            pairs = zip(shapes[0], shape(arguments(node)[1]), strict=True)
            uneven = ((_in_record(call, x), own) for x, own in pairs if quotient(own, tp) is None)
            computed |= {size for size, own in uneven if size != own}
    return tuple(item for item in divisor_of.items() if item[0] not in computed)


def _stream(layer: Node, layout: Layout, divided: Multiples) -> int | None:
    """Returns the dimension along which a layer's first input and result are scattered."""
    call, tp = layer_call(layer), layout.parts[site(layer).part].grid.tp
    if not layout.sequence_parallel or tp == 1 or not call.template.results:
        return None
    first, last = _stream_shapes(call.joint)
    if first is None or (first != last and call.template.base is None):
        return None

    dims = {
        token_dimension([in_shares(_in_record(call, x), divided) for x in sizes], tp)
        for sizes in (first, last)
    }
    return dims.pop() if len(dims) == 1 and len(first) == len(last) else None


def _in_record(call: LayerCall, size: Size) -> Size:
    """A template can divide only a number or a plain symbol, so any other size counts as 1."""
    if isinstance(size, sympy.Symbol):
        return call.sizes[index_of(size)]
    return size if type(size) is int else 1


def _stream_shapes(joint: Joint) -> tuple[Any, tuple[Size, ...]]:
    """Returns the shapes of the first input and result. A packed layer may give fewer tokens."""
    inputs = joint.graph.find_nodes(op="placeholder")
    first = next((shape(x) for x in inputs if source(x) == Source("activation", "0")), None)
    return first, joint.template.results[0].shape


def _with_layers(
    body: Body,
    layout: Layout,
    streams: Mapping[Node, int],
    divided: Multiples,
    target: Target,
    sizes: Sizes,
) -> Lowered:
    """Replaces each layer's forward and backward nodes with its template's segments."""
    record, scopes, segment_calls = Scope(body, 0), {}, []
    bindings: dict[tuple[Size, ...], int] = {}
    for segment in body.segments:
        node = segment.nodes[0]
        if not is_layer(node):
            segment_calls.append(Call(segment, record, segment.site))
            continue
        call, is_forward = layer_call(node), calls(node, layer_forward)
        if is_forward:
            variant = _variant(node, layout, streams.get(node))
            bound = shares(
                [in_shares(size, divided) for size in call.sizes], _scattered(call.joint, variant)
            )
            now = tuple(evaluate(size, sizes) for size in bound)
            template = _lower_template(call.joint, variant, target, now)
            binding = bindings.setdefault(bound, len(bindings) + 1)
            where = 1 + node.meta["draw"], origin(node).module, call.template.is_divided
            scopes[call] = Scope(template, binding, *where)
        scope = scopes[call]
        connect(record, scope, node)
        segment_calls += [
            Call(inner, scope, site(node))
            for inner in scope.body.segments
            if (inner.phase == "F") == is_forward
        ]
    evaluators = list(map(evaluator, bindings))

    def bind(sizes: Sizes) -> list[Sizes]:
        sizes = shares(sizes, divided) if divided else sizes
        return [(*own, 0) for own in (sizes, *(of_binding(sizes) for of_binding in evaluators))]

    loss = record.resolve(result(body.graph))
    assert isinstance(loss, Value)
    return Lowered(segment_calls, loss, bind)


def _variant(forward: Node, layout: Layout, stream: int | None) -> _Variant:
    call, part = layer_call(forward), site(forward).part
    weights = dict(enumerate(arguments(forward)[1:]))
    # A layer may give a weight a gradient without reading its values.
    for backward in (user for token in forward.users for user in token.users):
        if calls(backward, layer_backward) and layer_call(backward) is call:
            totals = arguments(backward)[2 + len(call.graded) :]
            weights |= {index: totals[index] for index in call.joint.summed}
    placements = tuple(
        (str(index), replace(layout.parameters[source(node).name], homes=frozenset()))
        for index, node in weights.items()
        if node is not None and index in call.template.weights
    )
    return _Variant(
        part=LLM if part == LLM else _ENCODER,
        tp=layout.parts[part].grid.tp,
        recompute="full" if origin(forward).checkpoint else layout.recompute,
        sequence_parallel=layout.sequence_parallel,
        stream=stream,
        weights=placements,
    )


def _scattered(joint: Joint, variant: _Variant) -> Multiples:
    """Returns the template's scattered sizes that vary, with their divisor."""
    sizes = [] if variant.stream is None else [x[variant.stream] for x in _stream_shapes(joint)]
    return tuple({size: variant.tp for size in sizes if isinstance(size, sympy.Symbol)}.items())


def _lower_template(joint: Joint, variant: _Variant, target: Target, sizes: Sizes) -> Body:
    """The passes run once for all layers of a `variant`, in any model of this process."""
    key = variant, target.plan.kernels, target.device, target.choices and target.choices.version
    bodies = joint.derived.setdefault(Body, LRUCache(_MOST_BODIES))
    if key not in bodies:
        grid = Grid(tp=variant.tp)
        layout = Layout(
            world_size=variant.tp,
            llm=grid,
            recompute=variant.recompute,
            sequence_parallel=variant.sequence_parallel,
            parts={variant.part: Part(grid, {})},
            parameters=dict(variant.weights),
        )
        graph = graph_in_shares(_placed(joint, variant.part), _scattered(joint, variant))
        streams = {} if variant.stream is None else {graph.output_node(): variant.stream}
        bodies[key] = _run_passes(graph, layout, streams, target, sizes)
    return bodies[key]


def _placed(joint: Joint, part: str) -> Graph:
    sites = {
        node: Site(part, 0, origin(node).backward, "layer") for node in operations(joint.graph)
    }
    graph = place(joint.graph, sites)
    graph.output_node().meta["site"] = Site(part, 0, False, "layer")
    return graph


def packing_of(plan: Plan, device: torch.device) -> Packing:
    """Sequence parallelism needs lengths that TP divides, perhaps before its degree is chosen."""
    multiple = (plan.llm.tp if plan.llm else _USUAL_TP) if plan.sequence_parallel else 1
    chunk_rows = GPU_CHUNK_ROWS if device.type == "cuda" else _CPU_CHUNK_ROWS
    ranks = plan.llm.cp if plan.llm else 1
    return Packing(multiple, chunk_rows, plan.encoder_cache is not None, ranks)


def check_triton(plan: Plan) -> None:
    if plan.kernels == "triton" and not _has_triton():
        raise PlanError("Plan.kernels='triton' needs the triton package. Use kernels='aten'.")


def tries_kernels(plan: Plan, device: torch.device) -> bool:
    return (
        plan.kernels == "auto" and device.type == "cuda" and _has_triton() and not is_reproducible()
    )


def uses_inductor(plan: Plan, device: torch.device) -> bool:
    return device.type == "cuda" and _has_triton() if plan.inductor is None else plan.inductor


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
