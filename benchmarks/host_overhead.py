"""Python's time for a step of a 7B LLaVA, beside that step as simulated on GPUs.

The model has the 7B's layers, so its graphs make the same calls, on tiny tensors. The time is the
main thread's CPU time. Guards and checksums read the batch, so they are timed at its real size.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import ranks
import torch
from narrow import narrow_llava, narrow_microbatch
from tabulate import tabulate

import optimus_fx
from optimus_fx import Parallel, Plan
from optimus_fx.batch import split
from optimus_fx.cost.hardware import GPUS
from optimus_fx.files.jobs import read_job
from optimus_fx.jobs.simulation import simulate

JOB = read_job(Path(__file__).parent.parent / "examples" / "jobs" / "llava-7b.toml")
LAYOUTS = {"DP=16": Parallel(), "DP=8, PP=2": Parallel(pp=2), "DP=8, TP=2": Parallel(tp=2)}
SIDE, ROUNDS = 24, 5


def host_seconds(call: Callable[[], object]) -> float:
    """The busiest rank's."""
    seconds = []
    for _ in range(1 + ROUNDS):
        start = time.thread_time()
        call()
        seconds.append(time.thread_time() - start)
    return max(ranks.gather(statistics.median(seconds[1:])))


def row(name: str, llm: Parallel) -> list[object]:
    plan = Plan(llm=llm, encoder=Parallel(), chunks=1)
    count = JOB.batch * llm.pp * llm.tp // JOB.cluster.gpus
    torch.manual_seed(0)
    deep = optimus_fx.compile(narrow_llava(JOB.llm.layers, JOB.encoders["clip"].layers), plan)
    tiny = [narrow_microbatch()] * count
    deep._engine.learner.is_due = lambda _: False
    graph = host_seconds(lambda: deep.step(tiny))
    deep._engine.learner.is_due, deep._engine.learner.learn = lambda _: True, lambda *_: None
    timed = host_seconds(lambda: deep.step(tiny))

    shallow = optimus_fx.compile(narrow_llava(2, 2, SIDE), plan)
    real = [narrow_microbatch(JOB.llm.tokens, SIDE) for _ in range(count)]
    guards = host_seconds(lambda: shallow._engine.prepare(lambda: split(real, 1), True))
    shares = []
    for gpu in GPUS.values():
        job = replace(JOB, cluster=replace(gpu, gpus=JOB.cluster.gpus))
        step = simulate(job.with_plan(llm=llm, encoder=Parallel(), chunks=1)).timeline.seconds
        shares.append(f"{(graph + guards) / step:.0%} of {step:.2f} s")
    return [name, count, graph, guards, timed - graph, *shares]


def main() -> None:
    torch.set_num_threads(1)
    rows = [row(*item) for item in LAYOUTS.items()]
    headers = "", "microbatches", "graph s", "guards s", "more if timed", *GPUS
    ranks.say(f"\nThe target is under 50%.\n{tabulate(rows, headers, floatfmt='.3f')}")


if __name__ == "__main__":
    main()
