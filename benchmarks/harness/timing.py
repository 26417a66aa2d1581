"""Times training steps in turn, so that a machine's drift falls on all of them alike."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar

from benchmarks.harness import ranks
from benchmarks.harness.contender import Contender
from benchmarks.workloads.llava import ON_GPU

Step = Callable[[], float | None]
Seconds = dict[str, list[float]]
Setting = TypeVar("Setting")

WARM_UP_ROUNDS = 2
LOSS_TOLERANCE = 3e-2 if ON_GPU else 1e-4  # a GPU trains in bfloat16


class Rounds(NamedTuple):
    seconds: Seconds
    loss_difference: float  # the largest relative one, in any round


class Tuning(NamedTuple):
    splits: int  # how many of a schedule's stage splits are timed
    rounds: int


def alternate(
    steps: Mapping[str, Step],
    rounds: int,
    warm_up: int = WARM_UP_ROUNDS,
    drifting: Collection[str] = (),
) -> Rounds:
    """All train from the same weights, so their losses must stay equal.

    Those in `drifting` exchange no gradients, so only their first loss is compared.
    """
    seconds: Seconds = {name: [] for name in steps}
    difference = 0.0
    for index in range(warm_up + rounds):
        losses = {}
        for name, step in steps.items():
            ranks.barrier()
            start = time.perf_counter()
            loss = step()
            ranks.barrier()
            seconds[name].append(time.perf_counter() - start)
            if index == 0 or name not in drifting:
                losses[name] = statistics.fmean(x for x in ranks.gather(loss) if x is not None)
        difference = max(difference, _checked_difference(losses, index))
    # Rank 0's clock, so that all ranks draw the same conclusions.
    return Rounds(ranks.gather({k: own[warm_up:] for k, own in seconds.items()})[0], difference)


def _checked_difference(losses: dict[str, float], index: int) -> float:
    difference = max(losses.values()) / min(losses.values()) - 1
    if difference > LOSS_TOLERANCE or not all(map(math.isfinite, losses.values())):
        raise SystemExit(f"The losses of step {index + 1} differ: {losses}")
    return difference


def speedup(seconds: Seconds, fast: str, slow: str) -> tuple[float, str]:
    """The median of the rounds' ratios, and that with its confidence interval as text."""
    ratios = [theirs / own for own, theirs in zip(seconds[fast], seconds[slow], strict=True)]
    median, (low, high) = statistics.median(ratios), interval(ratios)
    return median, f"{median:.2f}x ({low:.2f}-{high:.2f})"


def interval(values: Sequence[float]) -> tuple[float, float]:
    """The sign test's 95% interval of the median, which assumes nothing of the noise. With fewer
    than six values it is their range, which is less sure."""
    ordered, count = sorted(values), len(values)
    tails = itertools.accumulate(math.comb(count, k) / 2**count for k in range(count))
    dropped = max(sum(tail <= 0.025 for tail in tails) - 1, 0)
    return ordered[dropped], ordered[-1 - dropped]


def fastest(build: Callable[[Setting], Contender], settings: list[Setting], rounds: int) -> Setting:
    """By the shortest of a few steps, since noise only ever adds time."""
    if len(settings) == 1:
        return settings[0]
    contenders = [build(setting) for setting in settings]
    seconds = alternate({own.label: own.step for own in contenders}, rounds, warm_up=1).seconds
    shortest = [min(seconds[own.label]) for own in contenders]
    for own, least in zip(contenders, shortest, strict=True):
        ranks.say(f"Tuning: {least:.3f} s for {own.label}")
    return settings[shortest.index(min(shortest))]
