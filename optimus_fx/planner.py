"""Chooses the layout, trying each plan for an encoder that the user left open."""

import contextlib
from collections.abc import Mapping, Sequence

import torch

from optimus_fx.compiler import Analysis, lower, make_program
from optimus_fx.cost.model import CostModel
from optimus_fx.errors import PlanError
from optimus_fx.graphs import operations
from optimus_fx.partitioner.layout import Layout
from optimus_fx.partitioner.partition import extend
from optimus_fx.partitioner.parts import is_in_module
from optimus_fx.plan import Parallel, Plan, divisors
from optimus_fx.schedule.work import LLM, Grid

_TRIAL_EFFORT = 0.2


def empty_layout(plan: Plan, world_size: int) -> Layout:
    llm = plan.llm or Parallel()
    return Layout(world_size, Grid(llm.pp, llm.tp))


def plan_layout(
    layout: Layout,
    microbatches: Sequence[Analysis],
    plan: Plan,
    costs: CostModel,
    device: torch.device,
) -> Layout:
    """Extend `layout` to cover `microbatches`. Open encoders are chosen one after another."""
    # The trace that uses the most of the model decides the stage cuts.
    analyses = sorted(dict.fromkeys(microbatches), key=lambda one: -len(one.part_of))
    if layout.llm.pp > 1:
        costs.calibrate(operations(analyses[0].trace.graph))
    asked = {
        name: _requested(plan, analysis, name)
        for analysis in analyses
        for name in dict.fromkeys(analysis.part_of.values())
        if name != LLM and name not in layout.parts
    }

    def extended(grids: Mapping[str, Grid]) -> Layout:
        grown = layout
        for analysis in analyses:
            grown = extend(grown, analysis.flow, analysis.part_of, grids, costs.kernel_seconds)
        return grown

    def step_seconds(trial: Layout) -> float:
        segments = {analysis: lower(analysis, trial, plan, device) for analysis in analyses}
        synced = trial.buckets_with(analyses[0].trace.trainable)
        work = [segments[analysis] for analysis in microbatches]
        backward = any(analysis.trace.gradients for analysis in analyses)
        return make_program(work, trial, costs, plan.fill, synced, backward, _TRIAL_EFFORT).seconds

    grids = {name: Grid(own.pp, own.tp) if own else Grid() for name, own in asked.items()}
    best = extended(grids)
    for name in [name for name, own in asked.items() if own is None and layout.llm.size > 1]:
        trials = {}
        for grid in (
            Grid(pp, tp) for pp in divisors(layout.llm.pp) for tp in divisors(layout.llm.tp)
        ):
            with contextlib.suppress(PlanError):  # too few layers or heads for this one
                trials[grid] = best if grid == grids[name] else extended({**grids, name: grid})
        grids[name] = min(trials, key=lambda grid: step_seconds(trials[grid]))
        best = trials[grids[name]]
    return best


def _requested(plan: Plan, analysis: Analysis, encoder: str) -> Parallel | None:
    if not isinstance(plan.encoder, Mapping):
        return plan.encoder
    nodes = [node for node, part in analysis.part_of.items() if part == encoder]
    named = {
        path: parallel
        for path, parallel in plan.encoder.items()
        if parallel and any(is_in_module(analysis.flow, node, path) for node in nodes)
    }
    if len({(parallel.pp, parallel.tp) for parallel in named.values()}) > 1:
        raise PlanError(
            f"Plan.encoder gives different plans to {sorted(named)}, which are all in the one "
            f"encoder {encoder!r}. Keep one of them."
        )
    return next(iter(named.values()), None)
