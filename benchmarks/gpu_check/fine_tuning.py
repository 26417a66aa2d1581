"""Times a Qwen3-VL on images that never repeat, beside eager and `torch.compile`.

Each contender has its own process, so one that fails or is slow to compile can be left behind.
"""

import contextlib
import functools
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from unittest import mock

import torch
from parity import label_count
from tabulate import tabulate

import optimus_fx
from benchmarks.gpu_check import processes
from benchmarks.harness.contender import Contender, accumulate
from benchmarks.harness.timing import LOSS_TOLERANCE, speedup
from benchmarks.workloads import varied_images
from benchmarks.workloads.llava import Batch, make_optimizer
from benchmarks.workloads.varied_images import TINY, Sizes, microbatch, qwen3_vl

Step = Callable[[int], tuple[float, float]]  # from a step's number to its loss and seconds
Results = dict[str, list[tuple[float, float]]]

OURS = "optimus_fx"
SIZES = Sizes(8, 2048, 8, 1024, 32000, 16, (600, 3000), (20, 80), (100, 400))  # 0.75B parameters
# Steps take these in turn. On small images the GPU waits for the host.
_PATCHES = {"Small images": SIZES.patches, "Large images": (2500, 7000)}
_HEADS = 16
_MICROBATCHES = 2
_WARM_UP_SHARE = 0.7  # of the time that there is


def _trainer(name: str, device: torch.device) -> Step:
    is_gpu, batch = device.type == "cuda", list[Batch]()
    sizes = SIZES if is_gpu else TINY
    with mock.patch.object(varied_images, "HEADS", _HEADS if is_gpu else 4), device:
        model = qwen3_vl(sizes)
    # cuDNN's attention builds a plan for each new length, which makes eager five times as slow.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Dynamo would take most of the smoke run's time.
    forward = torch.compile(model, dynamic=True) if name == "torch.compile" and is_gpu else model

    def loss_of(one: Batch) -> torch.Tensor:
        inputs = {key: tensor.to(device) for key, tensor in one.items()}
        share = label_count(one) / sum(map(label_count, batch))
        return forward(**inputs, use_cache=False).loss * share

    def run_eager() -> torch.Tensor:
        return accumulate(map(loss_of, batch))

    run = functools.partial(optimus_fx.compile(model).step, batch) if name == OURS else run_eager
    contender = Contender(name, run, make_optimizer(model.parameters()), model.parameters)

    def step(number: int) -> tuple[float, float]:
        rng = random.Random(number)
        patches = list(_PATCHES.values())[number % len(_PATCHES)] if is_gpu else sizes.patches
        batch[:] = [microbatch(sizes._replace(patches=patches), rng) for _ in range(_MICROBATCHES)]
        start = time.perf_counter()
        return contender.step(), time.perf_counter() - start  # reading the loss awaits the GPU

    return step


def _serve(build: Callable[[], Step], pipe: Connection) -> None:
    step = build()
    while True:
        pipe.send([step(number) for number in pipe.recv()])


def race(
    builders: Mapping[str, Callable[[], Step]],
    device: torch.device,
    warm_up: int,
    rounds: int,
    deadline: float,
) -> Results:
    """All warm up at once, and then take turns. Returns the steps of those that stayed in."""
    results: Results = {name: [] for name in builders}
    pipes, workers = {}, {}

    def collect(name: str, seconds: float, ask: range | None = None) -> None:
        fault = "ran out of time"
        try:
            if ask:
                pipes[name].send(ask)
            if pipes[name].poll(max(seconds, 0)):
                results[name] += pipes[name].recv()
                return
        except (EOFError, OSError):
            fault = "failed"
        print(f"{name} {fault} after {len(results.pop(name))} steps, and is left out.", flush=True)
        processes.stop(workers.pop(name))

    with contextlib.ExitStack() as on_exit:
        on_exit.callback(lambda: [processes.stop(worker) for worker in workers.values()])
        for name, build in builders.items():
            pipes[name], theirs = multiprocessing.Pipe()
            pipes[name].send(range(warm_up))
            workers[name] = processes.start(device, _serve, build, theirs)
            theirs.close()
        warm = deadline - (1 - _WARM_UP_SHARE) * (deadline - time.monotonic())
        for name in builders:
            collect(name, warm - time.monotonic())
        for number in range(warm_up, warm_up + rounds):
            for name in list(results):
                # One that compiles again may take only half of the time that is left.
                collect(name, (deadline - time.monotonic()) / 2, range(number, number + 1))
    return results


def report(results: Results, warm_up: int, title: str = "") -> bool:
    """Prints the table. Returns whether optimus_fx ran, and had eager's losses if eager ran."""
    seconds = {name: [time for _, time in steps[warm_up:]] for name, steps in results.items()}
    if OURS not in results:
        return False
    rows, agrees = [], True
    for name, steps in results.items():
        pairs = zip(steps, results[OURS], strict=True)
        differences = [abs(loss / ours - 1) for (loss, _), (ours, _) in pairs]
        agrees &= name == "torch.compile" or all(one < LOSS_TOLERANCE for one in differences)
        own = [1e3 * one for one in seconds[name]]
        spread = f"{statistics.median(own):.0f} ({min(own):.0f}-{max(own):.0f})"
        ratio, first = speedup(seconds, OURS, name)[1], sum(time for _, time in steps[:warm_up])
        rows.append((name, spread, ratio, f"{first:.1f}", f"{max(differences):.0e}"))
    headers = title, "ms a step", f"{OURS} against it", "warm-up s", "loss difference"
    print(tabulate(rows, headers, disable_numparse=True))
    return agrees


def compare(device: torch.device, deadline: float) -> bool:
    warm_up, rounds = (4, 12) if device.type == "cuda" else (1, 1)
    names = OURS, "eager", "torch.compile"
    builders = {name: functools.partial(_trainer, name, device) for name in names}
    print(f"\nMedians and ranges of {rounds} alternating steps, after {warm_up} to warm up.")
    kinds, passed = len(_PATCHES), True
    results = race(builders, device, kinds * warm_up, kinds * rounds, deadline)
    for first, title in enumerate(_PATCHES):
        passed &= report({name: x[first::kinds] for name, x in results.items()}, warm_up, title)
    print(f"[{'pass' if passed else 'FAIL'}] fine-tuning", flush=True)
    return passed
