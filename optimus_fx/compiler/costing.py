"""Turns a lowered microbatch and its real sizes into the operations that the scheduler takes.

Each kernel's FLOPs and bytes are formulas in its graph's sizes. A segment is timed, or estimated,
at the first sizes that a run meets, and the formulas scale that to any others.
"""

import itertools
import weakref
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.fx import Node

from optimus_fx.compiler.analysis import at_sizes
from optimus_fx.cost.hardware import Hardware, Slicing
from optimus_fx.cost.kernels import demands, flops, nbytes, traffic
from optimus_fx.cost.model import CostModel
from optimus_fx.ir.graphs import is_layer, is_triton, is_view, kernel_name, value
from optimus_fx.ir.grid import AXES, LLM
from optimus_fx.ir.sizes import Sizes, evaluator
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes.calls import Body, Call, Lowered, Value
from optimus_fx.passes.footprints import Footprint, footprints, lifetimes, peak
from optimus_fx.passes.segment import Segment
from optimus_fx.passes.slices import Sliced, pieces
from optimus_fx.schedule.work import Input, Operation

_KERNELS_NAMED = 3


class _BodyCosts(NamedTuple):
    """A body's times by formula, and its tensors' bytes, at given sizes."""

    seconds: dict[Segment, float]
    nbytes: dict[Node, int]  # a tuple of results is counted at its `getitem` nodes
    cuts: dict[Segment, tuple[int, int, int]]  # rows, most slices, bytes repeated


class CostSummary(NamedTuple):
    """The seconds of a microbatch's record and templates, and each tensor's bytes."""

    seconds: list[float]
    nbytes: list[int]


class _Formulas:
    def __init__(self, body: Body) -> None:
        self.segments = [segment for segment in body.segments if not is_layer(segment.nodes[0])]
        self.lifetimes = {segment: lifetimes(segment) for segment in self.segments}
        self._nodes = [node for node in body.graph.nodes if node.op != "output"]
        self._kernels = [[n for n in s.nodes if not is_view(n)] for s in self.segments]
        kernels = [node for group in self._kernels for node in group]
        self._work = evaluator([number for node in kernels for number in demands(node)])
        self._nbytes = evaluator(
            [0 if isinstance(value(n), tuple | list) else nbytes(value(n)) for n in self._nodes]
        )
        # The LLM's own passes fill only the bubbles of collectives, which are short.
        has_collectives = any(segment.collective for segment in self.segments)
        cuts = {
            segment: [x.work for x in pieces(segment) if isinstance(x.work, Sliced)]
            for segment in self.segments
            if has_collectives or segment.site.part != LLM or segment.phase == "W"
        }
        self._cuts = {
            segment: evaluator(
                [
                    sum(cut.rows for cut in own),
                    sum(cut.most_slices for cut in own),
                    sum(cut.repeated_bytes for cut in own) / len(own),
                ]
            )
            for segment, own in cuts.items()
            if own
        }

    def at(self, sizes: Sizes, hardware: Hardware) -> _BodyCosts:
        work, seconds = iter(self._work(sizes)), {}
        for segment, kernels in zip(self.segments, self._kernels, strict=True):
            views = (len(segment.nodes) - len(kernels)) * hardware.view_seconds
            seconds[segment] = views + sum(
                hardware.kernel_seconds(*itertools.islice(work, 4)) for _ in kernels
            )
        sized = dict(zip(self._nodes, self._nbytes(sizes), strict=True))
        return _BodyCosts(seconds, sized, {s: cut(sizes) for s, cut in self._cuts.items()})


def _formulas(body: Body) -> _Formulas:
    if _Formulas not in body.derived:
        body.derived[_Formulas] = _Formulas(body)
    return body.derived[_Formulas]


class _Reference(NamedTuple):
    """A segment at the sizes at which it is timed."""

    signature: int  # equal, across processes too, for the same kernels and shapes
    kernels: list[Node]
    by_formula: float
    label: str


