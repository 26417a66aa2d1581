"""The checks by name, and the order and time in which they run."""

import functools
import gc
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import triton

from benchmarks.gpu_check import (
    correctness,
    fine_tuning,
    neighbours,
    numerics,
    plans,
    rates,
    steady,
    two_ranks,
)
from benchmarks.gpu_check.crash import crash
from benchmarks.gpu_check.processes import Check, run_checks
from benchmarks.gpu_check.timings import report
from benchmarks.gpu_check.training import llava, microbatch
from optimus_fx import explain

BUDGET_SECONDS = 14 * 60  # on one GPU
# When each part must have ended, in seconds from the start. One that ends early leaves its time.
_ENDS = {"first": 150, "together": 360, "alone": 460, "fine-tuning": 720, "timings": 835}
_TABLE_SECONDS = 40  # no table of timings starts with less time left
_TWO_RANK_SECONDS = 600  # for each check
_SMOKE_PATIENCE = 2

FIRST = Check("whole-step", numerics.whole_step)
TOGETHER = [
    Check("kernels", correctness.check_all),
    *(Check(name, functools.partial(plans.as_threads, llm)) for name, llm in plans.PLANS.items()),
    Check("padding", numerics.padding),
    Check("windows", numerics.windows),
    Check("attention-dropout", numerics.attention_dropout),
    Check("master-weights", numerics.master_weights),
    Check("repeat-interleave", numerics.repeat_interleave),
    Check("synchronizations", steady.synchronizations),
    Check("peak-memory", steady.peak_memory),
]
ALONE = [Check("new-lengths", steady.new_lengths)]  # it reads the clock


def _timings(profile: Path, deadline: float, device: torch.device) -> None:
    rates.write(profile, rates.of_device(device))
    print(f"Wrote {profile}, for `optimus-fx simulate JOB --profile FILE`.")
    report(device, has_time=lambda: time.monotonic() < deadline - _TABLE_SECONDS)


def _benchmark(case: str, device: torch.device) -> None:
    from benchmarks.runtime import compare  # a peer that cannot be imported fails only this

    brief = ["--rounds=1", "--fills=full", "--splits=1", "--tuning-rounds=1"]
    sys.argv[1:] = [case, *(brief if device.type == "cpu" else [])]
    compare.main()


def _of_two_ranks(profile: Path) -> list[Check]:
    return [
        Check("two-ranks", functools.partial(two_ranks.check_training, profile), ranks=2),
        Check("padding-tp", functools.partial(numerics.padding, tp=2), ranks=2),
        Check("same-kernels", neighbours.same_kernels, ranks=2),
        Check("replicated-weights", neighbours.replicated_weights, ranks=2),
        Check("own-gpu", neighbours.own_gpu, ranks=2),
        Check("outside-memory", neighbours.outside_memory, ranks=2),
        Check("flat-copies", neighbours.flat_copies, ranks=2),
        Check("crash", crash),  # it starts its own ranks
        Check("speed-pp", functools.partial(_benchmark, "pp"), ranks=2),
        Check("speed-tp", functools.partial(_benchmark, "tp"), ranks=2),
    ]


NAMES = [
    *(check.name for check in (FIRST, *TOGETHER, *ALONE)),
    "fine-tuning",
    "timings",
    *(check.name for check in _of_two_ranks(Path())),
]


def _prepare_to_fork() -> None:
    """Pays once for the imports and caches that every check of a smoke run needs."""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    if not torch.version.cuda:  # with a CUDA build, a trace starts autograd's threads
        explain(llava(), None, microbatch(0))
    gc.freeze()


def run(names: Sequence[str], smoke: bool, profile: Path, start: float) -> list[str]:
    """Runs the checks with these names, and returns those that did not pass."""
    device, failures = torch.device("cpu" if smoke else "cuda"), []
    hardware = "a CPU, so the times mean nothing" if smoke else torch.cuda.get_device_name()
    print(f"torch {torch.__version__} and triton {triton.__version__}, on {hardware}.")
    ends = {part: start + end * (_SMOKE_PATIENCE if smoke else 1) for part, end in _ENDS.items()}
    if len(names) == 1:
        ends = dict.fromkeys(ends, max(ends.values()))
    if smoke:
        _prepare_to_fork()

    def run_part(checks: list[Check], deadline: float, at_once: int = 1) -> None:
        chosen = [check for check in checks if check.name in names]
        failures.extend(run_checks(chosen, device, deadline, at_once))

    run_part([FIRST], ends["first"])
    run_part(TOGETHER, ends["together"], at_once=max((os.cpu_count() or 1) * 3 // 4, 2))
    run_part(ALONE, ends["alone"])
    if "fine-tuning" in names and not fine_tuning.compare(device, ends["fine-tuning"]):
        failures.append("fine-tuning")
    timings = Check("timings", functools.partial(_timings, profile, ends["timings"]))
    run_part([timings], ends["timings"])
    print(f"\nOne device took {time.monotonic() - start:.0f} s; the limit is {BUDGET_SECONDS} s.")
    for check in _of_two_ranks(profile) if smoke or torch.cuda.device_count() > 1 else ():
        run_part([check], time.monotonic() + _TWO_RANK_SECONDS)
    return failures
