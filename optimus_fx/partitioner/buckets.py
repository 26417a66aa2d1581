"""Groups parameters into the buckets that ranks gather and reduce."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from optimus_fx.ir.graphs import Weight
from optimus_fx.ir.grid import LLM, MAX_BUCKETS
from optimus_fx.partitioner.layout import Bucket, Layout

_MIN_BYTES = 2 << 20


def make_buckets(layout: Layout, weights: Mapping[str, Weight]) -> Iterator[Bucket]:
    """Yields the buckets of the new parameters. `weights` has them in the order of first use."""
    alike = defaultdict(list)
    for name, (_, dtype, master, trains) in weights.items():
        placement = layout.parameters[name]
        kind = placement.shard is not None, placement.summed, placement.ep, dtype, master, trains
        alike[placement.homes, *kind].append(name)
    for (homes, is_sharded, summed, ep, dtype, master, _), names in alike.items():
        part, stage = min(homes, key=lambda home: (home[0] == LLM, home))
        groups = (layout.parts[name].grid.groups(layout.llm, at) for name, at in homes)
        ranks = sorted({rank for copies in groups for group in copies for rank in group})
        tp = layout.parts[part].grid.tp if is_sharded else 1
        # TP ranks average a whole weight's gradient and share its update. If each made its own,
        # kernels that are not deterministic would let their copies drift apart.
        repeats = 1 if is_sharded or summed else layout.parts[part].grid.tp
        sizes = {n: math.prod(layout.parameters[n].local_shape) * dtype.itemsize for n in names}
        for members in _cut(sizes):
            nbytes = sum(sizes[name] for name in members)
            master_bytes = nbytes // dtype.itemsize * master.itemsize
            for tp_rank in range(tp):
                holders = tuple(rank for rank in ranks if rank % tp == tp_rank)
                yield Bucket(
                    part, stage, holders, tp_rank, tuple(members), nbytes, master_bytes, repeats, ep
                )


def _cut(sizes: Mapping[str, int]) -> list[list[str]]:
    """Cuts the parameters into consecutive runs of about equal size."""
    total = sum(sizes.values())
    count = max(1, min(MAX_BUCKETS, total // _MIN_BYTES))
    runs, before = defaultdict(list), 0
    for name, size in sizes.items():
        runs[min((before + size // 2) * count // max(total, 1), count - 1)].append(name)
        before += size
    return list(runs.values())
