"""Times optimus_fx against its peers, fine-tuning on batches that never repeat.

Run it on two ranks. All take the same batches in alternating steps. A step's time covers all but
making its batch, which is a data loader's work. BENCHMARK_SIZE=smoke takes a tiny Qwen3-VL.
"""

import argparse
import contextlib
import functools
import os
import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from tabulate import tabulate

import optimus_fx
from benchmarks.harness import ranks
from benchmarks.harness.contender import Contender
from benchmarks.harness.timing import LOSS_TOLERANCE, Seconds, speedup
from benchmarks.peers import hugging_face
from benchmarks.workloads import varied_images
from benchmarks.workloads.llava import DEVICE, LEARNING_RATE, ON_GPU, SIZE, Batch, make_optimizer
from benchmarks.workloads.varied_images import FINE_TUNING, SAMPLES, TINY
from optimus_fx import Parallel, Plan
from optimus_fx.capture import host_pass
from optimus_fx.capture.packing.layers import Layers
from optimus_fx.capture.record import Skipped
from optimus_fx.compiler import keeping
from optimus_fx.runtime.ranks import agreement

SIZES = TINY if SIZE == "smoke" else FINE_TUNING
RANKS = 2
PLANS = {"DP=2": Plan(), "PP=2": Plan(llm=Parallel(pp=2)), "TP=2": Plan(llm=Parallel(tp=2))}
PLANS |= {"EP=2": Plan(llm=Parallel(ep=2)), "EP=2,unfilled": Plan(llm=Parallel(ep=2), fill="none")}
_FSDP = Plan(llm=Parallel(fsdp=True))
# This model's weights are so small beside its activations that by default all stay gathered.
_NOTHING_KEPT = "FSDP=2,resharding"
PLANS |= {"FSDP=2": _FSDP, _NOTHING_KEPT: _FSDP}
PEERS = {"ddp": "DDP", "tuned": "DDP tuned by hand", "tp": "transformers' TP"}
PEERS |= {"ep": "transformers' EP", "ep-tp": "transformers' EP and TP"}
PEERS |= {"fsdp": "FSDP2", "fsdp-kept": "FSDP2, kept", "fsdp-tuned": "FSDP2, kept and tuned"}
WARM_UP_STEPS = 4
# Each turns one optimisation off, with those above it, to show what it gains.
WITHOUT = {
    "no moves": (agreement, "is_uneven", lambda *_: False),
    "nor packed layers": (Layers, "plan", lambda *_: None),
    "nor a packed head": (host_pass, "pack", lambda draft, lines, *_: (lines, Skipped())),
}


class Job(NamedTuple):
    title: str
    model: Callable[[], torch.nn.Module]
    microbatch: Callable[[random.Random], Batch]
    learning_rate: float


def qwen3_vl() -> Job:
    parts = varied_images.qwen3_vl, varied_images.microbatch
    return Job("Qwen3-VL", *(functools.partial(part, SIZES) for part in parts), LEARNING_RATE)


def qwen3_vl_moe() -> Job:
    model = functools.partial(varied_images.qwen3_vl, SIZES, varied_images.EXPERTS)
    return qwen3_vl()._replace(title="Qwen3-VL-MoE", model=model)


def smolvlm() -> Job:
    from benchmarks.workloads import mixed_images  # only this job needs Pillow

    microbatch = functools.partial(mixed_images.microbatch, mixed_images.load_processor())
    return Job("SmolVLM-256M", mixed_images.pretrained, microbatch, 1e-5)


JOBS = {"qwen3-vl": qwen3_vl, "qwen3-vl-moe": qwen3_vl_moe, "smolvlm": smolvlm}


class Data:
    """A step's batch in each contender's form. They keep the lists, which `refill` changes."""

    def __init__(self) -> None:
        self.microbatches: list[Batch] = []
        self.in_turn: list[list[Batch]] = []  # as from a sampler that does not look at sizes
        self.by_hand: list[list[Batch]] = []

    def refill(self, microbatches: list[Batch], is_tuned: bool) -> None:
        self.microbatches[:] = microbatches
        self.in_turn[:] = [microbatches[rank::RANKS] for rank in range(RANKS)]
        samples = (x for own in microbatches for x in varied_images.samples_of(own))
        self.by_hand[:] = hugging_face.dealt_by_hand(list(samples)) if is_tuned else []


def peer(name: str, job: Job, data: Data) -> Contender:
    if name == "ep":
        return hugging_face.expert_parallel(PEERS[name], job.model, data.in_turn, job.learning_rate)
    if name in ("tp", "ep-tp"):
        given = job.model, data.microbatches, job.learning_rate
        degrees = {"ep_size": RANKS} if name == "ep-tp" else {}
        return hugging_face.on_one_batch(PEERS[name], *given, **degrees)
    shares = data.by_hand if name.endswith("tuned") else data.in_turn
    given = PEERS[name], job.model(), shares, job.learning_rate
    if name.startswith("fsdp"):
        return hugging_face.fsdp(*given, reshard=name == "fsdp")
    return hugging_face.ddp(*given)


