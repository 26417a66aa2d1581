"""One screen: who holds what, and how far each kind of bubble is filled."""

import math
from collections.abc import Iterator

from tabulate import tabulate

from optimus_fx.capture.trace import layer_call
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.ir.graphs import joined, origin
from optimus_fx.ir.grid import LLM
from optimus_fx.report.bubbles import bubble_table, schedule_name
from optimus_fx.report.kernels import lowered_share, nodes_of
from optimus_fx.report.skipped import obstacles, skipped_table, undivided
from optimus_fx.schedule.bound import lower_bound
from optimus_fx.words import in_bytes, shortened, spans_of

_MAX_STAGES = 8


def summary(step: CompiledStep, rank: int | None) -> str:
    layout, timeline = step.layout, step.timeline
    pp_ranks = range(layout.llm.pp) if rank is None else [layout.position(rank) // layout.llm.tp]
    peak = max(timeline.memory[pp_rank].peak for pp_rank in pp_ranks)
    heading = (
        f"{layout.world_size} ranks, {len(step.microbatches)} microbatches a replica, "
        f"{schedule_name(timeline)}, fill={step.plan.fill!r}, recompute={layout.recompute!r}.\n"
        f"Predicted step: {timeline.seconds * 1e3:,.1f} ms (lower bound "
        f"{lower_bound(timeline.passes) * 1e3:,.1f} ms). Peak memory a rank: {in_bytes(peak)}.\n"
        f"Times are simulated, from {step.costs.basis}."
    )
    bubbles = bubble_table(timeline, pp_ranks, rank)
    tables = _parts(step), _stages(step, rank), skipped_table(step), bubbles
    return "\n\n".join(filter(None, [heading, *tables, _notes(step), step.ranking]))


def _parts(step: CompiledStep) -> str:
    layout = step.layout
    rows = []
    for name in (*layout.encoders, LLM):
        grid = layout.parts[name].grid
        shares = shortened(list(map(str, step.timeline.shares(name))), "+")
        share = lowered_share(nodes_of(step, name))
        kernels = f"Triton, {share:.1%} of FLOPs" if share else "ATen"
        degrees = layout.world_size // grid.replica_size, grid.pp, grid.tp
        rows.append((name, *degrees, layout.parts[name].sharded_blocks, shares, kernels))
    return tabulate(rows, ("part", "dp", "pp", "tp", "TP blocks", "microbatches", "kernels"))


def _stages(step: CompiledStep, rank: int | None) -> str:
    layout = step.layout
    rows: list[tuple[object, ...]] = []
    for name in (*layout.encoders, LLM):
        part = layout.parts[name]
        stages: list[tuple[object, ...]] = []
        for stage in range(part.grid.stages):
            ranks = [r for group in part.grid.groups(layout.llm, stage) for r in group]
            if rank is not None and layout.position(rank) not in ranks:
                continue
            ranks = sorted(x for at in ranks for x in layout.context_group(layout.rank_at(at)))
            layers = [index for index, at in enumerate(part.layers.values()) if at == stage]
            held = (p for p in layout.parameters.values() if (name, stage) in p.homes)
            weights = sum(math.prod(placement.local_shape) for placement in held)
            spans = spans_of(ranks), spans_of(layers) or "none"
            stages.append((name, stage, *spans, f"{weights:,}"))
        if len(stages) > _MAX_STAGES:
            stages[3:-3] = [(name, *["..."] * 4)]
        rows += stages
    where = "ranks" if layout.replicas == 1 else "ranks (replica 0)"
    headers = ("part", "stage", where, "layers", "weights a rank")
    alignments = "left", "right", "left", "left", "right"
    return tabulate(rows, headers, disable_numparse=True, colalign=alignments)


def _sharding_notes(step: CompiledStep) -> Iterator[str]:
    layout = step.layout
    for name in (name for name, part in layout.parts.items() if part.grid.fsdp):
        own = {at: x for at, x in enumerate(layout.buckets) if x.part == name and x.shards > 1}
        if not own:
            yield f"{name}: fsdp shards nothing, since no other rank is in step with its holders."
            continue
        total, kept, pinned = (
            sum(own[at].nbytes for at in own.keys() & chosen)
            for chosen in (own, layout.kept, layout.pinned)
        )
        largest = max(own.values(), key=lambda bucket: bucket.nbytes)
        copies = layout.holder_count(largest) // largest.shards
        yield (
            f"{name}: fsdp shards its weights over {largest.shards} ranks"
            f"{f', in {copies} copies' * (copies > 1)}. {kept / total:.0%} of them are gathered "
            f"once a step{f' ({pinned / total:.0%} for opaque modules)' * bool(pinned)}, and the "
            "rest for each pass."
        )


def _notes(step: CompiledStep) -> str:
    notes = [*_sharding_notes(step), *undivided(step)]
    if (ep := step.layout.llm.ep) > 1:
        held = sorted({x.local_shape[0] for x in step.layout.parameters.values() if x.ep > 1})
        notes.append(f"ep={ep}: a rank holds {' or '.join(map(str, held))} of a layer's experts.")
    for name, part in step.layout.parts.items():
        if part.whole_blocks:
            module, reason = next(reversed(part.whole_blocks.items()))
            notes.append(
                f"{name}: TP leaves {len(part.whole_blocks)} attention blocks replicated, such as "
                f"{module}: {reason}."
            )
    opaque: dict[str, dict[str, None]] = {}
    for trace in dict.fromkeys(traced.analysis.trace for traced in step.microbatches):
        for node in trace.layers:
            for path, reason in layer_call(node).joint.opaque.items():
                module = joined(origin(node).module, path) or "a function"
                opaque.setdefault(reason, {})[module] = None
    for reason, (first, *others) in opaque.items():
        who = f"{first} and {len(others)} more are" if others else f"{first} is"
        notes.append(f"{who} opaque, and so not sharded or sliced: {reason}.")
    notes += obstacles(step)
    for module in step.inlined:
        notes.append(f"No template, so it is recorded operator by operator, for {module}.")
    if step.actual_work is not None:
        notes.append("It took an earlier step's order. The other views have that step's times.")
    return "\n".join(notes)
