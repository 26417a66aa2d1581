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
    ranks: tuple[int, ...]  # one rank, or the two ends of a link
    reason: str


def find_stragglers(
    ranks: Sequence[RankTimes], links: Sequence[LinkRate], step_seconds: float
) -> list[Straggler]:
    """Returns slow ranks, late ranks and slow links, the worst of each kind first."""
    stragglers = [
        Straggler((rank,), f"Rank {rank} computes {ratio:.1f} times as slowly as the others.")
        for rank, ratio in _worst(_slowness(ranks), _SLOW_RANK)
    ]
    usual = statistics.median_high(rank.waited for rank in ranks)
    lateness = [usual - rank.waited for rank in ranks]
    stragglers += [
        Straggler((rank,), f"Rank {rank} began the step {late:.2f} s late. Check its data loader.")
        for rank, late in _worst(lateness, max(_LATE_SHARE * step_seconds, _LEAST_LATE_SECONDS))
    ]
    for index, _ in _worst([link.expected / link.rate for link in links], _SLOW_LINK):
        (first, second), rate, expected = links[index]
        reason = (
            f"The link between ranks {first} and {second} carries {rate / 1e6:,.0f} MB/s, "
            f"where {expected / 1e6:,.0f} MB/s is usual."
        )
        stragglers.append(Straggler((first, second), reason))
    return stragglers


def _worst(values: Sequence[float], limit: float) -> list[tuple[int, float]]:
    return sorted(((i, x) for i, x in enumerate(values) if x > limit), key=lambda pair: -pair[1])


def _slowness(ranks: Sequence[RankTimes]) -> list[float]:
    """Returns how much slower each rank is than others on the same segments, since predictions err
    by segment. Ranks that share no segment are compared by how far they miss their predictions."""
    ratios: dict[int, list[float]] = defaultdict(list)
    for rank in ranks:
        for signature, (measured, predicted) in rank.totals.items():
            ratios[signature] += [measured / predicted] if predicted else []
    usual = {key: statistics.median_low(seen) for key, seen in ratios.items() if len(seen) > 1}
    overall = [_ratio(rank.totals, dict.fromkeys(rank.totals, 1.0)) for rank in ranks]
    typical = statistics.median_low([ratio for ratio in overall if ratio] or [1.0])
    slowness = [_ratio(rank.totals, usual) or overall[i] / typical for i, rank in enumerate(ranks)]
    # Noise makes every rank the slower one on some segments, so the median rank counts as 1.
    middle = statistics.median_low([ratio for ratio in slowness if ratio] or [1.0])
    return [ratio / middle for ratio in slowness]


def _ratio(totals: Mapping[int, tuple[float, float]], usual: Mapping[int, float]) -> float:
    """Returns measured over expected seconds, on the segments that have a `usual` ratio."""
    shared = [key for key in totals if key in usual]
    expected = sum(totals[key][1] * usual[key] for key in shared)
    return sum(totals[key][0] for key in shared) / expected if expected else 0.0