def product(layout: str, without: int, job: Job, data: Data) -> Contender:
    compiled = optimus_fx.compile(job.model(), PLANS[layout])

    def run() -> torch.Tensor:
        with contextlib.ExitStack() as patches:
            if layout == _NOTHING_KEPT:
                patches.enter_context(mock.patch.object(keeping, "FRUGAL_SHARE", 0))
            for patch in list(WITHOUT.values())[:without]:
                patches.enter_context(mock.patch.object(*patch))
            return compiled.step(data.microbatches[compiled.dp_rank :: compiled.dp_size])

    label = f"  {list(WITHOUT)[without - 1]}" if without else f"optimus_fx, {layout}"
    optimizer = make_optimizer(compiled.parameters(), job.learning_rate)
    return Contender(label, run, optimizer, compiled.parameters)


def timed(function: Callable[[], ranks.Item]) -> tuple[ranks.Item, float]:
    """Its result, and the seconds until the last rank has one."""
    ranks.barrier()
    start = time.perf_counter()
    result = function()
    ranks.barrier()
    return result, time.perf_counter() - start


def table(seconds: Seconds, peaks: dict[str, int], differences: dict[str, list[float]]) -> str:
    steady = {name: own[WARM_UP_STEPS:] for name, own in seconds.items()}
    others = [name for name in seconds if name in PEERS.values() or "unfilled" in name]
    rows = [
        (
            name,
            f"{statistics.median(own):.2f}" if own else "",
            *(speedup(steady, name, other)[1] if own and other != name else "" for other in others),
            f"{peaks[name] / 2**20:.0f}" if name in peaks else "",
            f"{seconds[name][0]:.1f}",
            f"{max(differences[name]):.0e}",
        )
        for name, own in steady.items()
    ]
    against = (f"against {name}" for name in others)
    headers = "", "seconds", *against, "peak MiB", "set-up and step 1", "loss difference"
    return tabulate(rows, headers, disable_numparse=True)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--job", choices=JOBS, default="qwen3-vl")
    add("--peers", nargs="+", choices=PEERS, default=["ddp"])
    add("--layouts", nargs="*", choices=PLANS, default=["DP=2"], help="with none, the peers alone")
    add("--sources", action="store_true", help="also time the first layout without each gain")
    add("--steps", type=int, default=24, help=f"of which the first {WARM_UP_STEPS} warm up")
    add("--samples", type=int, default=16, help="of a step, over both ranks")
    add("--no-memory", action="store_true", help="skip the step that measures peak memory")
    options = parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", 1)) != RANKS:
        parser.error(f"it needs `torchrun --nproc-per-node {RANKS}`")
    if options.steps < 1:
        parser.error("--steps must be 1 or more")
    if options.samples < 1 or options.samples % (RANKS * SAMPLES):
        parser.error(f"--samples must be a positive multiple of {RANKS * SAMPLES}")
    options.is_tuned = any(name.endswith("tuned") for name in options.peers)
    if options.is_tuned and not options.job.startswith("qwen3-vl"):
        parser.error("only Qwen3-VL has a peer that is tuned by hand")
    return options


def main() -> None:
    options = parse()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    torch.set_num_threads(1)
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    job, data = JOBS[options.job](), Data()
    ranks.say(f"\n{job.title}, {options.samples} new samples a step, {os.cpu_count()} cores.")

    builders = [functools.partial(peer, name) for name in options.peers]
    for layout in options.layouts:
        counts = range(1 + len(WITHOUT) * (options.sources and layout == options.layouts[0]))
        builders += [functools.partial(product, layout, count) for count in counts]
    contenders = [timed(functools.partial(build, job, data)) for build in builders]
    seconds: Seconds = {contender.label: [] for contender, _ in contenders}
    differences: dict[str, list[float]] = {name: [] for name in seconds}
    rng = random.Random(0)
    for step in range(1, options.steps + 1):
        microbatches = [job.microbatch(rng) for _ in range(options.samples // SAMPLES)]
        data.refill(microbatches, options.is_tuned)
        losses = []
        for contender, set_up in contenders:
            name, (loss, elapsed) = contender.label, timed(contender.step)
            seconds[name].append(elapsed + set_up if step == 1 else elapsed)
            losses.append(statistics.fmean(ranks.gather(loss)))
            differences[name].append(abs(losses[-1] / losses[0] - 1))
        times = ", ".join(f"{own[-1]:.2f}" for own in seconds.values())
        ranks.say(f"Step {step}: loss {losses[0]:.5f}; seconds {times}")

    weighed = [] if ON_GPU or options.no_memory else [own for own, _ in contenders]
    peaks = {own.label: own.peak_bytes() for own in weighed if not own.label.startswith(" ")}
    ranks.say(f"\n{table(seconds, peaks, differences)}")
    dist.destroy_process_group()
    if not all(one <= LOSS_TOLERANCE for own in differences.values() for one in own):
        raise SystemExit(f"The losses differ by more than {LOSS_TOLERANCE:.0e}.")


if __name__ == "__main__":
    main()
