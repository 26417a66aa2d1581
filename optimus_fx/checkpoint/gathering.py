"""Brings whole tensors to rank 0's host memory, with one exchange however many they are."""

from collections.abc import Mapping
from typing import TypeVar

import torch

from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.weights.sharded import Sharded
from optimus_fx.runtime.weights.standins import whole

Tensor = torch.Tensor
Key = TypeVar("Key")


def gather_wholes(world: World, tensors: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """Collective. Returns whole copies in host memory on rank 0, and nothing elsewhere."""
    sharded = {key: t for key, t in tensors.items() if type(t) is Sharded and not t.replay}
    # A view of a sharded tensor, which only a state dict's hook makes, needs all ranks to join it.
    views = {key: whole(t) for key, t in tensors.items() if type(t) is Sharded and t.replay}
    wholes: dict[Key, Tensor] = {}
    buffers: list[Tensor] = []

    def allocate() -> None:
        """Does all that can fail on one rank alone, so that none is left waiting in a sum."""
        largest = max((tensor.nbytes for tensor in sharded.values()), default=0)
        buffers.append(torch.empty(largest, dtype=torch.uint8, device=world.device))
        for key, tensor in tensors.items() if world.rank == 0 else ():
            wholes[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if key not in sharded:
                wholes[key].copy_(whole(views.get(key, tensor)))

    world.agree(allocate)
    for key, tensor in sharded.items():
        joined = _join_pieces(world, tensor, buffers[0])
        if world.rank == 0:
            wholes[key].copy_(joined)
    return wholes


def _join_pieces(world: World, tensor: Sharded, buffer: Tensor) -> Tensor:
    """Collective. Returns the whole tensor, as a view of `buffer`."""
    place, as_bytes = tensor.cell.place, buffer[: tensor.nbytes].zero_()
    joined = as_bytes.view(tensor.dtype).view(tensor.shape)
    for chunk in place.chunks(tensor.cell.piece):
        joined[chunk.slices] = chunk.values
    world.sum(as_bytes)  # adding zero bytes is exact for any type
    return joined
