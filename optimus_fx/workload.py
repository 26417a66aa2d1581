"""Describes a lowered step to the scheduler: its operations' times and memory, and its syncs."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from torch.fx import Node

from optimus_fx.cost.hardware import Slicing
from optimus_fx.cost.kernels import flops, nbytes, traffic
from optimus_fx.cost.model import CostModel
from optimus_fx.graphs import is_triton, kernel_name, value
from optimus_fx.lengths import on_parabola
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes.footprints import footprints
from optimus_fx.passes.segment import Segment
from optimus_fx.passes.slices import sliced
from optimus_fx.schedule.work import LLM, Input, Operation, Sync, Work

# The optimizer is the user's, so it is taken to be Adam, with two moments of a weight's size.
OPTIMIZER_COPIES = 2
_KERNELS_NAMED = 3


def make_work(
    microbatches: Sequence[Sequence[Segment]],
    layout: Layout,
    costs: CostModel,
    synced: Collection[int],
    backward: bool,
) -> Work:
    """`synced` are the buckets that an optimizer may change."""
    distinct = {id(segments): segments for segments in microbatches}
    costs.calibrate(node for own in distinct.values() for s in own for node in s.nodes)
    operations = {key: operations_of(own, layout, costs) for key, own in distinct.items()}
    listed = [operations[id(segments)] for segments in microbatches]
    return work_of(listed, layout, costs, synced, backward)


def work_of(
    microbatches: Sequence[tuple[Operation, ...]],
    layout: Layout,
    costs: CostModel,
    synced: Collection[int],
    backward: bool,
) -> Work:
    place = {bucket: index for index, bucket in enumerate(layout.reduction_order)}
    reductions = list(_syncs(layout, costs, synced, of_gradients=True)[::-1])
    reductions.sort(key=lambda sync: place.get(sync.bucket, len(place)))
    return Work(
        grids={LLM: layout.llm} | {name: part.grid for name, part in layout.parts.items()},
        microbatches=tuple(microbatches),
        links=costs.hardware.links,
        gathers=_syncs(layout, costs, synced, of_gradients=False),
        reductions=tuple(reductions) if backward else (),
        resident=_resident(layout, synced),
    )


def operations_of(
    segments: Sequence[Segment], layout: Layout, costs: CostModel
) -> tuple[Operation, ...]:
    results = {
        node: Input(index, node.name, nbytes(value(node)))
        for index, segment in enumerate(segments)
        for node in segment.outputs
    }
    operations = []
    for segment, footprint in zip(segments, footprints(segments), strict=True):
        part, stage = segment.site.home
        if segment.collective:
            link, ranks = costs.hardware.links.tensor, layout.parts[part].grid.tp
            whole = max(nbytes(value(node)) for node in (*segment.inputs, *segment.nodes))
            is_sum = segment.collective == "all-reduce"
            seconds = (link.all_reduce_seconds if is_sum else link.gather_seconds)(whole, ranks)
        else:
            seconds = costs.segment_seconds(segment.signature, segment.nodes)
        operations.append(
            Operation(
                part,
                stage,
                segment.phase,
                seconds,
                inputs=tuple(results[node] for node in segment.inputs if node in results),
                is_collective=segment.collective is not None,
                weights=segment.reads("parameter"),
                gradients=segment.reads("gradient"),
                kept=footprint.kept,
                scratch=footprint.scratch,
                slicing=_slicing(segment, seconds, costs),
                label=_label(segment.nodes),
                collective=segment.collective or "all-reduce",
            )
        )
    return tuple(operations)


def operations_at(
    length: int,
    known: Sequence[Operation],
    by_formula: Sequence[Sequence[Operation]],
    lengths: Sequence[int],
) -> tuple[Operation, ...]:
    """Scales those `known` at the first of three `lengths`, along the parabola through their costs
    `by_formula` at each. No kernel's FLOPs or bytes grow faster than that."""
    fitted = on_parabola(length, lengths)
    least = min(length * length / (lengths[0] * lengths[0]), 1.0)

    def scaled(one: Operation, *each: Operation) -> Operation:
        if each[0] == each[1]:
            return one
        ratio = fitted(own.seconds for own in each) / each[0].seconds if each[0].seconds else 1.0
        inputs = [
            replace(items[0], nbytes=round(fitted(item.nbytes for item in items)))
            for items in zip(*(own.inputs for own in each), strict=True)
        ]
        return replace(
            one,
            seconds=one.seconds * max(ratio, least),
            inputs=tuple(inputs),
            kept=round(fitted(own.kept for own in each)),
            scratch=max(round(fitted(own.scratch for own in each)), 0),
        )

    return tuple(itertools.starmap(scaled, zip(known, *by_formula, strict=True)))


def _slicing(segment: Segment, seconds: float, costs: CostModel) -> Slicing:
    if (segment.site.part == LLM and segment.phase != "W") or not (cut := sliced(segment)):
        return Slicing()
    slicing = costs.hardware.slicing(seconds, cut.rows, cut.repeated_bytes)
    return replace(slicing, units=min(slicing.units, cut.most_slices))


def _label(nodes: Sequence[Node]) -> str:
    """A segment's heaviest kernels, and a count of the others."""

    def weight(node: Node) -> tuple[float, bool, int]:
        return flops(node), is_triton(node), traffic(node)

    working = sorted(filter(traffic, nodes), key=weight, reverse=True) or nodes
    names = [kernel_name(node).replace("_scaled_dot_product_", "") for node in working]
    shown = list(dict.fromkeys(names))[:_KERNELS_NAMED]
    others = sum(name not in shown for name in names)
    return ", ".join(shown) + (f" +{others}" if others else "")


def _syncs(
    layout: Layout, costs: CostModel, synced: Collection[int], of_gradients: bool
) -> tuple[Sync, ...]:
    """In the order in which forward first needs them."""
    syncs = []
    for index in sorted(synced):
        bucket = layout.buckets[index]
        if (holders := len(layout.holders(bucket))) > 1:
            size = bucket.master_bytes if of_gradients else bucket.nbytes
            seconds = costs.hardware.links.data.gather_seconds(size, holders)
            names = frozenset(bucket.names)
            syncs.append(Sync(index, bucket.part, bucket.stage, bucket.ranks, names, seconds))
    return tuple(sorted(syncs, key=lambda sync: (sync.part == LLM, sync.stage)))


def _resident(layout: Layout, synced: Collection[int]) -> tuple[dict[str, int], ...]:
    """Of each row's first rank. The others hold as much."""
    rows: list[Counter[str]] = [Counter() for _ in range(layout.llm.pp)]
    for index, bucket in enumerate(layout.buckets):
        owner = "LLM" if bucket.part == LLM else "encoder"
        trained = bucket.master_bytes * (index in synced)
        holders = len(bucket.ranks) * layout.replicas
        for rank in (rank for rank in bucket.ranks if rank % layout.llm.tp == 0):
            row = rows[rank // layout.llm.tp]
            row[f"{owner} weights"] += bucket.nbytes
            row[f"{owner} gradients"] += trained
            if bucket.master_bytes != bucket.nbytes:
                row["master weights"] += bucket.master_bytes // holders
            row["optimizer state"] += OPTIMIZER_COPIES * trained // holders
    return tuple(map(dict, rows))
