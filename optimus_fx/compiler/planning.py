"""Chooses the parts of a model's layout that the plan leaves open."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from optimus_fx.compiler.analysis import Analysis, TracedMicrobatch
from optimus_fx.compiler.lowering import Target
from optimus_fx.compiler.subject import ModelSubject
from optimus_fx.cost.model import CostModel
from optimus_fx.errors import PlanError
from optimus_fx.ir.grid import LLM, Grid
from optimus_fx.partitioner.layout import Layout
from optimus_fx.partitioner.parts import is_in_module
from optimus_fx.plan import Parallel, Plan
from optimus_fx.planner.candidates import Space, grid_of
from optimus_fx.planner.ranking import CLOSE_CALL, Ranker
from optimus_fx.planner.table import ranking_table
from optimus_fx.schedule.search import schedule
from optimus_fx.schedule.timeline import Timeline

_LARGE_MODEL = 8_000  # kernels in a microbatch
_RESTRICTED = (
    "\nA replica could only have {sizes} ranks, as dp_rank was read or the batches differ."
    "\nPass compile an example, the same on all ranks, to search every layout."
)
_RANKING_TITLE = "The planner's best, by samples a second, at assumed rates:"


def empty_layout(plan: Plan, world_size: int) -> Layout:
    llm = plan.llm or Parallel()
    return Layout(world_size, Grid(llm.pp, llm.tp, ep=llm.ep))


def plan_layout(
    layout: Layout, microbatches: Sequence[TracedMicrobatch], target: Target, costs: CostModel
) -> Layout:
    """Extends `layout` to cover `microbatches`. The first call settles chunks and recompute."""
    plan, links = target.plan, costs.hardware.links
    if layout.parts:
        plan = replace(plan, chunks=layout.llm.chunks, recompute=layout.recompute)
    subject = ModelSubject(layout, microbatches, target, costs, links)
    if layout.llm.pp > 1:
        subject.calibrate()
    space = _space(subject, layout, plan)
    only, *others = space
    if not others and (layout.llm.pp == 1 or layout.parts):
        return subject.layout_of(only)
    ranker = Ranker(subject, target.request)
    if others:
        ranker.estimate(space)
    count, effort = _trials(subject)
    best, timeline = ranker.schedule_with_fallback(
        ranker.shortlist(count, CLOSE_CALL) if others else [only], effort
    )[0]
    return replace(subject.layout_of(best), reduction_order=_reduction_order(timeline))


def choose_llm(
    microbatches: Sequence[TracedMicrobatch],
    target: Target,
    sizes: Collection[int],
    prefers_replicas: bool,
) -> tuple[Plan, str]:
    """Returns the plan with an `llm` whose replicas have one of these `sizes`, and the planner's
    table. If it `prefers_replicas`, plain DP wins whenever it fits with no recomputation."""
    plan, request, world_size = target.plan, target.request, target.cluster.gpus
    layout, costs = Layout(world_size, Grid()), CostModel(target.cluster.hardware(1, 1))
    subject = ModelSubject(layout, microbatches, target, costs)
    space = _space(subject, layout, plan)
    if prefers_replicas:
        replicas = replace(plan, llm=Parallel(), recompute="none")
        (only,) = replace(space, plan=replicas)
        if not schedule(subject.work(only), request, effort=0).excess(request.memory_limit):
            return replicas, ""
    candidates = [candidate for candidate in space if candidate.llm.size in sizes]
    note = "" if world_size in sizes else _RESTRICTED.format(sizes=list(sizes))
    if not candidates:
        raise PlanError(f"No layout of the LLM fits Plan.encoder.{note}")
    ranker = Ranker(subject, request, shows_progress=True)
    ranker.estimate(space, candidates)
    count, effort = _trials(subject)
    ranking = ranker.ranking(ranker.schedule_with_fallback(ranker.shortlist(count), effort))
    table = f"{_RANKING_TITLE}\n{ranking_table(ranking, world_size, request.memory_limit)}{note}"
    # The rest is chosen again, from measured costs.
    best = ranking.finalists[0][0]
    llm = Parallel(pp=best.llm.pp, tp=best.llm.tp, ep=best.llm.ep)
    return replace(plan, llm=llm, recompute=best.recompute), table


def _trials(subject: ModelSubject) -> tuple[int, float]:
    """Returns how many finalists to schedule in full, and the search effort for each."""
    kernels = sum(map(len, subject.largest.kernels().values()))
    return (2, 0.0) if kernels > _LARGE_MODEL else (4, 0.3)


def _space(subject: ModelSubject, layout: Layout, plan: Plan) -> Space:
    encoders: dict[str, Grid | None] = {}
    for analysis in subject.analyses:
        for name in dict.fromkeys(analysis.part_of.values()):
            if name in layout.parts:
                encoders[name] = layout.parts[name].grid
            elif name not in encoders:
                parallel = None if name == LLM else _requested(plan, analysis, name)
                encoders[name] = grid_of(parallel)
    del encoders[LLM]
    degrees = subject.analyses[0].experts.degrees(layout.world_size)
    return Space(plan, layout.world_size, len(subject.layers[LLM]), encoders, eps=degrees)


def _reduction_order(timeline: Timeline) -> tuple[int, ...]:
    """The order in which the buckets' gradients became ready."""
    reductions = (event.transfer for event in timeline.syncs if event.kind == "reduce-scatter")
    return tuple(sync.bucket for transfer in reductions for sync in transfer.syncs)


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