class Costing:
    def __init__(self, costs: CostModel) -> None:
        self.costs = costs
        self._references: weakref.WeakKeyDictionary[Body, dict[Segment, _Reference]] = (
            weakref.WeakKeyDictionary()
        )
        self._seen: weakref.WeakSet[Body] = weakref.WeakSet()

    def knows(self, lowered: Lowered) -> bool:
        return all(scope.body in self._seen for scope in lowered.scopes)

    def forget_times(self) -> None:
        """Marks every segment as untimed, after the cost model's times are replaced."""
        self._seen.clear()

    def new_segments(self, microbatches: Iterable[tuple[Lowered, Sizes]]) -> list[_Reference]:
        """Marks new bodies as seen, at these sizes, and returns their segments."""
        new_bodies: set[Body] = set()
        segments: list[_Reference] = []
        for lowered, sizes in microbatches:
            bound = lowered.bind(sizes)
            for body, binding in ((scope.body, scope.binding) for scope in lowered.scopes):
                if body not in self._references:
                    self._references[body] = self._references_of(body, bound[binding])
                if body not in self._seen:
                    new_bodies.add(body)
                    segments += self._references[body].values()
        self._seen |= new_bodies
        return segments

    def _references_of(self, body: Body, sizes: Sizes) -> dict[Segment, _Reference]:
        fixed, formulas = at_sizes(body.graph, sizes), _formulas(body)
        seconds, references = formulas.at(sizes, self.costs.hardware).seconds, {}
        for segment in formulas.segments:
            kernels = [fixed[node] for node in segment.nodes]
            values = (value(x) for node in kernels for x in (*node.all_input_nodes, node))
            kinds = [(x.shape, x.dtype) for x in values if torch.is_tensor(x)]
            signature = zlib.crc32(repr((list(map(kernel_name, kernels)), kinds)).encode())
            references[segment] = _Reference(signature, kernels, seconds[segment], _label(kernels))
        return references

    def measure(self, segments: Sequence[_Reference]) -> dict[int, float]:
        """Times the result of `new_segments`. Returns seconds by signature."""
        known = self.costs.timings.segments
        self.costs.calibrate(n for x in segments if x.signature not in known for n in x.kernels)
        return {x.signature: self.costs.segment_seconds(x.signature, x.kernels) for x in segments}

    def signatures(self, lowered: Lowered) -> list[int]:
        return [self._references[call.scope.body][call.segment].signature for call in lowered.calls]

    def _body_costs(self, lowered: Lowered, sizes: Sizes) -> dict[tuple[Body, int], _BodyCosts]:
        bound = lowered.bind(sizes)
        uses = dict.fromkeys((scope.body, scope.binding) for scope in lowered.scopes)
        return {(body, at): _formulas(body).at(bound[at], self.costs.hardware) for body, at in uses}

    def summary(self, lowered: Lowered, sizes: Sizes) -> CostSummary:
        costs = self._body_costs(lowered, sizes)
        uses = Counter((scope.body, scope.binding) for scope in lowered.scopes)
        seconds = [count * sum(costs[key].seconds.values()) for key, count in uses.items()]
        return CostSummary(seconds, [size for x in costs.values() for size in x.nbytes.values()])

    def operations(self, lowered: Lowered, sizes: Sizes, layout: Layout) -> tuple[Operation, ...]:
        costs = self._body_costs(lowered, sizes)
        of_scope = {scope: costs[scope.body, scope.binding] for scope in lowered.scopes}
        timed: dict[tuple[Segment, int], tuple[float, int, Slicing, str]] = {}

        def size(tensor: Value) -> int:
            return of_scope[tensor.scope].nbytes[tensor.node]

        operations = []
        for call, (inputs, weights, gradients, (gained, freed)) in zip(
            lowered.calls, _outlines(lowered), strict=True
        ):
            segment, scope, site = call
            if (segment, scope.binding) not in timed:
                timed[segment, scope.binding] = self._timed(call, of_scope[scope], layout)
            seconds, scratch, slicing, label = timed[segment, scope.binding]
            gain = sum(map(size, gained))
            operations.append(
                Operation(
                    site.part,
                    site.stage,
                    segment.phase,
                    seconds,
                    inputs=tuple([Input(at, name, size(x)) for at, name, x in inputs]),
                    is_collective=segment.collective is not None,
                    weights=weights,
                    gradients=gradients,
                    kept=gain - sum(map(size, freed)),
                    scratch=max(gain, scratch),
                    slicing=slicing,
                    label=label,
                    collective=segment.collective or "all-reduce",
                )
            )
        return tuple(operations)

    def _timed(
        self, call: Call, costs: _BodyCosts, layout: Layout
    ) -> tuple[float, int, Slicing, str]:
        segment, hardware = call.segment, self.costs.hardware
        reference, slicing = self._references[call.scope.body][segment], Slicing()
        axis, llm = AXES.get(segment.collective or ""), layout.llm
        if axis == "EP":
            link = hardware.links.expert or hardware.links.data
            seconds = link.gather_seconds(costs.nbytes[segment.nodes[0]], llm.ep)
        elif axis:
            link, ranks = hardware.links.tensor, layout.parts[call.site.part].grid.tp
            if axis == "CP":
                link, ranks = hardware.links.within(llm.tp * llm.cp), llm.cp
            whole = max(costs.nbytes[node] for node in (*segment.inputs, *segment.nodes))
            is_sum = segment.collective == "all-reduce"
            seconds = (link.all_reduce_seconds if is_sum else link.gather_seconds)(whole, ranks)
        else:
            known = self.costs.segment_seconds(reference.signature, reference.kernels)
            seconds = known * (costs.seconds[segment] / (reference.by_formula or 1))
        if segment in costs.cuts:
            rows, most, repeated = costs.cuts[segment]
            slicing = hardware.slicing(seconds, rows, repeated)
            units = max(min(slicing.units, most), 1)
            uncut = (x.units(units) for x in pieces(segment) if not isinstance(x.work, Sliced))
            slicing = replace(slicing, units=units, uncut=tuple(uncut))
        scratch = peak(_formulas(call.scope.body).lifetimes[segment], costs.nbytes)
        return seconds, scratch, slicing, reference.label


