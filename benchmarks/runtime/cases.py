"""What is compared with what."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.harness.contender import Contender
from benchmarks.harness.timing import Tuning
from benchmarks.peers.data_parallel import ddp, eager, fsdp
from benchmarks.peers.dtensor import best_dtensor
from benchmarks.peers.megatron import best_megatron
from benchmarks.peers.pipelining import SCHEDULES, best_pipeline
from benchmarks.workloads import variants
from benchmarks.workloads.llava import Workload
from optimus_fx import Parallel

FILLS = ("none", "coarse", "fine", "full")
FLOOR = "floor"

LAYOUTS = {
    "PP=2": Parallel(pp=2),
    "TP=2": Parallel(tp=2),
    "DP=2": Parallel(),
    "One rank": Parallel(),
}
PEERS: dict[str, Callable[[Workload, Tuning], Contender | None]] = {
    **{name: partial(best_pipeline, schedule) for name, schedule in SCHEDULES.items()},
    "megatron": best_megatron,
    "dtensor": best_dtensor,
    "eager": lambda workload, _: eager(workload),
    FLOOR: lambda workload, _: eager(workload),
    "ddp": lambda workload, _: ddp(workload),
    "fsdp": lambda workload, _: fsdp(workload, reshard=False),
    "fsdp-reshard": lambda workload, _: fsdp(workload, reshard=True),
}


def ours(layout: str, fill: str = "full") -> str:
    return f"{layout}, fill={fill}"


class Comparison(NamedTuple):
    title: str
    against: tuple[str, ...]  # the fastest of these
    is_cost: bool = False  # whether the ratio is our time over theirs, rather than our speed-up
    fill: str = "full"


class Case(NamedTuple):
    title: str
    workload: Callable[[int], Workload]
    layouts: tuple[str, ...]  # the first is the one that comparisons and --fills are about
    peers: tuple[str, ...]
    comparisons: tuple[Comparison, ...] = ()
    fills: tuple[str, ...] = ("full",)
    microbatches: int = 4
    ranks: int = 2


_BOTH = "PP=2", "DP=2"
CASES = {
    "pp": Case(
        "LLaVA",
        variants.plain,
        ("PP=2",),
        (*SCHEDULES, FLOOR),
        (
            Comparison("1F1B", ("1f1b",)),
            Comparison("Best other schedule", ("interleaved", "zbv", "dualpipev")),
            Comparison("Time over the floor's", (FLOOR,), is_cost=True),
            Comparison("Gain of filling", (ours("PP=2", "none"),)),
        ),
        FILLS,
    ),
    "tp": Case(
        "LLaVA",
        variants.plain,
        ("TP=2",),
        ("megatron", "dtensor"),
        (
            Comparison("Megatron-style TP", ("megatron",)),
            Comparison("DTensor TP", ("dtensor",)),
            Comparison("Gain of filling", (ours("TP=2", "none"),)),
            Comparison("The paper's filling", (ours("TP=2", "none"),), fill="fine"),
            Comparison("Gain without filling", ("megatron",), fill="none"),
        ),
        FILLS,
    ),
    "one-rank": Case(
        "LLaVA",
        variants.plain,
        ("One rank",),
        ("eager",),
        (Comparison("Gain of the compiler alone", ("eager",)),),
        ranks=1,
    ),
    "dp": Case("LLaVA", variants.plain, ("DP=2", "PP=2"), ("fsdp", "fsdp-reshard", "ddp")),
    "frozen": Case("LLaVA with a frozen encoder", variants.frozen, _BOTH, ("1f1b", "fsdp", "ddp")),
    "two-encoders": Case("LLaVA with Whisper", variants.two_encoders, _BOTH, ("fsdp", "ddp")),
    "skewed": Case("LLaVA with skewed image counts", variants.skewed, _BOTH, ("fsdp", "ddp")),
    # Two contenders take 18 GB, so each peer gets a run of its own.
    "smolvlm": Case("SmolVLM-256M", variants.smolvlm, ("PP=2",), ("ddp",), microbatches=2),
}
