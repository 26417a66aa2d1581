"""Starts the scheduler from a profile whose kernel times are all twice too long, and lets it learn.

Run it through `make bench-learning`, which limits the link, as in the tensor-parallel benchmark.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch
from tabulate import tabulate

import optimus_fx
from benchmarks.harness import ranks
from benchmarks.harness.contender import Contender
from benchmarks.harness.timing import alternate, speedup
from benchmarks.workloads import variants
from benchmarks.workloads.llava import llava, make_optimizer
from optimus_fx import Parallel, Plan

PLAN = Plan(llm=Parallel(tp=2), encoder=Parallel())
LEARNING_STEPS = 8
RIGHT, STUCK = "right profile", "wrong profile, not learning"


def write_profiles(batch: list, right: Path, wrong: Path) -> None:
    compiled = optimus_fx.compile(llava(), PLAN)
    for _ in range(3):
        compiled.step(batch, profile=True)
    compiled.profile.save(right)
    ranks.say(f"\n{compiled.profile}")
    content = json.loads(right.read_text())
    doubled = {key: 2 * seconds for key, seconds in content["segments"].items()}
    wrong.write_text(json.dumps(content | {"segments": doubled, "scale": 2 * content["scale"]}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    batch = variants.plain(4).microbatches
    with tempfile.TemporaryDirectory() as folder:
        right, wrong = Path(folder, "right.json"), Path(folder, "wrong.json")
        write_profiles(batch, right, wrong)
        starts = {RIGHT: right, STUCK: wrong, "wrong profile, learning": wrong}
        models = {
            name: optimus_fx.compile(llava(), PLAN, profile=at) for name, at in starts.items()
        }
    models[STUCK]._engine.learner.is_due = lambda _: False

    def step_of(compiled: optimus_fx.CompiledModel):
        optimizer = make_optimizer(compiled.parameters())
        return Contender("", lambda: compiled.step(batch), optimizer, compiled.parameters).step

    steps = {name: step_of(compiled) for name, compiled in models.items()}
    seconds = alternate(steps, rounds, warm_up=LEARNING_STEPS).seconds
    rows = [
        (
            name,
            statistics.median(own),
            speedup(seconds, RIGHT, name)[1],
            models[name]._engine.learner.switches,
        )
        for name, own in seconds.items()
    ]
    ranks.say(
        "\n" + tabulate(rows, ("", "seconds", "over the right one's", "switches"), floatfmt=".2f")
    )


if __name__ == "__main__":
    main()