class _Outline(NamedTuple):
    """The fields of a call's `Operation` that do not depend on sizes."""

    inputs: list[tuple[int, str, Value]]  # each one's producer, name and value
    weights: frozenset[str]
    gradients: frozenset[str]
    footprint: Footprint


def _outlines(lowered: Lowered) -> list[_Outline]:
    if _Outline not in lowered.derived:
        producers = {
            Value(call.scope, node): index
            for index, call in enumerate(lowered.calls)
            for node in call.segment.outputs
        }
        outlines = []
        for call, footprint in zip(lowered.calls, footprints(lowered.calls), strict=True):
            taken = dict.fromkeys(map(call.scope.resolve, call.segment.inputs))
            inputs = [(producers[x], x.name, x) for x in taken if isinstance(x, Value)]
            weights, gradients = call.reads("parameter"), call.reads("gradient")
            outlines.append(_Outline(inputs, weights, gradients, footprint))
        lowered.derived[_Outline] = outlines
    return lowered.derived[_Outline]


def _label(nodes: Sequence[Node]) -> str:
    """Names a segment's heaviest kernels, and counts the others."""

    def weight(node: Node) -> tuple[float, bool, int]:
        return flops(node), is_triton(node), traffic(node)

    working = sorted(filter(traffic, nodes), key=weight, reverse=True) or nodes
    names = [kernel_name(node).replace("_scaled_dot_product_", "") for node in working]
    shown = list(dict.fromkeys(names))[:_KERNELS_NAMED]
    others = sum(name not in shown for name in names)
    return ", ".join(shown) + (f" +{others}" if others else "")
