"""The journey from traces to a verified program. It needs no live ranks, so `explain` shares it."""

import functools
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import GraphModule, Node

from optimus_fx.capture.trace import Trace
from optimus_fx.cost.model import CostModel
from optimus_fx.errors import PlanError
from optimus_fx.graphs import is_source, source, value
from optimus_fx.partitioner.layout import Layout
from optimus_fx.partitioner.partition import locate
from optimus_fx.partitioner.parts import Dataflow, find_parts
from optimus_fx.passes.accumulate import accumulate_in_place
from optimus_fx.passes.interleave import interleave
from optimus_fx.passes.lowering.choices import KernelChoices
from optimus_fx.passes.place import place
from optimus_fx.passes.recompute import recompute
from optimus_fx.passes.segment import Segment, cut_segments
from optimus_fx.passes.shard import shard
from optimus_fx.plan import Plan
from optimus_fx.planner.candidates import Candidate
from optimus_fx.schedule.dispatch import collector_paused
from optimus_fx.schedule.program import Program
from optimus_fx.schedule.project import project
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.verify import verify


@dataclass(frozen=True, eq=False)
class Analysis:
    """A trace, with the part of each of its nodes."""

    flow: Dataflow
    part_of: dict[Node, str]

    @property
    def trace(self) -> Trace:
        return self.flow.trace

    @functools.cached_property
    def itemsizes(self) -> dict[str, int]:
        """Of each parameter."""
        placeholders = self.trace.graph.find_nodes(op="placeholder")
        return {
            source(n).name: value(n).itemsize for n in placeholders if is_source(n, "parameter")
        }


@dataclass(frozen=True, eq=False)
class CompiledStep:
    """One replica's step, for one sequence of traces. The tables are views of it."""

    plan: Plan
    layout: Layout
    costs: CostModel
    device: torch.device
    analyses: Sequence[Analysis]
    segments: Sequence[Sequence[Segment]]
    timeline: Timeline
    ranking: str = ""  # the planner's table, if it chose the LLM's plan

    @functools.cached_property
    def program(self) -> Program:
        with collector_paused():
            program = project(self.timeline)
            verify(program)
        return program

    @property
    def settled_plan(self) -> Plan:
        """With all that was left open as it was chosen."""
        layout = self.layout
        encoders = tuple((name, layout.parts[name].grid) for name in layout.encoders)
        plan = Candidate(layout.llm, encoders, layout.recompute).settle(
            self.plan, layout.world_size
        )
        return replace(plan, schedule=self.timeline.schedule)

    def graph_module(self, rank: int) -> GraphModule:
        inductor = uses_inductor(self.plan, self.device)
        return interleave(self.program, self.segments, self.layout, rank, self.device, inductor)


def analyse(trace: Trace, plan: Plan) -> Analysis:
    flow = Dataflow(trace, plan)
    return Analysis(flow, find_parts(flow, plan))


def lower(
    analysis: Analysis,
    layout: Layout,
    plan: Plan,
    device: torch.device,
    choices: KernelChoices | None = None,
) -> Sequence[Segment]:
    """One microbatch's segments. `kernels="auto"` is ATen but for the trials' `choices`."""
    graph = place(analysis.trace.graph, locate(layout, analysis.flow, analysis.part_of))
    shard(graph, layout)
    accumulate_in_place(graph)
    if plan.kernels == "triton" or choices is not None:
        # Triton has no wheels on some systems.
        from optimus_fx.passes.lowering.lower import lower_to_triton

        lower_to_triton(graph, device, choices, keeps_layers_apart=layout.recompute == "full")
    recompute(graph, layout.recompute)
    return cut_segments(graph, layout)


def check_triton(plan: Plan) -> None:
    if plan.kernels == "triton" and not _has_triton():
        raise PlanError("Plan.kernels='triton' needs the triton package. Use kernels='aten'.")


def tries_kernels(plan: Plan, device: torch.device) -> bool:
    return plan.kernels == "auto" and device.type == "cuda" and _has_triton()


def uses_inductor(plan: Plan, device: torch.device) -> bool:
    return device.type == "cuda" and _has_triton() if plan.inductor is None else plan.inductor


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
