"""Presents a traced model to the planner."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cachetools import LRUCache
from torch.fx import Node

from optimus_fx.compiler.analysis import Analysis, TracedMicrobatch
from optimus_fx.compiler.costing import Costing
from optimus_fx.compiler.keeping import kept_within, pinned, spare_bytes
from optimus_fx.compiler.lowering import Target, lower, lowering_key
from optimus_fx.compiler.workload import OPTIMIZER_COPIES, work_of
from optimus_fx.cost.hardware import Links
from optimus_fx.cost.model import CostModel
from optimus_fx.errors import PlanError
from optimus_fx.ir.grid import LLM, Grid
from optimus_fx.partitioner.layout import Layout, Part
from optimus_fx.partitioner.partition import extend
from optimus_fx.partitioner.stages import check_stages, layers_of_parts
from optimus_fx.passes.calls import Call, Lowered
from optimus_fx.planner.candidates import Candidate
from optimus_fx.planner.loads import Layers, Load, Sketch
from optimus_fx.planner.ranking import TOO_MANY_STAGES, UNEVEN_HEADS, Infeasible
from optimus_fx.schedule.search import cautious_cost, schedule
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.work import Operation, Work

# More chunks make ranks wait for each other more often, so they feel each other's jitter. Twice as
# many have to buy this share of the step's time.
_CHUNK_WEIGHT = 0.02
_MOST_LOWERED = 24


class ModelSubject:
    """Lowers and costs a model under each candidate, which extends `layout`. Every replica takes
    the same `microbatches`. Measured `links` replace those of the target's cluster."""

    def __init__(
        self,
        layout: Layout,
        microbatches: Sequence[TracedMicrobatch],
        target: Target,
        costs: CostModel,
        links: Links | None = None,
    ) -> None:
        # The trace that uses the most of the model decides the stage cuts.
        firsts = {traced.analysis: traced for traced in reversed(microbatches)}
        in_order = dict.fromkeys(traced.analysis for traced in microbatches)
        self.analyses = sorted(in_order, key=lambda analysis: -len(analysis.part_of))
        self.largest = firsts[self.analyses[0]]
        self.layers = layers_of_parts(self.analyses[0].flow, self.analyses[0].part_of)
        self._layout, self._microbatches, self._costs = layout, microbatches, costs
        self._target, self._costing = target._replace(choices=None), Costing(costs)
        self._links = functools.cache(lambda llm: links or target.cluster.hardware(llm).links)
        self._kernels = functools.cache(lambda analysis: firsts[analysis].kernels())
        self._kernel_seconds = functools.cache(costs.kernel_seconds)  # like layers share kernels
        self._layouts: dict[object, Layout] = {}
        self._lowered: LRUCache[object, Lowered] = LRUCache(_MOST_LOWERED)
        self._settled: dict[Candidate, Layout] = {}
        self._totals: dict[object, Layers | PlanError] = {}

    def step_of(self, candidate: Candidate) -> Sequence[TracedMicrobatch]:
        return self._microbatches

    def typical_of(self, candidate: Candidate) -> TracedMicrobatch:
        """The microbatch that stands for all in the estimate."""
        return self.largest

    def widths_with(self, part: str, candidate: Candidate) -> dict[str, int]:
        """The TP degree at which each part is lowered when the estimate needs `part`."""
        return {name: grid.tp for name, grid in candidate.grids.items()}

    def batches(self, candidate: Candidate) -> int:
        return self._layout.world_size // candidate.llm.replica_size

    def cost(self, timeline: Timeline) -> float:
        return cautious_cost(timeline) * (1 + _CHUNK_WEIGHT) ** math.log2(timeline.work.llm.chunks)

    def layout_of(self, candidate: Candidate, analyses: Sequence[Analysis] = ()) -> Layout:
        """Returns the candidate's layout. Given `analyses`, it covers only those traces."""
        key = candidate.llm, candidate.encoders, candidate.recompute, *analyses
        if key not in self._layouts:
            layout = self._layout
            if analyses or not layout.parts:
                settings = candidate.llm, candidate.recompute, self._target.plan.sequence_parallel
                layout = Layout(layout.world_size, *settings, self.given_parts(candidate))
            for analysis in analyses or self.analyses:
                seconds = functools.partial(self.node_seconds, analysis)
                layout = extend(layout, analysis.flow, analysis.part_of, candidate.grids, seconds)
            self._layouts[key] = layout
        return self._layouts[key]

    def given_parts(self, candidate: Candidate) -> dict[str, Part]:
        """The parts whose stages are not left to the partitioner."""
        return {}

    def node_seconds(self, analysis: Analysis, node: Node) -> float:
        """The unsharded time of a record's node, by which stages are cut."""
        return sum(map(self._kernel_seconds, self._kernels(analysis).get(node, ())))

    def calibrate(self) -> None:
        kernels = self._kernels(self.analyses[0]).values()
        self._costs.calibrate(itertools.chain.from_iterable(kernels))

    def settled_layout(self, candidate: Candidate) -> Layout:
        """Returns the candidate's layout, with the sharded weights that are to be kept."""
        layout, request = self.layout_of(candidate), self._target.request
        new = layout.streamed.difference(range(len(self._layout.buckets)))
        held = layout.pinned | pinned(layout, (analysis.trace for analysis in self.analyses))
        lean = replace(layout, kept=layout.kept | held, pinned=held) if held else layout
        if new and candidate not in self._settled:
            # With no other bubbles, memory saves more by keeping weights than by running ahead.
            is_alone = layout.llm.replica_size * layout.llm.ep == 1 and request.fill == "full"
            own = replace(request, fill="fine") if is_alone else request
            timeline = schedule(self._work(candidate, lean), own, effort=0)
            spare = spare_bytes(timeline, request.memory_limit, self._target.is_frugal)
            given = lean, new - lean.kept, self._synced(layout), self._links(candidate.llm)
            self._settled[candidate] = replace(lean, kept=lean.kept | kept_within(spare, *given))
        return self._settled.get(candidate, lean)

    def _synced(self, layout: Layout) -> frozenset[int]:
        return layout.buckets_with(self.analyses[0].trace.trainable)

    def work(self, candidate: Candidate) -> Work:
        return self._work(candidate, self.settled_layout(candidate))

    def _work(self, candidate: Candidate, settled: Layout) -> Work:
        microbatches, layout = self.step_of(candidate), self.layout_of(candidate)
        costed = {x: self._costed(x, layout, candidate.llm)[1] for x in dict.fromkeys(microbatches)}
        backward = any(analysis.trace.gradients for analysis in self.analyses)
        given = settled, self._links(candidate.llm), self._synced(layout), backward
        return replace(work_of([costed[x] for x in microbatches], *given), reorders_reductions=True)

    def _costed(
        self, traced: TracedMicrobatch, layout: Layout, llm: Grid
    ) -> tuple[Lowered, tuple[Operation, ...]]:
        self._costs.hardware = replace(self._costs.hardware, links=self._links(llm))
        if (key := (id(layout), lowering_key(traced, layout))) not in self._lowered:
            self._lowered[key] = lower(traced, layout, self._target)
        lowered = self._lowered[key]
        self._costing.measure(self._costing.new_segments([(lowered, traced.sizes)]))
        return lowered, self._costing.operations(lowered, traced.sizes, layout)

    def sketch(self, candidate: Candidate) -> Sketch:
        llm, microbatches = candidate.llm, self.step_of(candidate)
        grids = {name: grid for name, grid in candidate.grids.items() if name in self.layers}
        try:
            for name, grid in grids.items():
                check_stages(name, grid, self.layers[name])
        except PlanError as error:
            raise Infeasible(str(error), TOO_MANY_STAGES) from None
        totals = {name: self._layer_totals(name, candidate) for name in grids}
        return Sketch(
            llm,
            totals.pop(LLM),
            tuple((grids[name], layers) for name, layers in totals.items()),
            len(microbatches),
            self._layout.world_size // llm.size,
            self._links(llm),
            self._target.is_frugal,
        )

    def _layer_totals(self, part: str, candidate: Candidate) -> Layers:
        """One lowering serves all parts, unless some part has too few heads."""
        tp, traced = candidate.grids[part].tp, self.typical_of(candidate)
        key = _totals_key(part, tp, candidate, traced)
        if key not in self._totals:
            for widths in (self.widths_with(part, candidate), {part: tp}):
                try:
                    self._sum_layers(widths, candidate, traced)
                    break
                except PlanError as error:
                    self._totals[key] = error
        if isinstance(totals := self._totals[key], PlanError):
            raise Infeasible(str(totals), UNEVEN_HEADS)
        return totals

    def _sum_layers(
        self, widths: Mapping[str, int], candidate: Candidate, traced: TracedMicrobatch
    ) -> None:
        """Lowers the model with these TP degrees and a single stage, and sums it layer by layer."""
        grids = {name: Grid(tp=widths.get(name, 1)) for name in candidate.grids}
        llm = replace(grids.pop(LLM), ep=candidate.llm.ep, cp=candidate.llm.cp)
        flat = Candidate(llm, tuple(grids.items()), candidate.recompute)
        replicas = self._layout.world_size // candidate.llm.size
        layout = self.layout_of(flat, [traced.analysis])
        lowered, operations = self._costed(traced, layout, candidate.llm)
        for part, paths in self.layers.items():
            loads: list[Load] = []
            for indices in _by_layer(part, paths, lowered.calls, operations):
                is_skipped = loads and not indices  # then it is taken to be like the one before
                loads.append(
                    loads[-1]
                    if is_skipped
                    else _load(indices, operations, layout, traced, replicas)
                )
            key = _totals_key(part, widths.get(part, 1), candidate, traced)
            self._totals[key] = Layers(loads)


