"""Chooses the parts of a model's layout that the plan leaves open."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from optimus_fx.compiler.analysis import Analysis, TracedMicrobatch
from optimus_fx.compiler.lowering import Target
from optimus_fx.compiler.subject import ModelSubject, Subjects
from optimus_fx.cost.hardware import Cluster
from optimus_fx.cost.model import CostModel
from optimus_fx.errors import PlanError
from optimus_fx.ir.graphs import arguments, value
from optimus_fx.ir.grid import LLM, Grid
from optimus_fx.ir.sizes import evaluate
from optimus_fx.partitioner.layout import Layout
from optimus_fx.partitioner.parts import is_in_module
from optimus_fx.plan import Parallel, Plan, divisors
from optimus_fx.planner.candidates import Space, grid_of, parallel_of
from optimus_fx.planner.ranking import CLOSE_CALL, Ranker
from optimus_fx.planner.table import ranking_table
from optimus_fx.schedule.search import schedule
from optimus_fx.schedule.timeline import Timeline

_LARGE_MODEL = 8_000  # kernels in a microbatch
_LEAST_CP_TOKENS = 128  # of a microbatch, for each rank
_RESTRICTED = (
    "\nA replica could only have {sizes} ranks, as dp_rank was read or the batches differ."
    "\nPass compile an example, the same on all ranks, to search every layout."
)
_RANKING_TITLE = "The planner's best, by samples a second, at assumed rates:"


def empty_layout(plan: Plan, cluster: Cluster) -> Layout:
    llm = plan.llm or Parallel()
    return Layout(cluster.gpus, grid_of(llm, llm, cluster.gpus, cluster.gpus_per_server))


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
    space = _space(subject, layout, plan, target.cluster)
    only, *others = space
    if not others and (layout.llm.pp == 1 or layout.parts):
        return subject.settled_layout(only)
    ranker = Ranker(subject, target.request)
    if others:
        ranker.estimate(space)
    count, effort = _trials(subject)
    best, timeline = ranker.schedule_with_fallback(
        ranker.shortlist(count, CLOSE_CALL) if others else [only], effort
    )[0]
    return replace(subject.settled_layout(best), reduction_order=_reduction_order(timeline))


def _subject(microbatches: Sequence[TracedMicrobatch], target: Target) -> ModelSubject:
    layout, costs = Layout(target.cluster.gpus, Grid()), CostModel(target.cluster.hardware())
    return ModelSubject(layout, microbatches, target, costs)


def plain_replicas(microbatches: Sequence[TracedMicrobatch], target: Target) -> Plan | None:
    """Returns the plan that makes every rank a replica, if that fits with no recomputation."""
    plan = replace(target.plan, llm=Parallel(), recompute="none")
    subject, request = _subject(microbatches, target), target.request
    (only,) = _space(subject, empty_layout(plan, target.cluster), plan, target.cluster)
    return None if schedule(subject.work(only), request, 0).excess(request.memory_limit) else plan


def context_degrees(microbatches: Sequence[TracedMicrobatch], sizes: Collection[int]) -> list[int]:
    """Returns the values of `cp` above 1 that are worth a trace, in replicas of these `sizes`."""

    def tokens(traced: TracedMicrobatch) -> int:
        lookup = traced.analysis.flow.embedding
        return evaluate(value(arguments(lookup)[1]).numel(), traced.sizes) if lookup else 0

    most = max(map(tokens, microbatches)) // _LEAST_CP_TOKENS
    return [cp for cp in divisors(max(sizes))[1:] if cp <= most and cp.bit_count() == 1]


def choose_llm(
    by_cp: Mapping[int, Sequence[TracedMicrobatch]], target: Target, sizes: Collection[int]
) -> tuple[Plan, str]:
    """Returns the plan with an `llm` whose replicas have one of these `sizes`, and the planner's
    table. The microbatches have been recorded for each `cp` that it may have."""
    plan, request, world_size = target.plan, target.request, target.cluster.gpus
    subject = Subjects(lambda cp: _subject(by_cp[cp], target))
    space = _space(subject.at(1), empty_layout(plan, target.cluster), plan, target.cluster)
    space = replace(space, cps=list(by_cp))
    candidates = [candidate for candidate in space if candidate.llm.replica_size in sizes]
    note = "" if world_size in sizes else _RESTRICTED.format(sizes=list(sizes))
    if not candidates:
        raise PlanError(f"No layout of the LLM fits Plan.encoder.{note}")
    ranker = Ranker(subject, request, shows_progress=True)
    ranker.estimate(space, candidates)
    count, effort = _trials(subject.at(1))
    ranking = ranker.ranking(ranker.schedule_with_fallback(ranker.shortlist(count), effort))
    table = f"{_RANKING_TITLE}\n{ranking_table(ranking, world_size, request.memory_limit)}{note}"
    # The rest is chosen again, from measured costs.
    best = ranking.finalists[0][0]
    llm = parallel_of(best.llm, best.llm, world_size)
    return replace(plan, llm=llm, recompute=best.recompute), table


def _trials(subject: ModelSubject) -> tuple[int, float]:
    """Returns how many finalists to schedule in full, and the search effort for each."""
    kernels = sum(map(len, subject.largest.kernels().values()))
    return (2, 0.0) if kernels > _LARGE_MODEL else (4, 0.3)


def _space(subject: ModelSubject, layout: Layout, plan: Plan, cluster: Cluster) -> Space:
    encoders: dict[str, Grid | Parallel | None] = {}
    for analysis in subject.analyses:
        for name in dict.fromkeys(analysis.part_of.values()):
            if name in layout.parts:
                encoders[name] = layout.parts[name].grid
            elif name not in encoders:
                encoders[name] = None if name == LLM else _requested(plan, analysis, name)
    del encoders[LLM]
    degrees = subject.analyses[0].experts.degrees(layout.world_size)
    layers, host = len(subject.layers[LLM]), cluster.gpus_per_server
    return Space(plan, layout.world_size, layers, encoders, host, eps=degrees)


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
    if len({replace(parallel, dp=None) for parallel in named.values()}) > 1:
        raise PlanError(
            f"Plan.encoder gives different plans to {sorted(named)}, which are all in the one "
            f"encoder {encoder!r}. Keep one of them."
        )
    return next(iter(named.values()), None)
