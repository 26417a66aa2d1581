"""Describes a lowered step to the scheduler: its operations' times and memory, and its syncs."""

from collections import Counter
from collections.abc import Collection, Sequence

from optimus_fx.cost.model import CostModel
from optimus_fx.ir.grid import LLM
from optimus_fx.partitioner.layout import Layout
from optimus_fx.schedule.work import Operation, Sync, Work

# The optimizer is the user's, so it is taken to be Adam, with two moments of a weight's size.
OPTIMIZER_COPIES = 2


def work_of(
    microbatches: Sequence[tuple[Operation, ...]],
    layout: Layout,
    costs: CostModel,
    synced: Collection[int],
    backward: bool,
) -> Work:
    """`synced` are the buckets that an optimizer may change."""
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


def _syncs(
    layout: Layout, costs: CostModel, synced: Collection[int], of_gradients: bool
) -> tuple[Sync, ...]:
    """Returns the buckets' all-gathers or reduce-scatters, in the order of forward."""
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
    """Returns the bytes of weights, gradients and optimizer state on each pipeline rank."""
    by_pp_rank: list[Counter[str]] = [Counter() for _ in range(layout.llm.pp)]
    for index, bucket in enumerate(layout.buckets):
        owner = "expert" if bucket.ep > 1 else "LLM" if bucket.part == LLM else "encoder"
        trained = bucket.master_bytes * (index in synced)
        holders = len(bucket.ranks) * layout.replicas // bucket.ep
        for rank in (rank for rank in bucket.ranks if rank % layout.llm.tp == 0):
            held = by_pp_rank[rank // layout.llm.tp]
            held[f"{owner} weights"] += bucket.nbytes
            held[f"{owner} gradients"] += trained
            if bucket.master_bytes != bucket.nbytes:
                held["master weights"] += bucket.master_bytes // holders
            held["optimizer state"] += OPTIMIZER_COPIES * trained // holders
    return tuple(map(dict, by_pp_rank))
