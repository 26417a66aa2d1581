"""Adds up the counts of all of a step's microbatches."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from optimus_fx.capture.record import Count, CountName
from optimus_fx.errors import CaptureError


def count_totals(microbatches: Sequence[Sequence[Count]]) -> list[float]:
    """Returns the sum of each group of counts, in the order of the groups' names."""
    return [sum(count.value for count in counts) for counts in _groups(microbatches).values()]


def _groups(microbatches: Sequence[Sequence[Count]]) -> dict[CountName, list[Count]]:
    groups: dict[CountName, list[Count]] = defaultdict(list)
    shared = _shared_names(microbatches)
    for count in (count for counts in microbatches for count in counts):
        groups[shared[count.name]].append(count)
    for counts in groups.values():
        if len(given := {count.value for count in counts if count.use == "given"}) > 1:
            raise CaptureError(
                f"The loss divides a sum by a number from the batch, such as num_items_in_batch, "
                f"which is {min(given):g} in one microbatch and {max(given):g} in another. Give "
                "each the count of the whole step, over all replicas, or leave it out."
            )
    return {name: groups[name] for name in sorted(groups)}


def pooled_values(
    microbatches: Sequence[Sequence[Count]], sums: Sequence[float], in_step: int
) -> list[list[float]]:
    """Returns, for each microbatch, the values that its graph takes in place of its counts.
    `sums` are the `count_totals` of all the microbatches `in_step`, which have the same groups."""
    shared = _shared_names(microbatches)
    totals = dict(zip(sorted(set(shared.values())), sums, strict=False))

    def pooled(count: Count) -> float:
        total = totals[shared[count.name]] or 1.0  # with nothing to count, the sum is 0 too
        return {
            "sum": in_step,
            "mean": in_step * count.value / total,
            "count": total + count.offset,
            "reciprocal": 1 / total,
            "given": count.value,
        }[count.use]

    return [list(map(pooled, counts)) for counts in microbatches]


def _shared_names(microbatches: Sequence[Sequence[Count]]) -> dict[CountName, CountName]:
    """Maps each name to its group. A head's counts are one group if no microbatch has two."""
    names: dict[object, dict[CountName, None]] = defaultdict(dict)
    most: dict[object, int] = defaultdict(int)
    repeats: dict[Any, set[int]] = defaultdict(set)  # of counts that differ only in their ordinal
    for used in {tuple(count.name for count in counts) for counts in microbatches}:
        for name in used:
            names[name[:2]][name] = None
            most[name[:2]] = max(most[name[:2]], sum(name[:2] == other[:2] for other in set(used)))
        for same, number in Counter(name[:3] for name in used if name.ordinal).items():
            repeats[same].add(number)
    unclear = {name[:2] for name, numbers in repeats.items() if len(numbers) > 1}
    for key, alike in names.items():
        if len(alike) > most[key] > 1 or key in unclear:
            raise CaptureError(
                f"Microbatches take different sets of means from {min(alike).head or 'one head'}, "
                "so it is unclear which share a count. Compute the same terms in each, with -100 "
                "or a mask of zeros for the labels that it lacks."
            )
    return {n: min(alike) if most[key] == 1 else n for key, alike in names.items() for n in alike}
