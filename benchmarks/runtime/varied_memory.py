"""Each rank's resident memory while a tiny Qwen3-VL trains on batches that never repeat.

Run it on two ranks. Anything that is kept for each new size shows as growth.
"""

import argparse
import random
import re
import time
from pathlib import Path

import torch

import optimus_fx
from benchmarks.harness import ranks
from benchmarks.runtime.fine_tuning import PLANS
from benchmarks.workloads.llava import make_optimizer
from benchmarks.workloads.varied_images import TINY, microbatch, qwen3_vl

REPORTED_STEPS = 50, 100, 250, 500


def resident_mib() -> float:
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=PLANS, default="PP=2")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--microbatches", type=int, default=2, help="of each replica")
    options = parser.parse_args()
    torch.set_num_threads(1)
    compiled = optimus_fx.compile(qwen3_vl(TINY), PLANS[options.layout])
    optimizer, rng = make_optimizer(compiled.parameters()), random.Random(compiled.dp_rank)

    ranks.say(f"\nResident MiB of each rank, {options.layout}:")
    start = time.perf_counter()
    for step in range(1, options.steps + 1):
        compiled.step([microbatch(TINY, rng) for _ in range(options.microbatches)])
        optimizer.step()
        optimizer.zero_grad()
        if step in REPORTED_STEPS or step == options.steps:
            sizes = ", ".join(f"{mib:.0f}" for mib in ranks.gather(resident_mib()))
            ranks.say(f"Step {step}: {sizes}, after {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