class Subjects:
    """One subject for each degree of CP, since that changes the record itself."""

    def __init__(self, make: Callable[[int], ModelSubject]) -> None:
        self.at = functools.cache(make)

    def sketch(self, candidate: Candidate) -> Sketch:
        return self.at(candidate.llm.cp).sketch(candidate)

    def work(self, candidate: Candidate) -> Work:
        return self.at(candidate.llm.cp).work(candidate)

    def batches(self, candidate: Candidate) -> int:
        return self.at(candidate.llm.cp).batches(candidate)

    def cost(self, timeline: Timeline) -> float:
        return self.at(timeline.work.llm.cp).cost(timeline)


def _totals_key(part: str, tp: int, candidate: Candidate, traced: TracedMicrobatch) -> object:
    """With EP, the links and the number of an expert's holders depend on the replica's size."""
    experts = part == LLM and candidate.llm.ep > 1 and (candidate.llm.ep, candidate.llm.size)
    return part, tp, candidate.recompute, traced.sizes, experts


def _by_layer(
    part: str, paths: list[str], calls: Sequence[Call], operations: Sequence[Operation]
) -> list[list[int]]:
    """The indices of each layer's operations. What lies outside the layers joins a neighbour."""
    index_of = {path: index for index, path in enumerate(paths)}
    current = {False: 0, True: max(len(paths) - 1, 0)}
    indices = defaultdict(list)
    for index, (call, operation) in enumerate(zip(calls, operations, strict=True)):
        if operation.part == part:
            backward = operation.phase != "F"
            current[backward] = index_of.get(call.site.layer or "", current[backward])
            indices[current[backward]].append(index)
    return [indices[layer] for layer in range(max(len(paths), 1))]


