"""Measures a step's peak memory from the CPU allocator's own records."""

import itertools

import torch
import torch.distributed as dist
from torch.profiler import profile


def peak_bytes(compiled, optimizer: torch.optim.Optimizer, batch) -> int:
    """Collective. The fullest rank's weights and optimizer state, and all that a step allocates."""
    optimizer.zero_grad()
    state = [item for own in optimizer.state.values() for item in own.values()]
    storages = (tensor.untyped_storage() for tensor in (*compiled.parameters(), *state))
    resident = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    with profile(profile_memory=True) as recording:
        compiled.step(batch)
    optimizer.zero_grad()
    events = recording.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    peak = torch.tensor(resident + max(itertools.accumulate(size for _, size in changes)))
    if dist.is_initialized():
        dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)
