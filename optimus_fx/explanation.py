"""`explain`: the graphs and tables of any world size, in one process, with nothing launched."""

import functools
import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.fx import GraphModule

from optimus_fx.batch import Batch, from_example
from optimus_fx.capture.cache import TraceCache
from optimus_fx.compiler import CompiledStep, analyse, check_triton, lower
from optimus_fx.cost.hardware import assumed, capacity
from optimus_fx.cost.model import CostModel
from optimus_fx.plan import NO_PLAN, Parallel, Plan, check_fit, divisors, require_count
from optimus_fx.planner.candidates import Candidate
from optimus_fx.planner.layouts import choose_llm, empty_layout, plan_layout
from optimus_fx.planner.ranking import request_of
from optimus_fx.report.table import check_index, table
from optimus_fx.report.timelines import before_and_after, export
from optimus_fx.schedule.memory import check_memory
from optimus_fx.schedule.search import schedule
from optimus_fx.workload import make_work


def explain(
    model: nn.Module, plan: Plan | None, example: Batch, world_size: int | None = None
) -> "Explanation":
    """A step of `plan.microbatches` copies of `example`, or of a list of microbatches.

    `model` stays as it is, and may be on the meta device. `world_size` defaults to the LLM's ranks.
    """
    is_unplanned, plan = plan is None, NO_PLAN if plan is None else plan
    if world_size is None:
        llm = getattr(plan, "llm", None) or Parallel()
        world_size = (llm.dp or 1) * llm.pp * llm.tp
    require_count("world_size", world_size)
    check_fit(plan, model, world_size)
    check_triton(plan)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    cache = TraceCache(model, device, plan.dtype, any_length=False)
    traces = [one.trace for one in cache.find(from_example(example, plan.microbatches), True)]
    analysis_of = {trace: analyse(trace, plan) for trace in dict.fromkeys(traces)}
    analyses = [analysis_of[trace] for trace in traces]
    ranking = ""
    if plan.llm is None:
        sizes = divisors(world_size)
        plan, ranking = choose_llm(world_size, analyses, plan, device, sizes, is_unplanned)
    layout = empty_layout(plan, world_size)
    costs = CostModel(assumed(device.type, world_size, layout.llm.pp, layout.llm.tp))
    layout = plan_layout(layout, analyses, plan, costs, device)
    segments_of = {one: lower(one, layout, plan, device) for one in analysis_of.values()}
    segments = [segments_of[analysis] for analysis in analyses]
    synced = layout.buckets_with(analyses[0].trace.trainable)
    work = make_work(segments, layout, costs, synced, backward=True)
    timeline = schedule(work, request_of(plan, capacity(device)))
    check_memory(timeline, plan.memory_limit)
    context = plan, layout, costs, device
    return Explanation(CompiledStep(*context, analyses, segments, timeline, ranking, cache.history))


class Explanation:
    """Made by `explain`, or `CompiledModel.explanation`. Printing it gives the summary."""

    def __init__(self, step: CompiledStep) -> None:
        self._step = step

    @property
    def step_seconds(self) -> float:
        """The predicted length of a step."""
        return self._step.timeline.seconds

    @property
    def peak_memory_bytes(self) -> int:
        """The fullest rank's, as predicted."""
        return self._step.timeline.fullest.peak

    @property
    def plan(self) -> Plan:
        """With all that was left open as the planner chose it."""
        layout = self._step.layout
        encoders = tuple((name, layout.parts[name].grid) for name in layout.encoders)
        candidate = Candidate(layout.llm, encoders, layout.recompute)
        plan = candidate.settle(self._step.plan, layout.world_size)
        return replace(plan, schedule=self._step.timeline.schedule)

    def export_timeline(self, path: str | os.PathLike[str]) -> None:
        """The step before and after filling. A `path` that ends in .json gets a Perfetto trace;
        .png, .svg or .pdf, a picture."""
        export(before_and_after(self._step.timeline, self._step.plan.fill), Path(path))

    @functools.cached_property
    def graph_module(self) -> GraphModule:
        """Rank 0's graph."""
        return self.graph_module_of(0)

    def graph_module_of(self, rank: int) -> GraphModule:
        check_index("rank", rank, self._step.layout.world_size)
        return self._step.graph_module(rank)

    def table(
        self,
        rank: int | None = None,
        *,
        view: str | None = None,
        part: str | None = None,
        microbatch: int | None = None,
    ) -> str:
        """As `CompiledModel.table`."""
        return table(self._step, 0, rank, view, part, microbatch)

    def __repr__(self) -> str:
        return self.table()
