"""On two ranks, training equals eager over NCCL. It adds the link's rates to the profile."""

import contextlib
import functools
import tempfile
from pathlib import Path

import torch
from faults import BeforeProducts
from mixtures import mixtral
from models import llava, microbatch, steps_of
from parity import train_compiled, train_eager

import optimus_fx
from benchmarks.gpu_check import rates
from optimus_fx import Parallel, Plan
from optimus_fx.compiler.planning import empty_layout
from optimus_fx.cost.hardware import cluster_of
from optimus_fx.runtime.ranks.launch import join
from optimus_fx.runtime.timing.links import measure_links

PLANS = [
    Plan(llm=Parallel(tp=2)),
    Plan(llm=Parallel(pp=2)),
    Plan(llm=Parallel(dp=2)),
    Plan(llm=Parallel(tp=2), sequence_parallel=True),
    Plan(llm=Parallel(tp=2), encoder=Parallel(tp=2), kernels="triton"),
    Plan(llm=Parallel(pp=2), chunks=2, kernels="triton"),
    Plan(llm=Parallel(pp=2), schedule="zero-bubble", recompute="full"),
    Plan(llm=Parallel(ep=2)),
    Plan(llm=Parallel(fsdp=True), memory_limit=4 << 30),
    Plan(llm=Parallel(fsdp=True)),
    Plan(llm=Parallel(cp=2, fsdp=True)),
]


def check_a_long_run(rank: int, steps: list, checkpoint: Path) -> None:
    """In bfloat16: a step that fails on one rank, a profile, and a save in the background."""

    def fail() -> None:
        if rank == 1:
            raise torch.OutOfMemoryError("made up")

    plan = Plan(llm=Parallel(tp=2), dtype=torch.bfloat16, sequence_parallel=True)
    compiled = optimus_fx.compile(llava(), plan)
    optimizer = torch.optim.AdamW(compiled.parameters(), fused=True)
    train_compiled(compiled, steps[:1], lambda _: optimizer)
    compiled.save(checkpoint, optimizer, background=True)
    with contextlib.suppress(RuntimeError), BeforeProducts(fail):
        compiled.step(steps[1])
    expected = train_compiled(compiled, steps[1:], lambda _: optimizer)
    compiled.load(checkpoint, optimizer)
    actual = train_compiled(compiled, steps[1:], lambda _: optimizer)
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-2, atol=0)
    compiled.step(steps[0], profile=True)
    if rank == 0:
        print(compiled.profile)


def check_training(profile: Path, device: torch.device) -> None:
    world, steps = join(), steps_of(microbatch, 4)
    eager = functools.cache(lambda build: train_eager(build(), steps))
    for plan in PLANS if device.type == "cuda" else PLANS[:1]:
        build = mixtral if plan.llm.ep > 1 else llava
        history, weights = eager(build)
        actual = train_compiled(optimus_fx.compile(build(), plan), steps)
        torch.testing.assert_close(actual[0], history, rtol=1e-4, atol=0, check_device=False)
        if world.rank == 0:
            torch.testing.assert_close(actual[1], dict(weights), rtol=1e-3, atol=2e-5)
            print(f"Equal to eager: {plan.llm}, {plan.schedule}, kernels={plan.kernels!r}.")

    with tempfile.TemporaryDirectory() as own:
        check_a_long_run(world.rank, steps, Path(world.exchange(own, world.everyone)[0]))

    layout = empty_layout(PLANS[0], cluster := cluster_of(world.device, world.size))
    link = measure_links(world, layout, cluster.hardware(layout.llm).links).tensor
    if world.rank == 0:
        own = {"server_bandwidth": link.bandwidth, "server_latency": link.latency}
        rates.append(profile, own | {"tensor_slowdown": link.slowdown})
