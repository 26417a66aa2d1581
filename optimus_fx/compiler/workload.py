"""Describes a lowered step to the scheduler: its operations' times and memory, and its syncs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from optimus_fx.cost.hardware import Links
from optimus_fx.ir.grid import LLM
from optimus_fx.partitioner.layout import Bucket, Layout
from optimus_fx.schedule.sweeps import merged, needs_of, unit_of_weights
from optimus_fx.schedule.work import Operation, Sweeps, Sync, Unit, Work

# The optimizer is the user's, so it is taken to be Adam, with two moments of a weight's size.
OPTIMIZER_COPIES = 2


def work_of(
    microbatches: Sequence[tuple[Operation, ...]],
    layout: Layout,
    links: Links,
    synced: Collection[int],
    backward: bool,
    sweeps: Sweeps | None = None,
) -> Work:
    """`synced` are the buckets that an optimizer may change. Without the `sweeps` that replicas
    have agreed on, it makes those that these microbatches need."""
    place = {bucket: index for index, bucket in enumerate(layout.reduction_order)}
    reductions = list(_syncs(layout, links, synced, of_gradients=True)[::-1])
    reductions.sort(key=lambda sync: place.get(sync.bucket, len(place)))
    units = _units(layout, links, synced if backward else ())
    if sweeps is None:
        distinct = {id(operations): operations for operations in microbatches if units}.values()
        sweeps = merged({}, (needs_of(x, unit_of_weights(units)) for x in distinct))
    made = {
        key: tuple(move for move in sweep if units[move.unit].syncs(move))
        for key, sweep in sweeps.items()
        if backward or not key.backward
    }
    return Work(
        grids={LLM: layout.llm} | {name: part.grid for name, part in layout.parts.items()},
        microbatches=tuple(microbatches),
        links=links,
        gathers=_syncs(layout, links, synced, of_gradients=False),
        reductions=tuple(reductions) if backward else (),
        resident=_resident(layout, synced),
        units=units,
        sweeps={key: sweep for key, sweep in made.items() if sweep},
    )


def streamed_weights(layout: Layout) -> dict[str, str]:
    """Maps each weight that passes gather to its unit."""
    buckets = (layout.buckets[index] for index in layout.streamed)
    return {name: bucket.unit for bucket in buckets for name in bucket.names}


def seconds_among_sharers(bucket: Bucket, nbytes: int, layout: Layout, links: Links) -> float:
    llm = layout.llm
    span = bucket.fsdp * llm.replica_size if bucket.fsdp > bucket.ep else llm.tp * llm.cp
    return links.within(span).gather_seconds(nbytes, bucket.shards)


def _sync(index: int, bucket: Bucket, seconds: float) -> Sync:
    return Sync(index, bucket.part, bucket.stage, bucket.ranks, frozenset(bucket.names), seconds)


def _syncs(
    layout: Layout, links: Links, synced: Collection[int], of_gradients: bool
) -> tuple[Sync, ...]:
    """Returns the all-gathers or reduce-scatters that a step makes once, in the order of forward:
    among a shard's copies if it trains, and among its sharers if it is kept."""
    syncs = []
    for index in sorted(synced if of_gradients else {*synced, *layout.kept}):
        bucket, parts = layout.buckets[index], []
        nbytes = bucket.master_bytes if of_gradients else bucket.nbytes
        if index in synced and (copies := layout.holder_count(bucket) // bucket.shards) > 1:
            link = (bucket.fsdp and links.network) or links.data
            parts.append(link.gather_seconds(nbytes / bucket.shards, copies))
        if index in layout.kept:
            parts.append(seconds_among_sharers(bucket, nbytes, layout, links))
        syncs += [_sync(index, bucket, sum(parts))] if parts else []
    return tuple(sorted(syncs, key=lambda sync: (sync.part == LLM, sync.stage)))


def _units(layout: Layout, links: Links, reduced: Collection[int]) -> dict[str, Unit]:
    members = defaultdict(list)
    for index in sorted(layout.streamed):
        members[layout.buckets[index].unit].append((index, layout.buckets[index]))

    def syncs(sizes: list[tuple[int, Bucket, int]]) -> tuple[tuple[Sync, ...], int]:
        made = (_sync(at, x, seconds_among_sharers(x, n, layout, links)) for at, x, n in sizes)
        return tuple(made), sum(nbytes for _, bucket, nbytes in sizes if not bucket.tp_rank)

    units = {}
    for name, buckets in members.items():
        gathers, weights = syncs([(at, x, x.nbytes) for at, x in buckets])
        reductions, totals = syncs([(at, x, x.master_bytes) for at, x in buckets if at in reduced])
        units[name] = Unit(gathers, reductions, weights, totals)
    return units


def pp_ranks_of(bucket: Bucket, layout: Layout) -> Iterator[int]:
    """Yields the pipeline ranks whose first TP rank, which stands for all, holds the bucket."""
    return (rank // layout.llm.tp for rank in bucket.ranks if rank % layout.llm.tp == 0)


def _resident(layout: Layout, synced: Collection[int]) -> tuple[dict[str, int], ...]:
    """Returns the bytes of weights, gradients and optimizer state on each pipeline rank."""
    by_pp_rank: list[Counter[str]] = [Counter() for _ in range(layout.llm.pp)]
    for index, bucket in enumerate(layout.buckets):
        owner = "expert" if bucket.ep > 1 else "LLM" if bucket.part == LLM else "encoder"
        trained, holders = bucket.master_bytes * (index in synced), layout.holder_count(bucket)
        for held in map(by_pp_rank.__getitem__, pp_ranks_of(bucket, layout)):
            held[f"{owner} weights"] += bucket.nbytes // bucket.shards
            held[f"{owner} gradients"] += trained // bucket.shards
            if index in layout.kept:
                held["kept weights"] += bucket.nbytes
                held["kept gradients"] += trained
            if bucket.master_bytes != bucket.nbytes:
                held["master weights"] += bucket.master_bytes // holders
            held["optimizer state"] += OPTIMIZER_COPIES * trained // holders
    return tuple(map(dict, by_pp_rank))
