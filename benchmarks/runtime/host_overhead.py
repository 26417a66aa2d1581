"""Python's time for a step of a 7B LLaVA on varied batches, beside that step as simulated on GPUs.

The model has the 7B's layers, so its graphs make the same calls, on tiny tensors. The time is the
main thread's CPU time. The host pass and the checksums also read the batch, so what they take
longer at its real size is timed on a shallow model, and added.

gloo reduces on threads that share the cores with the main one, which NCCL does not. So the step is
also timed with PyTorch's fake backend for the tensor-parallel group, which takes the same calls.
"""

import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend
from tabulate import tabulate

import optimus_fx
from benchmarks.harness import ranks
from benchmarks.workloads.narrow import narrow_llava, narrow_microbatch
from optimus_fx import Parallel, Plan
from optimus_fx.capture.batch import split
from optimus_fx.cost.hardware import GPUS
from optimus_fx.runtime.records import Mode
from optimus_fx.simulator.job_file import read_job
from optimus_fx.simulator.simulation import simulate

JOB = read_job(Path(__file__).parents[2] / "examples" / "jobs" / "llava-7b.toml")
LAYOUTS = {"DP=16": Parallel(), "DP=8, PP=2": Parallel(pp=2), "DP=8, TP=2": Parallel(tp=2)}
SIDE, ROUNDS, WARM_UP = 24, 7, 3


def host_seconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The busiest rank's, over alternating calls."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(WARM_UP + ROUNDS):
        for name, call in calls.items():
            start = time.thread_time()
            call()
            seconds[name].append(time.thread_time() - start)
    return {
        name: max(ranks.gather(statistics.median(own[WARM_UP:]))) for name, own in seconds.items()
    }


def rows(name: str, llm: Parallel) -> Iterator[list[object]]:
    plan = Plan(llm=llm, encoder=Parallel(), chunks=1)
    count = JOB.batch * llm.pp * llm.tp // JOB.cluster.gpus
    torch.manual_seed(0)
    deep = optimus_fx.compile(narrow_llava(JOB.llm.layers, JOB.encoders["clip"].layers), plan)
    rng = random.Random(0)

    def varied(least: int, most: int, side: int = 2) -> list[dict[str, torch.Tensor]]:
        return [narrow_microbatch(rng.randint(least, most), side) for _ in range(count)]

    world, learner = deep._engine.world, deep._engine.learner
    learner.is_due = lambda _: False  # four steps in a hundred are timed, and scheduled anew
    deep.step(varied(8, 20))  # it makes the groups, which a patch would undo

    def step(groups: dict | None = None) -> None:
        with mock.patch.dict(world._groups, groups or {}):
            deep.step(varied(8, 20))

    def read(
        shallow: optimus_fx.CompiledModel, batches: Iterator[list[dict[str, torch.Tensor]]]
    ) -> None:
        """All that a step does with the batch's tensors on the host."""
        microbatches = split(next(batches), 1)
        shallow._engine._context().record(microbatches, Mode(True, is_dry=True)).gathered()
        for microbatch in microbatches if llm.pp * llm.tp > 1 else ():
            microbatch.checksums()

    calls = {name: step}
    for label, tokens in (("real", JOB.llm.tokens), ("tiny", 14)):
        side = SIDE if label == "real" else 2
        shallow = optimus_fx.compile(narrow_llava(2, 2, side), plan)
        batches = [varied(tokens * 4 // 7, tokens * 10 // 7, side) for _ in range(WARM_UP + ROUNDS)]
        shallow._engine.prepare(functools.partial(split, batches[0], 1), Mode(True))
        calls[label] = functools.partial(read, shallow, iter(batches))
    if llm.tp > 1:
        fake = {("tensor", world.everyone): dist.new_group(backend="fake")}
        calls[f"{name}, fake backend"] = lambda: step(groups=fake)
    graph = host_seconds(calls)
    reading = max(graph.pop("real") - graph.pop("tiny"), 0)
    jobs = (replace(JOB, cluster=replace(gpu, gpus=JOB.cluster.gpus)) for gpu in GPUS.values())
    steps = [
        simulate(job.with_plan(llm=llm, encoder=Parallel(), chunks=1)).timeline.seconds
        for job in jobs
    ]
    for label, seconds in graph.items():
        shares = [f"{(seconds + reading) / step:.0%} of {step:.2f} s" for step in steps]
        yield [label, count, seconds, reading, *shares]


def main() -> None:
    torch.set_num_threads(1)
    table = [row for item in LAYOUTS.items() for row in rows(*item)]
    headers = "", "microbatches", "step s", "more at real size", *GPUS
    ranks.say(f"\n{tabulate(table, headers, floatfmt='.3f')}")


if __name__ == "__main__":
    main()
