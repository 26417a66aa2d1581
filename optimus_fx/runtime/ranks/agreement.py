"""What ranks tell each other before a step, so that a difference is an error and not a hang."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from optimus_fx.capture.loss import LabelCounts, average_counts
from optimus_fx.errors import BatchError, CaptureError, PlanError
from optimus_fx.plan import divisors


@dataclass(frozen=True)
class Start:
    """What ranks that may share a batch say first. `unknown` are the microbatches to trace,
    and `seed` is the one from which the rank draws on the host."""

    checksums: list[dict[str, int]]
    unknown: set[int] = field(default_factory=set)
    seed: int = 0


@dataclass(frozen=True)
class Report:
    """The `bytes` hold one flag for each parameter, or for `training`, each module."""

    trainable: bytes
    training: bytes
    labels: list[LabelCounts]  # of each microbatch
    single_only: str | None
    gradients: bytes
    may_reach_more: bool  # through an opaque module
    loss_dtype: torch.dtype
    seed: int
    is_compiled: bool
    has_stale_features: bool
    is_profiled: bool


_MUST_AGREE = {
    "trainable": "they have different parameters frozen",
    "training": "they have different modules in training mode",
}


def loss_scalars(reports: Sequence[Report]) -> dict[str, float]:
    """What turns the microbatches' losses into that of one batch. Takes a report a replica."""
    microbatches = [counts for report in reports for counts in report.labels]
    return {**average_counts(microbatches), "loss_scale": 1 / len(microbatches)}


def check_reports(reports: Sequence[Report], replica_size: int) -> None:
    for rank, report in enumerate(reports):
        if report.single_only and (len(report.labels) > 1 or len(reports) > replica_size):
            raise CaptureError(report.single_only)
        for name, meaning in _MUST_AGREE.items():
            if getattr(report, name) != getattr(reports[0], name):
                raise PlanError(
                    f"Ranks 0 and {rank} disagree: {meaning}. Do the same on all ranks."
                )


def check_starts(reports: Sequence[Start], replica_size: int) -> None:
    for rank, report in enumerate(reports):
        first = rank - rank % replica_size
        if report.checksums != reports[first].checksums:
            raise BatchError(
                f"Ranks {first} and {rank} are in one LLM replica, but their batches differ in "
                f"{_difference(reports[first].checksums, report.checksums)}. Shard the data by "
                "compiled.dp_rank and compiled.dp_size, and seed any shuffling or augmentation."
            )


def replica_sizes(reports: Sequence[Start]) -> list[int]:
    """Those at which all ranks of each replica have the same batch."""
    return [
        size
        for size in divisors(len(reports))
        if all(
            r.checksums == reports[rank - rank % size].checksums for rank, r in enumerate(reports)
        )
    ]


def _difference(first: list[dict[str, int]], second: list[dict[str, int]]) -> str:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        for name in one | other:
            if one.get(name) != other.get(name):
                return f"{name} of microbatch {index}"
    return f"the number of microbatches, {len(first)} and {len(second)}"
