"""What two ranks must have in common, and what each may take of the GPUs."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import optimus_fx
from benchmarks.gpu_check.training import llava, microbatch, train
from benchmarks.harness import ranks
from optimus_fx import CompiledModel, Parallel, Plan

_TP = Plan(llm=Parallel(tp=2), encoder=Parallel(tp=2))
_DP, _PP = Plan(llm=Parallel(dp=2)), Plan(llm=Parallel(pp=2))
_GROWTH_MIB = 16


def _after_a_step(plan: Plan) -> tuple[CompiledModel, Callable[[int], None]]:
    """Returns a model that has made one step, and a function that makes a number of others."""
    compiled = optimus_fx.compile(llava(), plan)
    optimizer = torch.optim.AdamW(compiled.parameters(), fused=True)

    def steps(count: int) -> None:
        for seed in range(count):
            train(compiled, optimizer, [microbatch(seed, length=32), microbatch(9, length=32)])

    steps(1)
    return compiled, steps


def same_kernels(device: torch.device) -> None:
    """Each rank times Triton against ATen, and the shards of one layer must round alike."""
    first, second = ranks.gather(_after_a_step(_TP)[0].table(view="kernels"))
    assert first == second, f"\n{first}\n\n{second}"


def replicated_weights(device: torch.device) -> None:
    """Both TP ranks compute a whole weight's gradient, and atomic adds could make them differ."""
    compiled, steps = _after_a_step(_TP)
    steps(8 if device.type == "cuda" else 1)
    compiled.step([microbatch(0, length=32), microbatch(9, length=32)])  # gathers the last update
    # Reading a parameter gives the same values on all ranks, so this takes what the kernels read.
    store = compiled._engine.store
    copies = {
        name: x for name, x in store.weights.items() if x.shape == store.parameters[name].shape
    }
    first, second = ranks.gather({name: copy.cpu().clone() for name, copy in copies.items()})
    shared = sorted(first.keys() & second.keys())
    different = [name for name in shared if not torch.equal(first[name], second[name])]
    ranks.say(f"{len(different)} of {len(shared)} replicated weights differ.")
    assert shared and not different, different


def own_gpu(device: torch.device) -> None:
    """A thread starts on GPU 0, and each rank's context there would take half a gigabyte."""
    compiled, steps = _after_a_step(_DP)
    with tempfile.TemporaryDirectory() as folder:
        compiled.save(ranks.gather(folder)[0], background=True)
        steps(1)
        compiled.wait_for_save()
    if device.index == 1:
        time.sleep(5)  # for threads that wake now and then
        # In a container, NVML may know this process by another number. So the driver is asked too.
        assert not torch._C._cuda_hasPrimaryContext(0), "rank 1 has a context on GPU 0"
        print(listed := torch.cuda.list_gpu_processes(0))
        assert f" {os.getpid()} uses" not in listed


def outside_memory(device: torch.device) -> None:
    """NCCL allocates at a route's first use, by which time the allocator may have taken it all."""

    def outside_mib() -> float:
        ranks.barrier()
        free, total = torch.cuda.mem_get_info() if device.type == "cuda" else (0, 0)
        return (total - free - torch.cuda.memory_reserved()) / 2**20

    _, steps = _after_a_step(_PP)
    outside_mib()  # the first barrier makes a communicator of its own
    before = outside_mib()
    steps(8 if device.type == "cuda" else 1)  # some of these are timed, and probe the links
    after = outside_mib()
    print(f"Rank {ranks.rank()} went from {before:.0f} to {after:.0f} MiB outside the allocator.")
    assert after - before < _GROWTH_MIB


def _within(event: Any) -> Iterator[Any]:
    yield event
    for child in event.cpu_children:
        yield from _within(child)


def flat_copies(device: torch.device) -> None:
    """Given a list of tensors, NCCL's reduce-scatter and all-gather copy it into a new buffer."""
    _, steps = _after_a_step(_DP)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        steps(1)
    events = recording.events()
    calls = [event for event in events if event.name.startswith("c10d::")]
    sizes = ((call.name, x.self_device_memory_usage) for call in calls for x in _within(call))
    copies = [(name, size) for name, size in sizes if size > 0]
    ranks.say(f"A step calls {', '.join(sorted({call.name for call in calls}))}.")
    sees_memory = any(event.self_device_memory_usage for event in events)
    assert calls and sees_memory == (device.type == "cuda"), "the profile lacks what is checked"
    assert not copies, f"these allocate so many bytes: {copies}"
