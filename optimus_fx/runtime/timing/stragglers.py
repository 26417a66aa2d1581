"""Names the ranks and links that hold a step up."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_SLOW_RANK = 1.25
_SLOW_LINK = 2.5
_LATE_SHARE = 0.1  # of the step
_LEAST_LATE_SECONDS = 0.05


class RankTimes(NamedTuple):
    totals: Mapping[int, tuple[float, float]]  # measured and predicted seconds, by signature
    waited: float  # for the last rank to begin the step


class LinkRate(NamedTuple):
    ranks: tuple[int, int]
    rate: float  # bytes a second
    expected: float


class Straggler(NamedTuple):
    """`ranks` is one rank, or the two ends of a link."""

    ranks: tuple[int, ...]
    reason: str


def find_stragglers(
    ranks: Sequence[RankTimes], links: Sequence[LinkRate], step_seconds: float
) -> list[Straggler]:
    """Slow ranks, late ranks and slow links, the worst of each first."""
    found = [
        Straggler((rank,), f"Rank {rank} computes {ratio:.1f} times as slowly as the others.")
        for rank, ratio in _worst(_slowness(ranks), _SLOW_RANK)
    ]
    usual = statistics.median_high(own.waited for own in ranks)
    lateness = [usual - own.waited for own in ranks]
    found += [
        Straggler((rank,), f"Rank {rank} began the step {late:.2f} s late. Check its data loader.")
        for rank, late in _worst(lateness, max(_LATE_SHARE * step_seconds, _LEAST_LATE_SECONDS))
    ]
    for index, _ in _worst([link.expected / link.rate for link in links], _SLOW_LINK):
        (first, second), rate, expected = links[index]
        reason = (
            f"The link between ranks {first} and {second} carries {rate / 1e6:,.0f} MB/s, "
            f"where {expected / 1e6:,.0f} MB/s is usual."
        )
        found.append(Straggler((first, second), reason))
    return found


def _worst(values: Sequence[float], limit: float) -> list[tuple[int, float]]:
    return sorted((item for item in enumerate(values) if item[1] > limit), key=lambda x: -x[1])


def _slowness(ranks: Sequence[RankTimes]) -> list[float]:
    """Against other ranks on the same segments, since predictions err by segment. Ranks that have
    none in common are compared by how far they miss their predictions."""
    ratios: dict[int, list[float]] = defaultdict(list)
    for own in ranks:
        for signature, (measured, predicted) in own.totals.items():
            ratios[signature] += [measured / predicted] if predicted else []
    usual = {key: statistics.median_low(own) for key, own in ratios.items() if len(own) > 1}
    overall = [_ratio(own.totals, dict.fromkeys(own.totals, 1.0)) for own in ranks]
    typical = statistics.median_low([ratio for ratio in overall if ratio] or [1.0])
    slowness = [
        _ratio(own.totals, usual) or alone / typical
        for own, alone in zip(ranks, overall, strict=True)
    ]
    # In noise each rank is the slower one on some segments.
    middle = statistics.median_low([ratio for ratio in slowness if ratio] or [1.0])
    return [ratio / middle for ratio in slowness]


def _ratio(totals: Mapping[int, tuple[float, float]], usual: Mapping[int, float]) -> float:
    pairs = [(own[0], own[1] * usual[key]) for key, own in totals.items() if key in usual]
    expected = sum(seconds for _, seconds in pairs)
    return sum(seconds for seconds, _ in pairs) / expected if expected else 0.0
