"""Chooses the sharded weights that stay gathered for a whole step, with their gradients."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from optimus_fx.capture.trace import Trace, layer_call
from optimus_fx.compiler.workload import pp_ranks_of, seconds_among_sharers
from optimus_fx.cost.hardware import Links
from optimus_fx.ir.graphs import arguments, is_source, source
from optimus_fx.partitioner.layout import Layout
from optimus_fx.planner.sharding import FRUGAL_SHARE
from optimus_fx.schedule.timeline import Timeline

_MORE_RECOMPUTE = {"none": "selective", "selective": "full"}


def spare_bytes(timeline: Timeline, limit: int | None, is_frugal: bool) -> list[float]:
    """Returns what each pipeline rank may spend, given a timeline in which nothing is kept."""
    spare = []
    for memory in timeline.memory:
        activations = sum(n for name, n in memory.at_peak.items() if name.endswith("activations"))
        most = FRUGAL_SHARE * activations if is_frugal else float("inf")
        spare.append(min(limit - memory.peak, most) if limit else most)
    return spare


def kept_within(
    spare: Iterable[float],
    layout: Layout,
    candidates: Collection[int],
    synced: Collection[int],
    links: Links,
) -> frozenset[int]:
    """Returns the `candidates` that fit in each pipeline rank's `spare` bytes, taking first those
    that save most time for a byte. Those are the small and the frozen ones. Of equals it takes the
    first layers, whose gathers no earlier layer hides."""
    shards = defaultdict(list)  # TP's shards of one run of weights go together
    for index in sorted(candidates):
        shards[layout.buckets[index].names].append(index)

    def nbytes(indices: list[int]) -> int:
        return _kept_bytes(layout, indices[0], synced)

    def gain(indices: list[int]) -> float:
        bucket = layout.buckets[indices[0]]
        moved = [bucket.nbytes] * 2 + [bucket.master_bytes] * (indices[0] in synced)
        seconds = sum(seconds_among_sharers(bucket, size, layout, links) for size in moved)
        return seconds / max(nbytes(indices), 1)

    left, kept = list(spare), set[int]()
    for indices in sorted(shards.values(), key=gain, reverse=True):
        pp_ranks = list(pp_ranks_of(layout.buckets[indices[0]], layout))
        if all(nbytes(indices) <= left[pp_rank] for pp_rank in pp_ranks):
            kept.update(indices)
            for pp_rank in pp_ranks:
                left[pp_rank] -= nbytes(indices)
    return frozenset(kept)


def leaner(
    layout: Layout, excess: int, may_recompute: bool, synced: Collection[int], links: Links
) -> Layout | None:
    """Returns a layout that saves towards `excess` bytes, or None if there is no need or no way.
    Kept weights go first, since gathers can be hidden and recomputation cannot."""
    if not excess:
        return None
    if optional := layout.kept - layout.pinned:
        spare = [-float(excess)] * layout.llm.pp
        for index in optional:
            for pp_rank in pp_ranks_of(layout.buckets[index], layout):
                spare[pp_rank] += _kept_bytes(layout, index, synced)
        return replace(
            layout, kept=layout.pinned | kept_within(spare, layout, optional, synced, links)
        )
    more = _MORE_RECOMPUTE.get(layout.recompute)
    return replace(layout, recompute=more) if more and may_recompute else None


def _kept_bytes(layout: Layout, index: int, synced: Collection[int]) -> int:
    bucket = layout.buckets[index]
    return bucket.nbytes + bucket.master_bytes * (index in synced)


def pinned(layout: Layout, traces: Iterable[Trace]) -> frozenset[int]:
    """Returns the sharded buckets that must be kept: an opaque module's own autograd graph holds on
    to its weights, so freeing them would free nothing."""
    if not (layout.streamed or layout.kept):
        return frozenset()
    names = set()
    for layer in (node for trace in traces for node in trace.layers):
        inputs = layer_call(layer).joint.opaque_inputs
        given = (x for place, x in enumerate(arguments(layer)[1:]) if x and place in inputs)
        names |= {source(node).name for node in given if is_source(node, "parameter")}
    return frozenset(at for at in layout.buckets_with(names) if layout.buckets[at].shards > 1)
