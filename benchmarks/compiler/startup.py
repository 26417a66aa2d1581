"""Seconds from `compile` to the end of the first step, and the memory that compiling takes."""

import argparse
import resource
import time

import torch

import optimus_fx
from benchmarks.harness import ranks
from benchmarks.workloads import variants
from benchmarks.workloads.narrow import narrow_llava, narrow_microbatch
from optimus_fx import Parallel, Plan


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("smolvlm", "narrow"))
    parser.add_argument("--layers", type=int, default=4, help="of each part of the narrow model")
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--cold", action="store_true", help="count what a process does only once")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    plan = Plan(llm=Parallel(pp=2))
    if options.model == "smolvlm":
        workload = variants.smolvlm(options.microbatches)
        model, batch = workload.model(), workload.microbatches
    else:
        # So that imports and process groups do not flatter the larger model. It has another
        # width, since the models of a process share their templates.
        if not options.cold:
            optimus_fx.compile(narrow_llava(2, 2, width=16), plan).step([narrow_microbatch()])
        model = narrow_llava(options.layers, options.layers)
        batch = [narrow_microbatch()] * options.microbatches

    before, start = peak_mib(), time.perf_counter()
    compiled = optimus_fx.compile(model, plan, example=batch)
    compiling, grown = time.perf_counter() - start, max(ranks.gather(peak_mib() - before))
    compiled.step(batch)
    ranks.say(
        f"{vars(options)}: {time.perf_counter() - start:.1f} s to the end of the first step. "
        f"Compiling took {compiling:.1f} s, and raised the peak by {grown:.0f} MiB."
    )


if __name__ == "__main__":
    main()
