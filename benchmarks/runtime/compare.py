"""Times optimus_fx and its peers in alternating training steps.

Run it through `make bench`, which also limits the CPUs' link for the tensor-parallel case.
`make gpu-check` runs it on two GPUs, with a larger model. `one-rank` needs no torchrun.
"""

import argparse
import gc
import os
import time

import torch
import torch.distributed as dist

import optimus_fx
from benchmarks.harness import ranks
from benchmarks.harness.contender import Contender
from benchmarks.harness.timing import Tuning, alternate
from benchmarks.peers.data_parallel import own_share
from benchmarks.runtime.cases import CASES, FILLS, FLOOR, LAYOUTS, PEERS, ours
from benchmarks.runtime.results import Results, tables
from benchmarks.workloads.llava import DEVICE, ON_GPU, Workload, encoder_share, make_optimizer
from optimus_fx import Plan


def product(
    workload: Workload, layout: str, fill: str
) -> tuple[Contender, optimus_fx.CompiledModel]:
    share = own_share(workload.microbatches) if layout == "DP=2" else workload.microbatches
    batch = [{name: own.cpu() for name, own in one.items()} for one in share]  # for its guards
    plan = Plan(llm=LAYOUTS[layout], microbatches=len(batch), fill=fill)
    compiled = optimus_fx.compile(workload.model(), plan)
    optimizer = make_optimizer(compiled.parameters(), workload.learning_rate)
    label = ours(layout, fill)
    return Contender(label, lambda: compiled.step(batch), optimizer, compiled.parameters), compiled


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("case", choices=CASES)
    add("--rounds", type=_count, default=9)
    add("--microbatches", type=_count)
    add("--fills", nargs="+", choices=FILLS, help="for the case's first layout")
    add("--peers", nargs="*", choices=PEERS, help="in place of the case's own")
    add("--layouts", nargs="+", choices=LAYOUTS, help="some of the case's own")
    add("--splits", type=_count, default=3, help="stage splits to time for each schedule")
    add("--tuning-rounds", type=_count, default=2, help="steps to time for each of those")
    add("--no-memory", action="store_true", help="skip the step that measures peak memory")
    add("--tables", action="store_true", help="print each schedule's summary")
    options = parser.parse_args()

    case = CASES[options.case]
    for name in ("microbatches", "fills", "peers", "layouts"):
        if getattr(options, name) is None:
            setattr(options, name, getattr(case, name))
    if int(os.environ.get("WORLD_SIZE", 1)) != case.ranks:
        parser.error(f"{options.case} needs `torchrun --nproc-per-node {case.ranks}`")
    if unknown := set(options.layouts) - set(case.layouts):
        parser.error(f"{options.case} has the layouts {case.layouts}, and not {unknown}")
    dealt = {FLOOR, "ddp", "fsdp", "fsdp-reshard", "DP=2"} & {*options.peers, *options.layouts}
    if dealt and options.microbatches % case.ranks:
        parser.error(f"{', '.join(sorted(dealt))}: the number of microbatches must be even")
    return options


def main() -> None:
    options, start = parse(), time.monotonic()
    case = CASES[options.case]
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    torch.set_num_threads(1)
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    if case.ranks > 1:
        dist.init_process_group("nccl" if ON_GPU else "gloo")
    workload = case.workload(options.microbatches)
    ranks.say(
        f"\n{case.title}, {' and '.join(options.layouts)}: {options.microbatches} microbatches, "
        f"{options.rounds} rounds, {os.cpu_count()} cores."
    )
    if options.case in ("pp", "tp"):
        ranks.say(f"The encoder is {encoder_share():.0%} of an eager step.")

    tuning = Tuning(options.splits, options.tuning_rounds)
    contenders = {name: peer for name in options.peers if (peer := PEERS[name](workload, tuning))}
    compiled = []
    for layout in options.layouts:
        for fill in options.fills if layout == case.layouts[0] else ["full"]:
            contenders[ours(layout, fill)], model = product(workload, layout, fill)
            compiled.append(model)
    gc.collect()  # of the settings that lost, before it can fall in a timed step

    steps = {name: own.step for name, own in contenders.items()}
    seconds, difference = alternate(steps, options.rounds, drifting=[FLOOR])
    weighed = {} if ON_GPU or options.no_memory else contenders
    peaks = {name: own.peak_bytes() for name, own in weighed.items()}
    labels = {name: own.label for name, own in contenders.items()}
    if ranks.rank() == 0:
        for model in compiled if options.tables else ():
            print(f"\n{model.table()}")
        print(f"\n{tables(case, Results(labels, seconds, peaks))}\n")
        print(
            f"The losses agree within {difference:.0e}. It took {time.monotonic() - start:.0f} s."
        )
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
