"""Times optimus_fx against plain DDP, fine-tuning a Qwen3-VL on batches that never repeat.

Run it on two ranks. All take the same batches in alternating steps. A step's time covers all but
making its batch, which is a data loader's work. BENCHMARK_SIZE=smoke takes a tiny model.
"""

import argparse
import contextlib
import functools
import os
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch.nn.parallel import DistributedDataParallel

import optimus_fx
from benchmarks.harness import ranks
from benchmarks.harness.contender import Contender, accumulate
from benchmarks.harness.timing import LOSS_TOLERANCE, Seconds, speedup
from benchmarks.peers.chain import IGNORED
from benchmarks.workloads.llava import DEVICE, ON_GPU, SIZE, Batch, make_optimizer
from benchmarks.workloads.varied_images import FINE_TUNING, SAMPLES, TINY, microbatch, qwen3_vl
from optimus_fx import Parallel, Plan

warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # torch 2.11 needs it

SIZES = TINY if SIZE == "smoke" else FINE_TUNING
RANKS = 2
PLANS = {"DP=2": Plan(), "PP=2": Plan(llm=Parallel(pp=2)), "TP=2": Plan(llm=Parallel(tp=2))}
PEER = "DDP"
WARM_UP_STEPS = 4


def label_count(one: Batch) -> int:
    return int((one["labels"][:, 1:] != IGNORED).sum())


def ddp(batch: list[Batch]) -> Contender:
    """Each rank takes every other microbatch, as from a sampler that does not look at sizes."""
    model = qwen3_vl(SIZES)
    wrapped = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)

    def losses() -> Iterator[torch.Tensor]:
        # With these weights, the mean of the ranks' losses is the mean over all label tokens.
        share, mean = batch[ranks.rank() :: RANKS], sum(map(label_count, batch)) / RANKS
        for index, one in enumerate(share, 1):
            inputs = {name: tensor.to(DEVICE) for name, tensor in one.items()}
            with contextlib.nullcontext() if index == len(share) else wrapped.no_sync():
                yield wrapped(**inputs, use_cache=False).loss * (label_count(one) / mean)

    optimizer = make_optimizer(model.parameters())
    return Contender(
        PEER, lambda: accumulate(losses()), optimizer, model.parameters, keeps_gradients=True
    )


def product(layout: str, batch: list[Batch]) -> Contender:
    compiled = optimus_fx.compile(qwen3_vl(SIZES), PLANS[layout])
    return Contender(
        f"optimus_fx, {layout}",
        lambda: compiled.step(batch[compiled.dp_rank :: compiled.dp_size]),
        make_optimizer(compiled.parameters()),
        compiled.parameters,
    )


def timed(function: Callable[[], ranks.Item]) -> tuple[ranks.Item, float]:
    """Its result, and the seconds until the last rank has one."""
    ranks.barrier()
    start = time.perf_counter()
    result = function()
    ranks.barrier()
    return result, time.perf_counter() - start


def table(seconds: Seconds, differences: dict[str, list[float]]) -> str:
    steady = {name: own[WARM_UP_STEPS:] for name, own in seconds.items()}
    rows = []
    for name, own in steady.items():
        median, ratio = "", ""
        if own:
            median = f"{statistics.median(own):.2f} ({min(own):.2f}-{max(own):.2f})"
            ratio = speedup(steady, name, PEER)[1]
        rows.append(
            (name, median, ratio, f"{seconds[name][0]:.1f}", f"{max(differences[name]):.0e}")
        )
    steps = f"seconds from step {WARM_UP_STEPS + 1}"
    headers = "", steps, "against DDP", "set-up and step 1", "loss difference"
    return tabulate(rows, headers, disable_numparse=True)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--layouts", nargs="*", choices=PLANS, default=list(PLANS), help="with none, DDP alone")
    add("--steps", type=int, default=16)
    add("--samples", type=int, default=16, help="of a step, over both ranks")
    options = parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", 1)) != RANKS:
        parser.error(f"it needs `torchrun --nproc-per-node {RANKS}`")
    if options.steps < 1:
        parser.error("--steps must be 1 or more")
    if options.samples < 1 or options.samples % (RANKS * SAMPLES):
        parser.error(f"--samples must be a positive multiple of {RANKS * SAMPLES}")
    return options


def main() -> None:
    options = parse()
    torch.set_num_threads(1)
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    ranks.say(f"\nQwen3-VL, {options.samples} new samples a step, {os.cpu_count()} cores.")

    batch: list[Batch] = []  # every contender reads it, so each step refills it in place
    builders = [ddp, *(functools.partial(product, layout) for layout in options.layouts)]
    contenders = [timed(functools.partial(build, batch)) for build in builders]
    seconds: Seconds = {contender.label: [] for contender, _ in contenders}
    differences: dict[str, list[float]] = {name: [] for name in seconds}
    rng = random.Random(0)
    for step in range(1, options.steps + 1):
        batch[:] = [microbatch(SIZES, rng) for _ in range(options.samples // SAMPLES)]
        losses = {}
        for contender, set_up in contenders:
            name, (loss, elapsed) = contender.label, timed(contender.step)
            seconds[name].append(elapsed + set_up if step == 1 else elapsed)
            losses[name] = statistics.fmean(ranks.gather(loss))
            differences[name].append(abs(losses[name] / losses[PEER] - 1))
        times = "; ".join(f"{name} {own[-1]:.2f} s" for name, own in seconds.items())
        ranks.say(f"Step {step}: loss {losses[PEER]:.5f}; {times}")

    ranks.say(f"\n{table(seconds, differences)}")
    dist.destroy_process_group()
    if not all(one <= LOSS_TOLERANCE for own in differences.values() for one in own):
        raise SystemExit(f"The losses differ from DDP's by more than {LOSS_TOLERANCE:.0e}.")


if __name__ == "__main__":
    main()
