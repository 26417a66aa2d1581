"""What following the batch gains, on two ranks: shares by cost, and the frozen encoder's cache."""

import argparse
import random
import statistics
from dataclasses import replace
from unittest import mock

import torch
import torch.distributed as dist

import optimus_fx
from benchmarks.harness.timing import WARM_UP_ROUNDS, alternate, speedup
from benchmarks.workloads.llava import llava, make_batch, make_optimizer, microbatches_of
from benchmarks.workloads.mixed_data import SKEWED, llava_microbatch
from optimus_fx import Parallel, Plan
from optimus_fx.schedule import search, shares

PLAN = Plan(llm=Parallel(pp=2), encoder=Parallel())


def stepper(compiled, batches):
    optimizer = make_optimizer(compiled.parameters())

    def step() -> float:
        loss = compiled.step(next(batches))
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def skew(rounds: int) -> dict:
    """An even share gives the encoder's copies the microbatches in turn. All else is searched."""
    batch = [llava_microbatch(random.Random(seed), count) for seed, count in enumerate(SKEWED)]
    in_turn = {
        "by_load": shares.even,
        "by_llm_span": lambda passes, _: shares.even(passes),
        "nearby": lambda *_: (),
    }
    with mock.patch.multiple(search, **in_turn):
        even = optimus_fx.compile(llava(), PLAN, example=batch)
    by_cost = optimus_fx.compile(llava(), PLAN, example=batch)
    return {
        name: stepper(own, iter([batch] * (WARM_UP_ROUNDS + rounds)))
        for name, own in {"an even share": even, "shared by cost": by_cost}.items()
    }


def second_epoch(rounds: int) -> dict:
    """Each timed step has images from the first epoch, in new company."""
    data = make_batch(8)
    generator, size = torch.Generator().manual_seed(0), len(data["labels"]) // 2
    orders = list(torch.arange(2 * size).split(size))
    orders += [
        torch.randperm(2 * size, generator=generator)[:size] for _ in range(WARM_UP_ROUNDS + rounds)
    ]
    batches = [microbatches_of({k: t[rows] for k, t in data.items()}) for rows in orders]
    steps = {}
    for name, capacity in {"no cache": None, "encoder_cache": 2**30}.items():
        model = llava()
        model.model.vision_tower.requires_grad_(False)
        compiled = optimus_fx.compile(model, replace(PLAN, encoder_cache=capacity))
        steps[name] = stepper(compiled, iter(batches))
        for _ in range(2):  # the first epoch
            steps[name]()
    return steps


def main() -> None:
    cases = {"skew": skew, "second-epoch": second_epoch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    steps = cases[options.case](options.rounds)
    seconds = alternate(steps, options.rounds).seconds
    if dist.get_rank() == 0:
        for name, own in seconds.items():
            print(f"{name}: {statistics.median(own):.2f} s")
        print(f"Speed-up: {speedup(seconds, *reversed(seconds))[1]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
