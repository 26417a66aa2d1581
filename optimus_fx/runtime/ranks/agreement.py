"""What ranks tell each other before a step, so that a difference is an error and not a hang."""

import contextlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from optimus_fx.capture.batch import Microbatch
from optimus_fx.capture.loss.totals import count_totals, pooled_values
from optimus_fx.capture.record import Count
from optimus_fx.errors import BatchError, CaptureError, PlanError
from optimus_fx.plan import divisors
from optimus_fx.runtime.balance import is_uneven
from optimus_fx.runtime.ranks.exchanges import MAX_POLLED
from optimus_fx.runtime.ranks.world import World


@dataclass(frozen=True)
class Start:
    """A rank's first message of a step. `unknown` are the microbatches to trace, and `seed` seeds
    its random numbers on the host."""

    checksums: list[dict[str, int]]
    unknown: set[int] = field(default_factory=set)
    seed: int = 0


@dataclass(frozen=True)
class Report:
    """A rank's state. Each `bytes` has a flag per parameter, or for `training`, per module."""

    trainable: bytes
    training: bytes
    counts: list[tuple[Count, ...]]  # of each microbatch that is no padding
    single_only: str | None
    must_not_cut: bool  # a dict was cut, but that changes the loss
    gradients: bytes
    may_reach_more: bool  # through an opaque module
    loss_dtype: torch.dtype
    metrics: tuple[str, ...]
    unpooled: dict[str, str]  # why each of the model's other scalars is left out
    predicted: tuple[str, ...]
    seed: int
    is_compiled: bool
    has_stale_features: bool
    is_profiled: bool
    milliseconds: int | None  # of its microbatches, if they may move to other replicas
    signatures: tuple[int, ...]  # of its microbatches' exchanges, if replicas run in lockstep


class Agreement(NamedTuple):
    """What the ranks' reports add up to."""

    microbatches: int  # in all replicas
    pooled: list[list[float]]  # the counts that each of this replica's microbatches takes
    gradients: bytes
    may_reach_more: bool
    loss_dtype: torch.dtype
    metrics: tuple[str, ...]
    unpooled: dict[str, str]
    seed: int  # rank 0's
    is_compiled: bool
    is_profiled: bool
    is_uneven: bool  # whether moving microbatches between replicas may pay
    needs_padding: bool = False  # before the replicas make the same exchanges


_FLAGS = 10  # how many of a poll's numbers come before the counts
_MUST_AGREE = {
    "trainable": "they have different parameters frozen",
    "training": "they have different modules in training mode",
    "predicted": "they ask predict for different outputs",
}


def begin_step(
    world: World, cut: Callable[[], list[Microbatch]], changes: Mapping[str, int]
) -> list[Microbatch]:
    """Collective. Returns the microbatches. A replica with no data borrows one as padding, since it
    must still gather weights and reduce gradients in step with the others. `changes` counts the
    writes to each parameter since the last step."""
    microbatches: list[Microbatch] = []

    def describe() -> tuple[int, int]:
        microbatches.extend(cut())
        return len(microbatches), zlib.crc32(repr(changes).encode())

    sizes, checksums = zip(*world.agree(describe), strict=True)
    if len(set(checksums)) > 1:
        rank = next(at for at, checksum in enumerate(checksums) if checksum != checksums[0])
        of_ranks = world.exchange(changes, world.everyone)
        name, _ = min(of_ranks[0].items() ^ of_ranks[rank].items())
        raise PlanError(
            f"Ranks 0 and {rank} have changed {name} differently since the last step, and each "
            "holds only a piece of it. Make every change, and step the optimizer, on every rank."
        )
    if all(sizes):
        return microbatches
    if not any(sizes):
        raise BatchError("The batch is an empty list on every rank. Pass at least one microbatch.")
    lender = sizes.index(max(sizes))
    offered = microbatches[0].portable() if world.rank == lender else None
    lent = world.exchange(offered, world.everyone)
    return microbatches or [replace(Microbatch.of(lent[lender]), is_padding=True)]


