"""Measures a step's peak memory from the CPU allocator's own records."""

import itertools
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.profiler import profile

from optimus_fx.runtime.weights.sharded import Sharded


def peak_bytes(compiled, optimizer: torch.optim.Optimizer, batch) -> int:
    """Collective. The fullest rank's weights and optimizer state, and all that a step allocates."""
    optimizer.zero_grad()
    peak = peak_of(lambda: compiled.step(batch), optimizer, compiled.parameters)
    optimizer.zero_grad()
    return peak


def peak_of(
    run: Callable[[], object],
    optimizer: torch.optim.Optimizer,
    kept: Callable[[], Iterable[torch.Tensor]],
) -> int:
    """Collective. `kept` gives the weights and buffers that last from one run to the next."""
    state = [item for own in optimizer.state.values() for item in own.values()]
    before = _storages([*kept(), *state])
    with profile(profile_memory=True) as recording:
        run()
    # A buffer that the run replaced is in the records already.
    lasting = before.keys() & _storages([*kept(), *state]).keys()
    resident = sum(before[address].nbytes() for address in lasting)
    events = recording.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    peak = torch.tensor(resident + max(itertools.accumulate(size for _, size in changes)))
    if dist.is_initialized():
        dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)


def _storages(tensors: list[torch.Tensor]) -> dict[int, torch.UntypedStorage]:
    pieces = (own.to_local() if isinstance(own, DTensor) else own for own in tensors)
    pieces = (own.cell.piece if isinstance(own, Sharded) else own for own in pieces)
    storages = (piece.untyped_storage() for piece in pieces)
    return {storage.data_ptr(): storage for storage in storages}
