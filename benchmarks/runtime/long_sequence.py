"""Weighs and times a step on one long video, whole on each rank and divided with `cp=2`.

Run it on two ranks. Activations are what the step allocates at its peak, less the gradients.
"""

import os
import random
import statistics

import torch
import torch.distributed as dist
from tabulate import tabulate

import optimus_fx
from benchmarks.harness import ranks
from benchmarks.harness.peak_memory import peak_of
from benchmarks.runtime.fine_tuning import SIZES, timed
from benchmarks.workloads import varied_images
from benchmarks.workloads.llava import Batch, make_optimizer
from optimus_fx import Parallel, Plan

FRAMES, ROUNDS = 16, 3
PLANS = {"One rank": Plan(), "cp=2": Plan(llm=Parallel(cp=2))}


def measure(plan: Plan, batch: Batch) -> tuple[float, float, float]:
    """Returns the loss, the MiB of activations, and the seconds."""
    compiled = optimus_fx.compile(model := varied_images.qwen3_vl(SIZES), plan)
    gradients = sum(weight.nbytes for weight in model.parameters())
    steps = [timed(lambda: compiled.step(batch)) for _ in range(1 + ROUNDS)]
    (optimizer := make_optimizer(compiled.parameters())).zero_grad()
    activations = peak_of(lambda: compiled.step(batch), optimizer, list) - gradients
    return steps[0][0].item(), activations / 2**20, statistics.median(x for _, x in steps[1:])


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    torch.set_num_threads(1)
    batches = {
        f"A video of {FRAMES} frames": varied_images.video(SIZES, FRAMES, random.Random(0)),
        "A fine-tuning microbatch": varied_images.microbatch(SIZES, random.Random(0)),
    }
    rows = []
    for name, batch in batches.items():
        whole, divided = (measure(plan, batch) for plan in PLANS.values())
        assert abs(divided[0] / whole[0] - 1) < 1e-5, "the losses differ"
        cells = [(a, b, b / a) for a, b in zip(whole[1:], divided[1:], strict=True)]
        rows.append((name, batch["input_ids"].numel(), *cells[0], *cells[1]))
    headers = "", "tokens", *(f"{x}, {unit}" for unit in ("MiB", "s") for x in (*PLANS, "ratio"))
    ranks.say(tabulate(rows, headers, floatfmt=".2f"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
