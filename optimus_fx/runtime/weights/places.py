"""How one parameter is divided among the ranks, and how its pieces make a whole again."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from optimus_fx.errors import RankError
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
    on_all_ranks: list["Place"] = field(default_factory=list, repr=False)  # once they are shared

    def chunks(self, piece: Tensor) -> list[Chunk]:
        return [] if self.slot is None else self.slot.chunks_of_piece(piece)

    def cut(self, stored: Stored, device: torch.device) -> Tensor:
        """This rank's piece of a tensor that has the whole shape."""
        piece = torch.empty(self.piece_shape, dtype=stored.dtype, device=device)
        stored.fill(self.chunks(piece))
        return piece

    def padded(self, piece: Tensor) -> Tensor:
        """The whole shape, with zeros where other ranks have their pieces."""
        whole = piece.new_zeros(self.shape)
        for chunk in self.chunks(piece):
            whole[chunk.slices] = chunk.values
        return whole

    @property
    def piece_shape(self) -> list[int]:
        return [0] if self.slot is None else self.slot.piece_shape

    def gather(self, piece: Tensor, call: str) -> Tensor:
        """Collective. Returns the whole tensor. Errors name the `call` if a rank stays away."""
        world, made = self.world, []

        def allocate() -> None:
            local = piece.to(world.device)
            made.append(self.padded(local) if self.slot else local.new_zeros(self.shape))

        with world.collective(f"{call} on the whole of {self.name}"):
            world.agree(allocate)
            world.sum(made[0].view(-1).view(torch.uint8))  # adding zero bytes is exact for any type
        return made[0].to(piece.device)


def share_places(world: World, places: Sequence[Place]) -> None:
    """Collective. Tells each of the `places` where the other ranks have their pieces."""
    if new := [place for place in places if not place.on_all_ranks]:
        of_ranks = world.exchange([place.slot for place in new], world.everyone)
        for place, slots in zip(new, zip(*of_ranks, strict=True), strict=True):
            place.on_all_ranks.extend(Place(place.name, place.shape, x, world) for x in slots)


class Reduction(NamedTuple):
    """Reduces each piece to a number, and combines the ranks' numbers. A `power` means summing
    those powers and taking the root; otherwise `pick` chooses among the ranks."""

    of_pieces: Callable[[list[Tensor]], Sequence[Tensor]]
    power: float = 1.0
    pick: Callable[..., Tensor] | None = None
    neutral: float = 0.0

    def __call__(self, pieces: Sequence[tuple[Place, Tensor]], call: str) -> Tensor:
        """Collective. Returns one float64 for each of the `pieces`, from a single all-reduce."""
        first = pieces[0][0]
        world = first.world
        held = [piece for _, piece in pieces if piece.numel()]
        numbers = iter(self.of_pieces(held) if held else ())
        neutral = torch.full((), self.neutral, dtype=torch.float64, device=world.device)
        row = torch.stack([next(numbers).to(neutral) if x.numel() else neutral for _, x in pieces])
        with world.collective(world.watchdog.call or f"{call} on the whole of {first.name}"):
            check_same_tensors(world, [place.name for place, _ in pieces])
            if self.pick is None:
                return world.sum(row**self.power) ** (1 / self.power)
            # The back ends' own maximum and minimum may drop a NaN.
            table = row.new_zeros(world.size, len(row))
            table[world.rank] = row
            return self.pick(world.sum(table), dim=0)


def check_same_tensors(world: World, names: Sequence[str]) -> None:
    """Collective. Raises on every rank unless all are about to reduce the same sharded tensors."""
    if world.size > 1 and world.poll(repr(names).encode()) is None:
        each = [set(of_rank) for of_rank in world.gather(names, world.everyone)]
        odd = set.union(*each) - set.intersection(*each)
        raise RankError(
            f"Ranks disagree in {world.watchdog.call}: "
            + (f"only some have a tensor for {min(odd)}" if odd else "their tensors' order differs")
            + ". Call zero_grad, and choose parameters, alike on every rank."
        )


def _wide(piece: Tensor) -> torch.dtype:
    is_float = piece.is_floating_point()
    return torch.promote_types(piece.dtype, torch.float32) if is_float else torch.int64


def norm_of_order(order: Any) -> Reduction:
    def norms(pieces: list[Tensor]) -> Sequence[Tensor]:
        dtype = functools.reduce(torch.promote_types, map(_wide, pieces))
        return torch.ops.aten._foreach_norm.Scalar(pieces, order, dtype=dtype)

    neutral = math.inf if order < 0 else 0.0
    if math.isinf(order):
        return Reduction(norms, pick=torch.amax if order > 0 else torch.amin, neutral=neutral)
    return Reduction(norms, power=order or 1, neutral=neutral)


def _each(reduce: Callable[[Tensor], Tensor]) -> Callable[[list[Tensor]], list[Tensor]]:
    return lambda pieces: list(map(reduce, pieces))


REDUCTIONS = {
    "sum": Reduction(_each(lambda piece: piece.sum(dtype=_wide(piece)))),
    "max": Reduction(_each(torch.max), pick=torch.amax, neutral=-math.inf),
    "min": Reduction(_each(torch.min), pick=torch.amin, neutral=math.inf),
    "any": Reduction(_each(torch.any), pick=torch.amax),
    "all": Reduction(_each(torch.all), pick=torch.amin, neutral=1.0),
}