def by_poll(
    world: World, report: Report | None, changes: Mapping[str, int], replica: tuple[int, ...]
) -> Agreement | None:
    """Collective. Agrees in one small all-reduce, or returns None if any rank's step is unusual."""
    same, numbers = b"", [1.0]
    if report and not (report.must_not_cut or report.has_stale_features or report.single_only):
        with contextlib.suppress(CaptureError):  # `of_reports` raises it on every rank
            if len(totals := count_totals(report.counts)) <= MAX_POLLED - _FLAGS:
                names = {tuple(count.name for count in counts) for counts in report.counts}
                given = {x for counts in report.counts for x in counts if x.use == "given"}
                flags = report.trainable, report.training, report.gradients, report.loss_dtype
                outputs = report.metrics, report.unpooled, report.predicted, report.signatures
                same = repr((sorted(names), sorted(given), changes, flags, outputs)).encode()
                numbers = [0, not report.is_compiled, report.is_profiled, report.may_reach_more]
                numbers += divmod(report.seed if world.rank == 0 else 0, 2**32)
                load = report.milliseconds or 0
                own = [report.milliseconds is None, load, load**2, len(report.counts), *totals]
                numbers += own if world.rank == replica[0] else []
    sums = world.poll(same, numbers)
    if sums is None or sums[0] or report is None:
        return None
    is_new, is_profiled, may_reach_more, seed_high, seed_low = map(int, sums[1:6])
    must_stay, *loads, count = map(int, sums[6:_FLAGS])
    return Agreement(
        microbatches=count,
        pooled=pooled_values(report.counts, sums[_FLAGS:], count),
        gradients=report.gradients,
        may_reach_more=bool(may_reach_more),
        loss_dtype=report.loss_dtype,
        metrics=tuple(name for name in report.metrics if name not in report.unpooled),
        unpooled=report.unpooled,
        seed=seed_high * 2**32 + seed_low,
        is_compiled=not is_new,
        is_profiled=bool(is_profiled),
        is_uneven=not must_stay
        and is_uneven(world.size // len(replica), loads[0], loads[1], count),
    )


def of_reports(reports: Sequence[Report], replica: tuple[int, ...]) -> Agreement:
    """Adds up every rank's report, or raises what is wrong with them."""
    _check_reports(reports, len(replica))
    counts = [counts for report in reports[:: len(replica)] for counts in report.counts]
    first = sum(len(report.counts) for report in reports[: replica[0] : len(replica)])
    pooled = pooled_values(counts, count_totals(counts), len(counts))
    loads: Any = [report.milliseconds for report in reports[:: len(replica)]]
    metrics = {name for report in reports for name in report.metrics}
    unpooled = {name: why for report in reports for name, why in report.unpooled.items()}
    return Agreement(
        microbatches=len(counts),
        pooled=pooled[first : first + len(reports[replica[0]].counts)],
        gradients=bytes(map(any, zip(*{report.gradients for report in reports}, strict=True))),
        may_reach_more=any(report.may_reach_more for report in reports),
        loss_dtype=reports[0].loss_dtype,
        metrics=tuple(sorted(metrics - unpooled.keys(), key=str)),
        unpooled=unpooled,
        seed=reports[0].seed,
        is_compiled=all(report.is_compiled for report in reports),
        is_profiled=any(report.is_profiled for report in reports),
        is_uneven=None not in loads
        and is_uneven(len(loads), sum(loads), sum(x**2 for x in loads), len(counts)),
        needs_padding=len({report.signatures for report in reports}) > 1,
    )


def _check_reports(reports: Sequence[Report], replica_size: int) -> None:
    for rank, report in enumerate(reports):
        if len(report.counts) != len(reports[first := rank - rank % replica_size].counts):
            raise BatchError(
                f"Ranks {first} and {rank} are in one LLM replica, but only one has an empty list."
            )
        if report.single_only and sum(len(own.counts) for own in reports) > replica_size:
            raise CaptureError(report.single_only)
        for name, meaning in _MUST_AGREE.items():
            if getattr(report, name) != getattr(reports[0], name):
                raise PlanError(
                    f"Ranks 0 and {rank} disagree: {meaning}. Do the same on all ranks."
                )


def check_starts(starts: Sequence[Start], replica_size: int) -> None:
    for rank, start in enumerate(starts):
        first = rank - rank % replica_size
        if start.checksums != starts[first].checksums:
            raise BatchError(
                f"Ranks {first} and {rank} are in one LLM replica, but their batches differ in "
                f"{_difference(starts[first].checksums, start.checksums)}. Shard the data by "
                "compiled.dp_rank and compiled.dp_size, and seed any shuffling or augmentation."
            )


def replica_sizes(starts: Sequence[Start]) -> list[int]:
    """Returns the sizes at which all ranks of each replica have the same batch."""
    return [
        size
        for size in divisors(len(starts))
        if all(s.checksums == starts[rank - rank % size].checksums for rank, s in enumerate(starts))
    ]


def _difference(first: list[dict[str, int]], second: list[dict[str, int]]) -> str:
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        for name in left | right:
            if left.get(name) != right.get(name):
                return f"{name} of microbatch {index}"
    return f"the number of microbatches, {len(first)} and {len(second)}"