def _load(
    indices: list[int],
    operations: Sequence[Operation],
    layout: Layout,
    traced: TracedMicrobatch,
    replicas: int,
) -> Load:
    """The estimate takes all `replicas` to hold each weight, so experts' sizes are scaled."""
    selected = [operations[index] for index in indices]
    names = frozenset().union(*(operation.weights for operation in selected))
    held = gathered = reduced = optimized = swept = experts = 0.0
    for name in names:
        _, dtype, master, trains = traced.analysis.trace.weights[name]
        count, ep = math.prod(layout.parameters[name].local_shape), layout.parameters[name].ep
        sent = count * trains * ((replicas - ep) / (replicas - 1) if ep > 1 else 1)
        held += count * (dtype.itemsize + master.itemsize * trains)
        swept += count * (2 * dtype.itemsize + master.itemsize * trains)
        experts += count * (dtype.itemsize + master.itemsize * trains) * (ep > 1)
        gathered += sent * dtype.itemsize
        reduced += sent * master.itemsize
        optimized += ep * count * master.itemsize * (OPTIMIZER_COPIES * trains + (master != dtype))
    forward = {index for index in indices if operations[index].phase == "F"}
    later = (op for op in operations[max(forward, default=0) + 1 :] if op.phase == "F")
    taken = (sum(x.nbytes for x in op.inputs if x.producer in forward) for op in later)
    return Load.of(
        zip(indices, selected, strict=True),
        output=next(filter(None, taken), 0),
        gathered=gathered,
        reduced=reduced,
        resident=held,
        optimizer=optimized,
        swept=swept,
        experts=experts,
    )
