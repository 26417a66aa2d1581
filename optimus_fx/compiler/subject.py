"""A traced model as the planner's subject."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch.fx import Node

from optimus_fx.compiler.analysis import Analysis, Sample
from optimus_fx.compiler.costing import Costing
from optimus_fx.compiler.lowering import Target, lower, multiples
from optimus_fx.compiler.workload import OPTIMIZER_COPIES, work_of
from optimus_fx.cost.hardware import Links
from optimus_fx.cost.model import CostModel
from optimus_fx.errors import PlanError
from optimus_fx.ir.grid import LLM, Grid
from optimus_fx.partitioner.layout import Layout
from optimus_fx.partitioner.partition import extend
from optimus_fx.partitioner.stages import check_stages, layers_of_parts
from optimus_fx.passes.calls import Call, Lowered
from optimus_fx.plan import Plan
from optimus_fx.planner.candidates import Candidate
from optimus_fx.planner.loads import Layers, Load, Sketch
from optimus_fx.planner.ranking import TOO_MANY_STAGES, UNEVEN_HEADS, Infeasible
from optimus_fx.schedule.search import cautious_cost
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.work import Operation, Work

# More chunks make ranks wait for each other more often, so they feel each other's jitter. Twice as
# many have to buy this share of the step's time.
_CHUNK_WEIGHT = 0.02


class ModelSubject:
    """Candidates extend `layout`. Every replica takes `microbatches`, however many there are."""

    def __init__(
        self,
        layout: Layout,
        microbatches: Sequence[Sample],
        plan: Plan,
        costs: CostModel,
        device: torch.device,
        links: Callable[[Grid], Links],
    ) -> None:
        # The trace that uses the most of the model decides the stage cuts.
        samples = {own.analysis: own for own in reversed(microbatches)}
        in_order = dict.fromkeys(sample.analysis for sample in microbatches)
        self.analyses = sorted(in_order, key=lambda analysis: -len(analysis.part_of))
        self.largest = samples[self.analyses[0]]
        self._kernels = functools.cache(lambda analysis: samples[analysis].kernels())
        self._costing = Costing(costs)
        self.layers = layers_of_parts(self.analyses[0].flow, self.analyses[0].part_of)
        self._layout, self._microbatches = layout, microbatches
        self._plan, self._costs, self._device, self._links = plan, costs, device, links
        self._tables: dict[tuple[str, int, str], Layers | PlanError] = {}
        self.layout_of: Callable[[Candidate], Layout] = functools.cache(self._extended)

    def batches(self, candidate: Candidate) -> int:
        return self._layout.world_size // candidate.llm.size

    def cost(self, timeline: Timeline) -> float:
        return cautious_cost(timeline) * (1 + _CHUNK_WEIGHT) ** math.log2(timeline.work.llm.chunks)

    def work(self, candidate: Candidate) -> Work:
        layout = self.layout_of(candidate)
        self._use_links(candidate.llm)
        operations = [own for _, own in self._costed(self._microbatches, layout)]
        synced = layout.buckets_with(self.analyses[0].trace.trainable)
        backward = any(analysis.trace.gradients for analysis in self.analyses)
        work = work_of(operations, layout, self._costs, synced, backward)
        return replace(work, reorders_reductions=True)

    def _costed(
        self, samples: Sequence[Sample], layout: Layout
    ) -> list[tuple[Lowered, tuple[Operation, ...]]]:
        target, lowered = Target(self._plan, self._device), {}
        keys = [(own.analysis, own.cached, multiples(own, layout)) for own in samples]
        for key, sample in zip(keys, samples, strict=True):
            if key not in lowered:
                lowered[key] = lower(sample, layout, target)
        pairs = [(lowered[key], own.sizes) for key, own in zip(keys, samples, strict=True)]
        self._costing.measure(self._costing.meet(pairs))
        operations = functools.cache(functools.partial(self._costing.operations, layout=layout))
        return [(pair[0], operations(*pair)) for pair in pairs]

    def calibrate(self) -> None:
        """Times the unsharded kernels, from which stages are cut."""
        self._costs.calibrate(x for own in self._kernels(self.analyses[0]).values() for x in own)

    def _seconds(self, analysis: Analysis) -> Callable[[Node], float]:
        each = functools.cache(self._costs.kernel_seconds)  # like layers have the same kernels
        return lambda node: sum(map(each, self._kernels(analysis).get(node, ())))

    def sketch(self, candidate: Candidate) -> Sketch:
        grids = {name: grid for name, grid in candidate.grids.items() if name in self.layers}
        try:
            for name, grid in grids.items():
                check_stages(name, grid, self.layers[name])
        except PlanError as error:
            raise Infeasible(str(error), TOO_MANY_STAGES) from None
        tables = {name: self._table(name, candidate) for name in grids}
        return Sketch(
            candidate.llm,
            tables.pop(LLM),
            tuple((grids[name], table) for name, table in tables.items()),
            len(self._microbatches),
            self.batches(candidate),
            self._links(candidate.llm),
        )

    def _extended(self, candidate: Candidate, analyses: Sequence[Analysis] = ()) -> Layout:
        layout = self._layout
        if analyses or not layout.parts:
            layout = Layout(
                layout.world_size, candidate.llm, candidate.recompute, self._plan.sequence_parallel
            )
        for one in analyses or self.analyses:
            layout = extend(layout, one.flow, one.part_of, candidate.grids, self._seconds(one))
        return layout

    def _use_links(self, llm: Grid) -> None:
        self._costs.hardware = replace(self._costs.hardware, links=self._links(llm))

    def _table(self, part: str, candidate: Candidate) -> Layers:
        key = part, candidate.grids[part].tp, candidate.recompute
        if key not in self._tables:
            widths = {name: grid.tp for name, grid in candidate.grids.items()}
            try:
                self._tabulate(widths, candidate)
            except PlanError:  # too few heads, but perhaps in another part
                try:
                    self._tabulate(
                        {name: tp if name == part else 1 for name, tp in widths.items()}, candidate
                    )
                except PlanError as error:
                    self._tables[key] = error
        table = self._tables[key]
        if isinstance(table, PlanError):
            raise Infeasible(str(table), UNEVEN_HEADS)
        return table

    def _tabulate(self, widths: Mapping[str, int], candidate: Candidate) -> None:
        """Lowers the model with these TP degrees and a single stage, and sums it layer by layer."""
        encoders = tuple((name, Grid(tp=widths[name])) for name, _ in candidate.encoders)
        flat = Candidate(Grid(tp=widths[LLM]), encoders, candidate.recompute)
        analysis = self.analyses[0]
        layout = self._extended(flat, [analysis])
        self._use_links(candidate.llm)
        ((lowered, operations),) = self._costed([self.largest], layout)
        for part, paths in self.layers.items():
            by_layer = _by_layer(part, paths, lowered.calls, operations)
            loads = [_load(own, operations, layout, analysis) for own in by_layer]
            self._tables[part, widths[part], candidate.recompute] = Layers(loads)


def _by_layer(
    part: str, paths: list[str], calls: Sequence[Call], operations: Sequence[Operation]
) -> list[list[int]]:
    """The indices of each layer's operations. What lies outside the layers joins a neighbour."""
    index_of = {path: index for index, path in enumerate(paths)}
    current = {False: 0, True: max(len(paths) - 1, 0)}
    found = defaultdict(list)
    for index, (call, operation) in enumerate(zip(calls, operations, strict=True)):
        if operation.part == part:
            backward = operation.phase != "F"
            current[backward] = index_of.get(call.site.layer or "", current[backward])
            found[current[backward]].append(index)
    return [found[layer] for layer in range(max(len(paths), 1))]


def _load(
    indices: list[int], operations: Sequence[Operation], layout: Layout, analysis: Analysis
) -> Load:
    own = [operations[index] for index in indices]
    names = frozenset().union(*(operation.weights for operation in own))
    held = gathered = reduced = masters = 0
    for name in names:
        _, dtype, master, trains = analysis.trace.weights[name]
        count = math.prod(layout.parameters[name].local_shape)
        held += count * dtype.itemsize
        gathered += count * dtype.itemsize * trains
        reduced += count * master.itemsize * trains
        masters += count * master.itemsize * (master != dtype)
    forward = {index for index in indices if operations[index].phase == "F"}
    later = (one for one in operations[max(forward, default=0) + 1 :] if one.phase == "F")
    taken = (sum(item.nbytes for item in one.inputs if item.producer in forward) for one in later)
    return Load.of(
        zip(indices, own, strict=True),
        output=next(filter(None, taken), 0),
        gathered=gathered,
        reduced=reduced,
        resident=held + reduced,
        optimizer=OPTIMIZER_COPIES * reduced + masters,
    )
