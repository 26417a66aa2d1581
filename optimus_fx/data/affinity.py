"""An order of samples that suits the encoder cache, as BGL (Liu et al., NSDI 2023) orders a graph's
nodes for its feature cache: near each other within a lane, and shuffled across lanes.

A step has a *lane* for each of its microbatches, and a lane is always on the same replica. Samples
that share their images follow each other in one lane, a step apart. So the first fills the cache
for the rest, and no step repeats an image.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from cachetools import LRUCache

Array = np.ndarray


class AffinitySampler:
    """`keys` are equal for samples that share their images, and 0 for those with none."""

    def __init__(self, keys: Array, step: int, microbatch: int, seed: int) -> None:
        self._count, self._seed, self._epoch = len(keys), seed, 0
        bundles, self._rest = _bundles(keys, microbatch, np.random.default_rng(seed))
        self._lanes: list[list[Array]] = [[] for _ in range(-(-step // microbatch))]
        loads = [(0, lane) for lane in range(len(self._lanes))]
        for bundle in sorted(bundles, key=len, reverse=True):
            load, lane = loads[0]
            heapq.heapreplace(loads, (load + len(bundle), lane))
            self._lanes[lane].append(bundle)

    def __len__(self) -> int:
        return self._count

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng([self._seed, self._epoch])
        queues = [
            deque(
                x for at in random.permutation(len(lane)) for x in random.permuted(lane[at], axis=0)
            )
            for lane in self._lanes
        ]
        while any(queues):
            for queue in queues:
                if queue or (longest := max(queues, key=len)):
                    yield from (queue.popleft() if queue else longest.pop()).tolist()
        yield from self._rest.tolist()


def _bundles(keys: Array, width: int, random: np.random.Generator) -> tuple[list[Array], Array]:
    """Returns arrays whose rows are microbatches with the same images in the same places, since
    some encoders are cached only by whole microbatches. Then come the samples that are left."""
    shuffled = random.permutation(len(keys))
    order = shuffled[np.argsort(keys[shuffled], kind="stable")]
    sorted_keys = keys[order]
    starts = np.flatnonzero((sorted_keys[1:] != sorted_keys[:-1]) | (sorted_keys[1:] == 0)) + 1
    groups = np.split(order, starts)
    # The order of the keys, which are hashes of paths, must not matter.
    groups.sort(key=lambda group: group.min())
    by_size: dict[int, list[Array]] = defaultdict(list)
    for at in random.permutation(len(groups)):
        by_size[len(groups[at])].append(groups[at])
    bundles, rest = [], [order[:0]]
    for size in range(max(by_size), 0, -1):
        alike = by_size[size]
        whole = len(alike) - len(alike) % width
        bundles += [np.stack(alike[at : at + width], 1) for at in range(0, whole, width)]
        for group in alike[whole:]:  # it tries again with the next smaller groups
            by_size[size - 1].append(group[1:])
            rest.append(group[:1])
    left = random.permutation(np.concatenate(rest))
    whole = len(left) - len(left) % width
    return [*bundles, *left[:whole].reshape(-1, 1, width)], left[whole:]


def simulated_hit_rate(
    steps: Iterable[Sequence[Sequence[int]]], capacity: int, is_by_image: bool
) -> float:
    """`steps` has the keys of each of a replica's microbatches. `capacity` counts entries."""
    cache: LRUCache[object, None] = LRUCache(capacity)
    asked = served = 0
    for step in steps:
        used: list[object] = []
        for keys in ([key for key in microbatch if key] for microbatch in step):
            entries: Sequence[object] = keys if is_by_image or not keys else [tuple(keys)]
            asked += len(entries)
            served += len(entries) * all(entry in cache for entry in entries)
            used += entries
        cache.update(dict.fromkeys(used))
    return served / max(asked, 1)
