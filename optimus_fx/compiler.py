"""The journey from traces to a verified program. It needs no live ranks, so `explain` shares it."""

import functools
import importlib.util
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from optimus_fx.capture.cache import Tracing
from optimus_fx.capture.trace import Trace
from optimus_fx.cost.model import CostModel
from optimus_fx.errors import PlanError
from optimus_fx.lengths import generalise
from optimus_fx.partitioner.frozen import Frozen, find_frozen
from optimus_fx.partitioner.layout import Layout
from optimus_fx.partitioner.partition import locate
from optimus_fx.partitioner.parts import Dataflow, find_parts
from optimus_fx.passes.accumulate import accumulate_in_place
from optimus_fx.passes.features import keep_features, take_features
from optimus_fx.passes.interleave import (
    Context,
    communications_on_tape,
    interleave,
    interleave_on_tape,
)
from optimus_fx.passes.lowering.choices import KernelChoices
from optimus_fx.passes.lowering.rewrite import Objection, Rewrite
from optimus_fx.passes.place import place
from optimus_fx.passes.recompute import recompute
from optimus_fx.passes.segment import Segment, cut_segments
from optimus_fx.passes.shard import shard
from optimus_fx.passes.simplify import simplify
from optimus_fx.passes.tape import Tape
from optimus_fx.plan import Plan, is_reproducible
from optimus_fx.schedule.dispatch import collector_paused
from optimus_fx.schedule.program import Action, Program, Task
from optimus_fx.schedule.project import project
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.verify import verify


@dataclass(frozen=True, eq=False)
class Analysis:
    """A trace, with the part of each of its nodes."""

    flow: Dataflow
    part_of: dict[Node, str]
    others: tuple["Analysis", ...] = ()  # of a trace for any length, at its other lengths

    @property
    def trace(self) -> Trace:
        return self.flow.trace

    @functools.cached_property
    def frozen(self) -> dict[str, Frozen]:
        """By encoder. Not one that depends on a length that the trace leaves open."""
        return {
            part: own
            for part, own in find_frozen(self.flow, self.part_of).items()
            if all(part in x.frozen and x.frozen[part].digest == own.digest for x in self.others)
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
    history: Sequence[Tracing] = ()
    _tapes: dict[int, Tape] = field(default_factory=dict, init=False)
    _starts: dict[int, Any] = field(default_factory=dict, init=False)

    @functools.cached_property
    def program(self) -> Program:
        with collector_paused():
            program = project(self.timeline)
            verify(program)
        return program

    def graph_module(self, rank: int) -> GraphModule:
        return interleave(self.program, self._context(rank))

    def tape(self, rank: int) -> Tape:
        if rank not in self._tapes:
            self._tapes[rank] = interleave_on_tape(self.program, self._context(rank))
        return self._tapes[rank]

    def communications(self, rank: int) -> Tape:
        return communications_on_tape(self.program, self._context(rank))

    def segment(self, task: Task) -> Segment:
        assert task.microbatch is not None
        return self.segments[task.microbatch][task.index]

    def actions(self, rank: int) -> tuple[Action, ...]:
        return self.program.actions[rank % self.layout.llm.size]

    def starts(self, rank: int) -> list[tuple[Task, tuple[int, ...]]]:
        """The communications that a rank starts, in order, each with its world ranks."""
        if rank not in self._starts:
            first = rank - rank % self.layout.llm.size
            in_all = functools.cache(self.layout.in_all_replicas)
            self._starts[rank] = [
                (
                    task,
                    in_all(task.ranks)
                    if task.phase is None
                    else tuple(first + r for r in task.ranks),
                )
                for verb, task in self.actions(rank)
                if verb == "start"
            ]
        return self._starts[rank]

    def _context(self, rank: int) -> Context:
        inductor = uses_inductor(self.plan, self.device)
        return Context(self.segments, self.layout, rank, self.device, inductor)


def analyse(trace: Trace, plan: Plan) -> Analysis:
    flow = Dataflow(trace, plan)
    others = trace.any_length.others if trace.any_length else ()
    return Analysis(flow, find_parts(flow, plan), tuple(analyse(other, plan) for other in others))


def lower(
    analysis: Analysis, layout: Layout, plan: Plan, device: torch.device
) -> Sequence[Segment]:
    """One microbatch's segments, at the trace's own sizes. `kernels="auto"` is ATen."""
    return cut_segments(_lowered_graph(analysis, layout, plan, device, None), layout)


def lower_at_lengths(
    analysis: Analysis,
    layout: Layout,
    plan: Plan,
    device: torch.device,
    choices: KernelChoices | None,
    cached: Collection[str],
) -> list[Sequence[Segment]]:
    """The segments that run, and for a trace of any length, those at its other lengths. With an
    `encoder_cache`, the `cached` encoders take their features, and the others keep theirs."""
    is_taken = {part: part in cached for part in (analysis.frozen if plan.encoder_cache else ())}
    objections: list[str] = []

    def ask(rewrite: Rewrite) -> str:
        assert choices is not None
        objections.append(choices.objection(rewrite))
        return objections[-1]

    def graph_of(own: Analysis, objection: Objection) -> Graph:
        return _lowered_graph(own, layout, plan, device, objection if choices else None, is_taken)

    graphs = [graph_of(analysis, ask)]
    for other in analysis.others:
        same = functools.partial(lambda rest, _: next(rest, "not tried"), iter(objections))
        graphs.append(graph_of(other, same))
    if analysis.trace.any_length:
        generalise(graphs, analysis.trace.any_length.lengths)
    return [cut_segments(graph, layout) for graph in graphs]


def _lowered_graph(
    analysis: Analysis,
    layout: Layout,
    plan: Plan,
    device: torch.device,
    objection: Objection | None,
    is_taken: Mapping[str, bool] | None = None,
) -> Graph:
    graph = place(analysis.trace.graph, locate(layout, analysis.flow, analysis.part_of))
    for part, takes in (is_taken or {}).items():
        positions = [analysis.flow.position[node] for node in analysis.frozen[part].features]
        (take_features if takes else keep_features)(graph, part, positions)
    shard(graph, layout)
    accumulate_in_place(graph)
    if plan.kernels == "triton" or objection is not None:
        # Triton has no wheels on some systems.
        from optimus_fx.passes.lowering.lower import lower_to_triton

        lower_to_triton(graph, device, objection, keeps_layers_apart=layout.recompute == "full")
    simplify(graph)
    recompute(graph, layout.recompute)
    return graph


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
