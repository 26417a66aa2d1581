"""`explain`: the graphs and tables of any world size, in one process, with nothing launched."""

import functools

import torch
from torch import nn
from torch.fx import GraphModule

from optimus_fx.batch import Batch, from_example
from optimus_fx.capture.cache import TraceCache
from optimus_fx.compiler import CompiledStep, analyse, lower, make_program
from optimus_fx.cost.hardware import ASSUMED
from optimus_fx.cost.model import CostModel
from optimus_fx.plan import Parallel, Plan, check_fit, require_count
from optimus_fx.planner import empty_layout, plan_layout
from optimus_fx.report.table import check_index, table
from optimus_fx.schedule.verify import verify


def explain(
    model: nn.Module, plan: Plan | None, example: Batch, world_size: int | None = None
) -> "Explanation":
    """A step of `plan.microbatches` copies of `example`, or of a list of microbatches.

    `model` stays as it is, and may be on the meta device. `world_size` defaults to the LLM's ranks.
    """
    plan = Plan() if plan is None else plan
    if world_size is None:
        llm = getattr(plan, "llm", None) or Parallel()
        world_size = (llm.dp or 1) * llm.pp * llm.tp
    require_count("world_size", world_size)
    check_fit(plan, model, world_size)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    costs = CostModel(ASSUMED[device.type])

    found = TraceCache(model, device).find(from_example(example, plan.microbatches), backward=True)
    analysis_of = {trace: analyse(trace, plan) for trace in dict(found)}
    analyses = [analysis_of[trace] for trace, _ in found]
    layout = plan_layout(empty_layout(plan, world_size), analyses, plan, costs, device)
    segments_of = {one: lower(one, layout, plan, device) for one in analysis_of.values()}
    segments = [segments_of[analysis] for analysis in analyses]
    synced = layout.buckets_with(analyses[0].trace.trainable)
    program = make_program(segments, layout, costs, plan.fill, synced, backward=True)
    verify(program)
    return Explanation(CompiledStep(plan, layout, costs, device, analyses, segments, program))


class Explanation:
    """Made by `explain`. Printing it gives the summary."""

    def __init__(self, step: CompiledStep) -> None:
        self._step = step

    @property
    def step_seconds(self) -> float:
        """The predicted length of a step."""
        return self._step.program.seconds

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
