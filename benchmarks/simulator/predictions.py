"""Sets the simulator's step time and peak memory beside measured ones, on two CPU ranks.

Run it through `make bench-predictions`, which also limits the link for the tensor-parallel case.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from tabulate import tabulate

import optimus_fx
from benchmarks.harness.peak_memory import peak_bytes
from benchmarks.runtime.cases import FILLS
from benchmarks.workloads.llava import Batch, llava, make_batch, make_optimizer
from optimus_fx import Parallel, Plan

HEADERS = ("", "measured s", "from start-up", "from a profile", "measured MiB", "predicted")


def compare(plan: Plan, batch: Batch, rounds: int) -> tuple:
    """Profiles and steps alternate, since a shared machine's speed drifts."""
    compiled = optimus_fx.compile(llava(), plan)
    optimizer = make_optimizer(compiled.parameters())
    compiled.step(batch)
    optimizer.step()
    at_start_up, seconds, errors = compiled.explanation.step_seconds, [], []
    for _ in range(rounds):
        optimizer.zero_grad()
        compiled.calibrate(batch)
        dist.barrier()
        start = time.perf_counter()
        compiled.step(batch)
        seconds.append(time.perf_counter() - start)
        errors.append(compiled.explanation.step_seconds / seconds[-1] - 1)
    median, memory = statistics.median(seconds), peak_bytes(compiled, optimizer, batch)
    return (
        f"fill={plan.fill}",
        median,
        f"{at_start_up / median - 1:+.0%}",
        f"{statistics.median(errors):+.0%} ({min(errors):+.0%} to {max(errors):+.0%})",
        round(memory / 2**20),
        f"{compiled.explanation.peak_memory_bytes / memory - 1:+.0%}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=("pp", "tp"))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    llm, batch = Parallel(**{options.case: 2}), make_batch(4)
    rows = [compare(Plan(llm=llm, microbatches=4, fill=f), batch, options.rounds) for f in FILLS]
    if dist.get_rank() == 0:
        print(f"\n{options.case.upper()}=2.")
        print(tabulate(rows, HEADERS, floatfmt=".2f"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
