"""Groups parameters into the buckets that ranks gather and reduce."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from optimus_fx.ir.graphs import Weight, prefixes
from optimus_fx.ir.grid import LLM, MAX_BUCKETS
from optimus_fx.partitioner.layout import Bucket, Layout

_MIN_BYTES = 2 << 20


def make_buckets(layout: Layout, weights: Mapping[str, Weight]) -> list[Bucket]:
    """Returns the buckets of the new parameters. Both these and `weights` are in the order of first
    use, so that no layer waits for a later one's gather."""
    use = {name: index for index, name in enumerate(weights)}
    return sorted(_buckets(layout, weights), key=lambda bucket: use[bucket.names[0]])


def _buckets(layout: Layout, weights: Mapping[str, Weight]) -> Iterator[Bucket]:
    alike = defaultdict(list)
    for name, (_, dtype, master, trains) in weights.items():
        placement = layout.parameters[name]
        kind = placement.shard is not None, placement.summed, placement.ep, dtype, master, trains
        alike[placement.homes, *kind].append(name)
    for (homes, is_sharded, summed, ep, dtype, master, _), names in alike.items():
        used_in = sorted(homes)  # a unit's buckets must all lie on the ranks that use it
        part, stage = min(homes, key=lambda home: (home[0] == LLM, home))
        groups = (layout.parts[name].grid.groups(layout.llm, at) for name, at in homes)
        ranks = sorted({rank for copies in groups for group in copies for rank in group})
        tp = layout.parts[part].grid.tp if is_sharded else 1
        # TP ranks average a whole weight's gradient and share its update. If each made its own,
        # kernels that are not deterministic would let their copies drift apart.
        repeats = 1 if is_sharded or summed else layout.parts[part].grid.tp
        # Each CP rank takes the whole loss for its own, so together they count it `cp` times.
        repeats *= layout.llm.cp
        grid = replace(layout.parts[part].grid, tp=tp)
        shards = grid.shards(layout.llm, ep)
        fsdp = math.lcm(grid.fsdp, ep) if shards > 1 else 0
        sizes = {n: math.prod(layout.parameters[n].local_shape) * dtype.itemsize for n in names}
        runs = _cut_by_layer(sizes, layout.parts[part].layers) if fsdp else _cut(sizes)
        for unit, members in runs.items():
            nbytes = sum(sizes[name] for name in members)
            master_bytes = nbytes // dtype.itemsize * master.itemsize
            for tp_rank in range(tp):
                holders = tuple(rank for rank in ranks if rank % tp == tp_rank)
                where = part, stage, holders, tp_rank, tuple(members)
                yield Bucket(
                    *where, nbytes, master_bytes, repeats, ep, fsdp, shards, f"{unit} {used_in}"
                )


def _cut_by_layer(sizes: Mapping[str, int], layers: Collection[str]) -> dict[str, list[str]]:
    """Gives each layer a run, under its path. Between the layers, small modules share one."""
    runs: dict[str, list[str]] = {}
    between = None  # the run since the last layer, while it has room
    for name in sizes:
        layer = next((path for path in prefixes(name) if path in layers), None)
        run = runs.setdefault(unit := layer or between or name, [])
        run.append(name)
        between = unit if not layer and sum(map(sizes.__getitem__, run)) < _MIN_BYTES else None
    return runs


def _cut(sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """Cuts the parameters into consecutive runs of about equal size, each under its first name."""
    total = sum(sizes.values())
    count = max(1, min(MAX_BUCKETS, total // _MIN_BYTES))
    runs, before = defaultdict(list), 0
    for name, size in sizes.items():
        runs[min((before + size // 2) * count // max(total, 1), count - 1)].append(name)
        before += size
    return {names[0]: names for names in runs.values()}
