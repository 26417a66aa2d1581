"""Times optimus_fx and its peers in alternating training steps, on two ranks.

Run it through `make bench`, which also limits the CPUs' link for the tensor-parallel case.
`make gpu-check` runs it on two GPUs, with a larger model.
"""

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from megatron_peer import megatron_step
from pipelining_peer import pipelining_step
from tabulate import tabulate
from workload import DEVICE, ON_GPU, Batch, encoder_share, llava, make_batch, make_optimizer

import optimus_fx
from optimus_fx import Parallel, Plan

Step = Callable[[], float]

FILLS = ("none", "coarse", "fine", "full")
WARM_UP_ROUNDS = 2
LOSS_TOLERANCE = 3e-2 if ON_GPU else 1e-4  # a GPU trains in bfloat16
# What is faster, than what, and by how much at least. "peer" is the fastest peer.
TARGETS = {
    "pp": [("fill=full", "peer", 1.15)],
    "tp": [("fill=full", "peer", 1.2), ("fill=fine", "fill=none", 1.08)],
}


def peers(case: str, batch: Batch) -> dict[str, Step]:
    if case == "pp":
        return {
            f"pipelining 1F1B, {n}+{8 - n} layers": pipelining_step(batch, n) for n in (2, 3, 4)
        }
    return {
        "Megatron TP": megatron_step(batch, shard_encoder=True),
        "Megatron TP, encoder replicated": megatron_step(batch, shard_encoder=False),
    }


def product_step(compiled: optimus_fx.CompiledModel, batch: Batch) -> Step:
    optimizer = make_optimizer(compiled.parameters())
    batch = {name: tensor.cpu() for name, tensor in batch.items()}  # its guards read it there

    def step() -> float:
        loss = compiled.step(batch)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def alternate(steps: dict[str, Step], rounds: int) -> dict[str, list[float]]:
    """Seconds of each step. All train from the same weights, so their losses must stay equal."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(WARM_UP_ROUNDS + rounds):
        losses = {}
        for name, step in steps.items():
            dist.barrier()
            start = time.perf_counter()
            losses[name] = step()
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
        if dist.get_rank() == 1 and not _are_equal(list(losses.values())):
            raise SystemExit(f"The losses differ: {losses}")
    return {name: own[WARM_UP_ROUNDS:] for name, own in seconds.items()}


def _are_equal(losses: list[float]) -> bool:
    return all(math.isclose(loss, losses[0], rel_tol=LOSS_TOLERANCE) for loss in losses)


def speedup(seconds: dict[str, list[float]], fast: str, slow: str) -> tuple[float, str]:
    """The median of the rounds' ratios, and that with their range as text."""
    ratios = [theirs / own for own, theirs in zip(seconds[fast], seconds[slow], strict=True)]
    median = statistics.median(ratios)
    return median, f"{median:.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def report(case: str, seconds: dict[str, list[float]]) -> None:
    medians = {name: statistics.median(own) for name, own in seconds.items()}
    peer = min((name for name in seconds if not name.startswith("fill=")), key=medians.get)
    rows = [(name, medians[name], speedup(seconds, name, peer)[1]) for name in seconds]
    print(tabulate(rows, (f"{case.upper()}=2", "seconds", "against the best peer"), floatfmt=".2f"))
    for fast, slow, target in TARGETS[case]:
        slow = peer if slow == "peer" else slow
        if fast not in seconds or slow not in seconds:
            continue
        ratio, text = speedup(seconds, fast, slow)
        verdict = "met" if ratio >= target else "MISSED"
        print(f"{fast} against {slow}: {text}; target {target}x {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=TARGETS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--fills", nargs="+", choices=FILLS, default=FILLS)
    parser.add_argument("--tables", action="store_true", help="print each schedule's summary")
    options = parser.parse_args()

    torch.set_num_threads(1)
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    share, batch = encoder_share(), make_batch(options.microbatches)
    llm = Parallel(**{options.case: 2})
    compiled = {
        f"fill={fill}": optimus_fx.compile(
            llava(), Plan(llm=llm, microbatches=options.microbatches, fill=fill)
        )
        for fill in options.fills
    }
    steps = peers(options.case, batch) | {k: product_step(c, batch) for k, c in compiled.items()}
    seconds = alternate(steps, options.rounds)
    if dist.get_rank() == 0:
        for model in compiled.values() if options.tables else ():
            print(model.table(), end="\n\n")
        print(f"\n{os.cpu_count()} cores. The encoder is {share:.0%} of an eager step.")
        report(options.case, seconds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
