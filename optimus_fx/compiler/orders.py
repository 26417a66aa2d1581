"""Keeps the orders that steps have been given, and says whether one still holds for a new step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from optimus_fx.compiler.costing import Load
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.ir.sizes import Sizes
from optimus_fx.passes.calls import Lowered
from optimus_fx.schedule.filling import Policy

MAX_ORDERS = 32
Key = tuple[tuple[Lowered, ...], bool]  # the microbatches, and whether the step has a backward
_SEARCHES = 2  # so many steps get the whole search at first, and later any that recurs
_TOLERANCE = 0.1  # of a microbatch's time, that its costs may have moved by


@dataclass(eq=False)
class Order:
    """`module` runs the `step`. Only one that `was_searched` comes to be written as a graph."""

    key: Key
    sizes: Sequence[Sizes]
    loads: Sequence[Load]
    step: CompiledStep
    module: Callable[..., Any]
    was_searched: bool
    uses: int = 0


class Orders:
    def __init__(self) -> None:
        self._kept: dict[Order, None] = {}  # the least recently used comes first
        self._choices: dict[bool, Policy] = {}  # of the latest search, with and without a backward
        self._searches = 0
        self._seen: dict[object, None] = {}

    def clear(self) -> None:
        self._kept.clear()
        self._choices.clear()
        self._searches = 0

    def exact(self, key: Key, sizes: Sequence[Sizes]) -> Order | None:
        """One that was searched for these very sizes."""
        found = (own for own in self._kept if own.was_searched and own.key == key)
        return next((own for own in found if own.sizes == sizes), None)

    def holding(
        self, key: Key, loads: Sequence[Load], is_alone: bool, memory_limit: int
    ) -> Order | None:
        """Any order is correct at any sizes. This one is also about as quick, and fits in memory.
        A replica that `is_alone` on its rank has no bubbles for the sizes to move."""
        for order in reversed(self._kept):
            if order.key != key:
                continue
            pairs = list(zip(loads, order.loads, strict=True))
            growth = max(_growth(*pair) for pair in pairs)
            peak = order.step.timeline.fullest.at_peak
            grown = (
                size * max(growth, 1) if "activations" in name else size
                for name, size in peak.items()
            )
            if sum(grown) <= memory_limit and (is_alone or all(_is_close(*pair) for pair in pairs)):
                return order
        return None

    def choice_to_follow(self, key: Key, sizes: Sequence[Sizes]) -> Policy | None:
        """The latest search's, unless this step deserves its own."""
        has_recurred = (key, tuple(sizes)) in self._seen
        return None if has_recurred or self._searches < _SEARCHES else self._choices.get(key[1])

    def has_seen(self, key: Key, sizes: Sequence[Sizes]) -> bool:
        return (key, tuple(sizes)) in self._seen

    def note(self, order: Order, sizes: Sequence[Sizes]) -> None:
        """That a step with these sizes takes this order."""
        if order not in self._kept and order.was_searched:
            self._choices[order.key[1]] = order.step.timeline.policy
            self._searches += 1
        if order not in self._kept and not order.was_searched:  # one of a kind, to spare memory
            self._kept = {
                own: None for own in self._kept if own.was_searched or own.key != order.key
            }
        order.uses += 1
        _use(self._kept, order)
        _use(self._seen, (order.key, tuple(sizes)))


def _use(kept: dict[Any, None], item: object) -> None:
    kept.pop(item, None)
    kept[item] = None
    if len(kept) > MAX_ORDERS:
        del kept[next(iter(kept))]


def _growth(new: Load, old: Load) -> float:
    """Of the tensor that has grown most, which bounds that of the peak."""
    return max(one / other for one, other in zip(new.nbytes, old.nbytes, strict=True) if other)


def _is_close(new: Load, old: Load) -> bool:
    moved = sum(abs(one - other) for one, other in zip(new.seconds, old.seconds, strict=True))
    return moved <= _TOLERANCE * sum(old.seconds)
