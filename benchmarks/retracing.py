"""How much of a run on varied data goes to tracing and scheduling. Run it on two ranks."""

import argparse
import random
import resource
import time

import torch
import torch.distributed as dist
from mixed_data import MODELS
from tqdm import trange
from workload import make_optimizer

import optimus_fx
from optimus_fx import Parallel, Plan
from optimus_fx.capture.cache import TraceCache
from optimus_fx.runtime.engine import Engine
from optimus_fx.runtime.programs import Programs

TARGET = 0.05


def timed(function, seconds: list[float]):
    def call(*args, **options):
        start = time.perf_counter()
        result = function(*args, **options)
        seconds[-1] += time.perf_counter() - start
        return result

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--microbatches", type=int, default=4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    build, make = MODELS[options.model]
    compiled = optimus_fx.compile(build(), Plan(llm=Parallel(pp=2)))
    optimizer, rng = make_optimizer(compiled.parameters()), random.Random(0)

    # All that `step` does before its first kernel, and the part of it that a known step is spared.
    preparing, compiling, whole, memory = [], [], [], []
    Engine.prepare = timed(Engine.prepare, preparing)
    for owner, name in ((TraceCache, "_trace"), (Engine, "_extend_layout"), (Programs, "compile")):
        setattr(owner, name, timed(getattr(owner, name), compiling))
    for _ in trange(options.steps, disable=dist.get_rank() > 0, mininterval=30):
        batch = [make(rng) for _ in range(options.microbatches)]
        dist.barrier()
        preparing.append(0.0)
        compiling.append(0.0)
        start = time.perf_counter()
        compiled.step(batch)
        optimizer.step()
        optimizer.zero_grad()
        whole.append(time.perf_counter() - start)
        memory.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
    if dist.get_rank() == 0:
        print(compiled.table(view="traces"))
        half = options.steps // 2
        for name, steps in (("first", slice(half)), ("last", slice(half, None))):
            own, total = sum(compiling[steps]), sum(whole[steps])
            before_kernels = sum(preparing[steps]) / total
            print(
                f"{options.model}, {name} {len(whole[steps])} steps: {own:.1f} s of {total:.1f} s, "
                f"{own / total:.1%}; with guards and agreement {before_kernels:.1%}. "
                f"Peak memory so far: {memory[steps][-1]:.2f} GiB."
            )
        print(f"Target {TARGET:.0%} of the last: {'met' if own / total < TARGET else 'MISSED'}.")


if __name__ == "__main__":
    main()
