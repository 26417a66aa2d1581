"""How one parameter is divided among the ranks, and how its pieces make a whole again."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.weights.slots import Slot
from optimus_fx.storage.chunks import Chunk, Stored

Tensor = torch.Tensor


@dataclass(frozen=True, eq=False)
class Place:
    """Where a parameter, its gradient and its state lie. With no `slot`, the piece here is
    empty."""

    name: str
    shape: torch.Size
    slot: Slot | None
    world: World

    @property
    def is_counted(self) -> bool:
        """Whether sums and saves count this rank's piece, of which other ranks may hold copies."""
        return self.slot is not None and not self.slot.is_repeat

    def chunks(self, piece: Tensor) -> list[Chunk]:
        return [] if self.slot is None else self.slot.chunks_of_piece(piece)

    def cut(self, stored: Stored, device: torch.device) -> Tensor:
        """This rank's piece of a tensor that has the whole shape."""
        sizes = [0] if self.slot is None else self.slot.piece_shape
        piece = torch.empty(sizes, dtype=stored.dtype, device=device)
        stored.fill(self.chunks(piece))
        return piece

    def padded(self, piece: Tensor) -> Tensor:
        """The whole shape, with zeros where other ranks have their pieces."""
        whole = piece.new_zeros(self.shape)
        for chunk in self.chunks(piece):
            whole[chunk.slices] = chunk.values
        return whole

    def gather(self, piece: Tensor, call: str) -> Tensor:
        """Collective. Returns the whole tensor. Errors name the `call` if a rank stays away."""
        world, made = self.world, []

        def allocate() -> None:
            local = piece.to(world.device)
            made.append(self.padded(local) if self.is_counted else local.new_zeros(self.shape))

        with world.collective(f"{call} on the whole of {self.name}"):
            world.agree(allocate)
            world.sum(made[0].view(-1).view(torch.uint8))  # adding zero bytes is exact for any type
        return made[0].to(piece.device)


class Reduction(NamedTuple):
    """Reduces each piece to a number, and then the ranks' numbers along their first dimension."""

    of_piece: Callable[[Tensor], Tensor]
    of_ranks: Callable[[Tensor], Tensor]
    neutral: float

    def __call__(self, pieces: Sequence[tuple[Place, Tensor]], call: str) -> Tensor:
        """Collective. Returns one float64 for each of the `pieces`, from a single all-reduce."""
        first = pieces[0][0]
        world = first.world
        table = torch.zeros(world.size, len(pieces), dtype=torch.float64, device=world.device)
        table[world.rank] = self.neutral
        held = [i for i, (place, piece) in enumerate(pieces) if place.is_counted and piece.numel()]
        if held:
            numbers = [self.of_piece(pieces[i][1]).to(world.device) for i in held]
            table[world.rank, held] = torch.stack(numbers).double()
        with world.collective(f"{call} on the whole of {first.name}"):
            world.exchange(None, world.everyone)
            return self.of_ranks(world.sum(table))


def _wide(piece: Tensor) -> torch.dtype:
    is_float = piece.is_floating_point()
    return torch.promote_types(piece.dtype, torch.float32) if is_float else torch.int64


def norm_of_order(order: Any) -> Reduction:
    return Reduction(
        lambda piece: torch.linalg.vector_norm(piece, order, dtype=_wide(piece)),
        functools.partial(torch.linalg.vector_norm, ord=order or 1, dim=0),
        math.inf if order < 0 else 0.0,
    )


_LARGEST, _LEAST = (functools.partial(op, dim=0) for op in (torch.amax, torch.amin))
REDUCTIONS = {
    "sum": Reduction(lambda piece: piece.sum(dtype=_wide(piece)), lambda rows: rows.sum(0), 0.0),
    "max": Reduction(torch.max, _LARGEST, -math.inf),
    "min": Reduction(torch.min, _LEAST, math.inf),
    "any": Reduction(torch.any, _LARGEST, 0.0),
    "all": Reduction(torch.all, _LEAST, 1.0),
}
