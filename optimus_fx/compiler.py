"""The journey from traces to a verified program. It needs no live ranks, so `explain` shares it."""

import importlib.util
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch.fx import GraphModule, Node

from optimus_fx.capture.trace import Trace
from optimus_fx.cost.kernels import nbytes
from optimus_fx.cost.model import CostModel
from optimus_fx.errors import PlanError
from optimus_fx.graphs import value
from optimus_fx.partitioner.layout import Layout
from optimus_fx.partitioner.partition import locate
from optimus_fx.partitioner.parts import Dataflow, find_parts
from optimus_fx.passes.accumulate import accumulate_in_place
from optimus_fx.passes.interleave import interleave
from optimus_fx.passes.place import place
from optimus_fx.passes.segment import Segment, cut_segments
from optimus_fx.passes.shard import shard
from optimus_fx.plan import Plan
from optimus_fx.schedule.program import Program
from optimus_fx.schedule.search import schedule
from optimus_fx.schedule.verify import verify
from optimus_fx.schedule.work import LLM, Input, Operation, Sync, Work


@dataclass(frozen=True, eq=False)
class Analysis:
    """A trace, with the part of each of its nodes."""

    flow: Dataflow
    part_of: dict[Node, str]

    @property
    def trace(self) -> Trace:
        return self.flow.trace


@dataclass(frozen=True, eq=False)
class CompiledStep:
    """One replica's step, for one sequence of traces. The tables are views of it."""

    plan: Plan
    layout: Layout
    costs: CostModel
    device: torch.device
    analyses: Sequence[Analysis]
    segments: Sequence[Sequence[Segment]]
    program: Program

    def graph_module(self, rank: int) -> GraphModule:
        verify(self.program)
        return interleave(self.program, self.segments, self.layout, rank, self.device)


def analyse(trace: Trace, plan: Plan) -> Analysis:
    flow = Dataflow(trace, plan)
    return Analysis(flow, find_parts(flow, plan))


def lower(
    analysis: Analysis, layout: Layout, plan: Plan, device: torch.device
) -> Sequence[Segment]:
    """One microbatch's segments."""
    graph = place(analysis.trace.graph, locate(layout, analysis.flow, analysis.part_of))
    shard(graph, layout)
    accumulate_in_place(graph)
    if uses_triton(plan, device):
        from optimus_fx.passes.lower import lower_to_triton  # Triton has no wheels on some systems

        lower_to_triton(graph, device)
    return cut_segments(graph, layout)


def uses_triton(plan: Plan, device: torch.device) -> bool:
    is_installed = importlib.util.find_spec("triton") is not None
    if plan.kernels == "triton" and not is_installed:
        raise PlanError("Plan.kernels='triton' needs the triton package. Use kernels='aten'.")
    return plan.kernels == "triton" or (
        plan.kernels == "auto" and device.type == "cuda" and is_installed
    )


def make_program(
    microbatches: Sequence[Sequence[Segment]],
    layout: Layout,
    costs: CostModel,
    fill: str,
    synced: Collection[int],
    backward: bool,
    effort: float = 1.0,
) -> Program:
    """`synced` are the buckets that an optimizer may change."""
    distinct = {id(segments): segments for segments in microbatches}
    costs.calibrate(node for own in distinct.values() for s in own for node in s.nodes)
    operations = {key: _operations(segments, layout, costs) for key, segments in distinct.items()}
    syncs = _syncs(layout, costs, synced)
    work = Work(
        grids={LLM: layout.llm} | {name: part.grid for name, part in layout.parts.items()},
        microbatches=tuple(operations[id(segments)] for segments in microbatches),
        gathers=syncs,
        reductions=syncs[::-1] if backward else (),
    )
    return schedule(work, fill, effort)


def _operations(
    segments: Sequence[Segment], layout: Layout, costs: CostModel
) -> tuple[Operation, ...]:
    results = {
        node: Input(index, node.name, costs.send_seconds(nbytes(value(node))))
        for index, segment in enumerate(segments)
        for node in segment.outputs
    }
    operations = []
    for segment in segments:
        part, stage = segment.site.home
        if segment.is_all_reduce:
            ranks = layout.parts[part].grid.tp
            seconds = costs.all_reduce_seconds(nbytes(value(segment.nodes[0])), ranks)
        else:
            seconds = sum(map(costs.kernel_seconds, segment.nodes))
        inputs = tuple(results[node] for node in segment.inputs if node in results)
        reads = segment.reads("parameter"), segment.reads("gradient")
        operations.append(
            Operation(part, stage, segment.phase, seconds, inputs, segment.is_all_reduce, *reads)
        )
    return tuple(operations)


def _syncs(layout: Layout, costs: CostModel, synced: Collection[int]) -> tuple[Sync, ...]:
    """In the order in which forward first needs them."""
    syncs = []
    for index in sorted(synced):
        bucket = layout.buckets[index]
        if (holders := len(layout.holders(bucket))) > 1:
            seconds = costs.sync_seconds(bucket.nbytes, holders)
            names = frozenset(bucket.names)
            syncs.append(Sync(index, bucket.part, bucket.stage, bucket.ranks, names, seconds))
    return tuple(sorted(syncs, key=lambda sync: (sync.part == LLM, sync.stage)))
