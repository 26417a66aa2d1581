"""Keeps the orders of earlier steps for reuse. An order of work is correct at any sizes."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache

from optimus_fx.compiler.analysis import TracedMicrobatch
from optimus_fx.compiler.costing import CostSummary
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.ir.sizes import Sizes
from optimus_fx.passes.calls import Lowered
from optimus_fx.schedule.filling import Policy

Key = tuple[tuple[Lowered, ...], bool]  # the microbatches, and whether the step has a backward
StepSizes = tuple[Sizes, ...]  # of each microbatch
MAX_ORDERS = 32
_SEARCHES = 2  # steps that get a full search at first; later, only recurring steps do
_TOLERANCE = 0.1  # the share by which a microbatch's costs may move before it needs a new order
# Scheduling so many layer calls takes the host about a second, and an old order loses less.
_LARGE_STEP = 256
_LARGE_TOLERANCE = 0.3  # the share by which the costs of all its microbatches together may move


class Order(NamedTuple):
    """A compiled step, with the sizes and the costs that its order of work was made for."""

    step: CompiledStep
    sizes: StepSizes
    summaries: Sequence[CostSummary]


class Orders:
    """Caches searched orders by key and sizes, and the latest unsearched order of each key."""

    def __init__(self) -> None:
        self._kept: LRUCache[tuple[Key, StepSizes | None], Order] = LRUCache(MAX_ORDERS)
        self._seen: LRUCache[tuple[Key, StepSizes], None] = LRUCache(MAX_ORDERS)
        self._policies: dict[bool, Policy] = {}  # of the latest search, with and without a backward
        self._searches = 0

    def clear(self) -> None:
        self._kept.clear()
        self._policies.clear()
        self._searches = 0

    def searched_for(self, key: Key, sizes: StepSizes) -> Order | None:
        return self._kept.get((key, sizes))

    def close_enough(
        self, key: Key, summaries: Sequence[CostSummary], has_bubbles: bool, memory_limit: int
    ) -> Order | None:
        """Finds an order that fits in memory at these costs, and is about as quick as a new one."""
        for order in [self._kept[entry] for entry in list(self._kept) if entry[0] == key][::-1]:
            pairs = list(zip(summaries, order.summaries, strict=True))
            growth = max(1, *(_growth(*pair) for pair in pairs))
            peak = order.step.timeline.fullest.at_peak
            grown = (
                size * growth if "activations" in name else size for name, size in peak.items()
            )
            if sum(grown) <= memory_limit and (not has_bubbles or _are_close(pairs, order)):
                return order
        return None

    def policy_to_follow(self, key: Key, sizes: StepSizes) -> Policy | None:
        """Returns the latest search's policy, or None if this step needs a full search."""
        deserves = self.has_seen(key, sizes) or self._searches < _SEARCHES
        return None if deserves else self._policies.get(key[1])

    def has_seen(self, key: Key, sizes: StepSizes) -> bool:
        return (key, sizes) in self._seen

    def note_seen(self, key: Key, sizes: StepSizes) -> None:
        self._seen[key, sizes] = None

    def add(self, key: Key, order: Order, was_searched: bool) -> None:
        self._kept[key, order.sizes if was_searched else None] = order
        self.note_seen(key, order.sizes)
        if was_searched:
            self._policies[key[1]] = order.step.timeline.policy
            self._searches += 1


def _growth(new: CostSummary, old: CostSummary) -> float:
    """The largest factor by which a tensor has grown, which bounds the growth of the peak."""
    return max(now / then for now, then in zip(new.nbytes, old.nbytes, strict=True) if then)


def _are_close(pairs: list[tuple[CostSummary, CostSummary]], order: Order) -> bool:
    moved = [math.fsum(map(abs, map(operator.sub, new.seconds, old.seconds))) for new, old in pairs]
    totals = [sum(old.seconds) for _, old in pairs]
    if is_large(order.step.microbatches):
        return sum(moved) <= _LARGE_TOLERANCE * sum(totals)
    return all(change <= _TOLERANCE * total for change, total in zip(moved, totals, strict=True))


def is_large(microbatches: Sequence[TracedMicrobatch]) -> bool:
    return sum(len(traced.analysis.trace.layers) for traced in microbatches) >= _LARGE_STEP
