"""Keeps this rank's share of the weights, behind the model's own `Parameter` objects.

Until a trace uses it, a parameter is whole on every rank. Once placed, its `.data` is only the
piece that this rank optimizes (empty if none), so an optimizer built earlier follows along.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from optimus_fx.errors import CaptureError
from optimus_fx.partitioner.layout import Bucket, Layout, Placement
from optimus_fx.runtime.world import World

Tensor = torch.Tensor
IS_PIECE = "is_optimus_piece"  # an attribute of sharded parameters
_ALIGNMENT = 64  # elements; GPU matrix kernels want aligned weights


@dataclass(frozen=True)
class _Slot:
    """A parameter's tensor-parallel shard, at `offset` in a bucket that this rank holds.

    `owned` are the shard's flat elements that this rank optimizes; None means all, in shape.
    """

    bucket: int
    offset: int
    placement: Placement
    tp_rank: int
    owned: slice | None

    def within(self, flat: Tensor) -> Tensor:
        sizes = self.placement.local_shape
        return flat[self.offset : self.offset + math.prod(sizes)].view(sizes)

    def own(self, shard: Tensor) -> Tensor:
        return shard if self.owned is None else shard.reshape(-1)[self.owned]

    def shard_of(self, whole: Tensor) -> Tensor:
        shard = self.placement.shard
        if shard is None:
            return whole
        return whole.index_select(shard.dim, self.indices(whole.device))

    def indices(self, device: torch.device) -> Tensor:
        assert self.placement.shard is not None
        return torch.tensor(self.placement.shard.indices(self.tp_rank), device=device)

    @property
    def is_repeat(self) -> bool:
        """Whether the first tensor-parallel rank optimizes these same elements."""
        return self.tp_rank > 0 and self.placement.shard is None


class ParameterStore:
    def __init__(self, model: nn.Module, world: World) -> None:
        self.parameters = dict(model.named_parameters())
        self.shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        self.placed: set[str] = set()
        self.flats: dict[int, Tensor] = {}
        self.weights: dict[str, Tensor] = {}
        self._world = world
        self._slots: dict[str, _Slot] = {}
        self._pieces: dict[str, Tensor] = {}
        self._piece_starts: dict[int, int] = {}
        self.assignments = 0  # counts changes that a frozen parameter's version does not show

    def adopt(self, layout: Layout) -> None:
        """Shard the parameters that `layout` places for the first time."""
        new = [name for name in layout.parameters if name not in self.placed]
        for index, bucket in enumerate(layout.buckets):
            if bucket.names[0] not in self.placed and self._world.rank in layout.holders(bucket):
                self._fill(index, bucket, layout)
        for name in new:
            parameter, slot = self.parameters[name], self._slots.get(name)
            parameter.grad = None
            nothing = parameter.new_empty(0, device=self._world.device)
            parameter.data = self._pieces[name] = slot.own(self.weights[name]) if slot else nothing
            vars(parameter)[IS_PIECE] = self._world.size > 1
        self.placed.update(new)

    def _fill(self, index: int, bucket: Bucket, layout: Layout) -> None:
        holders = layout.holders(bucket)
        sizes = [math.prod(layout.parameters[name].local_shape) for name in bucket.names]
        total = sum(_round_up(size, _ALIGNMENT) for size in sizes)
        piece = _round_up(total, len(holders) * _ALIGNMENT) // len(holders)
        start = self._piece_starts[index] = piece * holders.index(self._world.rank)
        dtype = self.parameters[bucket.names[0]].dtype
        self.flats[index] = torch.zeros(
            piece * len(holders), dtype=dtype, device=self._world.device
        )
        offset = 0
        for name, size in zip(bucket.names, sizes, strict=True):
            first, last = (min(max(edge - offset, 0), size) for edge in (start, start + piece))
            owned = slice(first, last) if len(holders) > 1 else None
            slot = _Slot(index, offset, layout.parameters[name], bucket.tp_rank, owned)
            self._slots[name] = slot
            self.weights[name] = slot.within(self.flats[index])
            self.weights[name].copy_(slot.shard_of(self.parameters[name].detach()))
            offset += _round_up(size, _ALIGNMENT)

    def relink(self) -> None:
        """Take in the values of parameters whose `.data` was replaced, not updated in place."""
        for name, own in self._pieces.items():
            parameter = self.parameters[name]
            if (parameter.data_ptr(), parameter.dtype) == (own.data_ptr(), own.dtype):
                continue
            if (parameter.shape, parameter.dtype) != (own.shape, own.dtype):
                raise CaptureError(
                    f"{name} became a {parameter.dtype} tensor of shape {tuple(parameter.shape)} "
                    "after it was sharded. Cast or resize the model before compile."
                )
            parameter.data = own.copy_(parameter.detach())
            self.assignments += not parameter.requires_grad

    def zero_gradients(
        self, buckets: Collection[int]
    ) -> tuple[dict[int, Tensor], dict[str, Tensor]]:
        """A step's totals, by bucket and by name. `.grad` changes only once the step is over."""
        flats = {i: torch.zeros_like(flat) for i, flat in self.flats.items() if i in buckets}
        slots = {name: slot for name, slot in self._slots.items() if slot.bucket in flats}
        return flats, {name: slot.within(flats[slot.bucket]) for name, slot in slots.items()}

    def add_gradients(self, pieces: Mapping[int, Tensor], names: Collection[str]) -> None:
        """`pieces` are this rank's pieces of the summed buckets."""
        for name, slot in self._slots.items():
            if name not in names:
                continue
            parameter, piece = self.parameters[name], pieces[slot.bucket]
            if slot.owned is None:
                gradient = slot.within(piece)
            else:
                first = max(slot.offset - self._piece_starts[slot.bucket], 0)
                gradient = piece[first : first + parameter.numel()]
            if parameter.grad is None:
                parameter.grad = gradient
            else:
                parameter.grad += gradient

    def clip_gradients(self, max_norm: float) -> Tensor:
        counted = [
            gradient
            for name, slot in self._slots.items()
            if (gradient := self.parameters[name].grad) is not None and not slot.is_repeat
        ]
        device = self._world.device
        norms = [
            torch.linalg.vector_norm(item, dtype=torch.promote_types(item.dtype, torch.float32))
            for item in counted
        ]
        square = torch.stack(norms).double().square().sum() if norms else torch.zeros(())
        norm = self._world.sum(square.to(device, torch.float64)).sqrt()
        nn.utils.clip_grads_with_norm_(self.parameters.values(), max_norm, norm)
        return norm.to(torch.get_default_dtype())

    def holds(self, name: str) -> bool:
        return name in self._slots or name not in self.placed

    def assign(self, name: str, whole: Tensor) -> None:
        """Set a parameter from its whole value."""
        self.assignments += 1
        if name in self._slots:
            self.weights[name].copy_(self._slots[name].shard_of(whole))
        elif name not in self.placed:
            self.parameters[name].detach().copy_(whole)

    def piece_of(self, name: str, whole: Tensor) -> Tensor:
        """This rank's piece of anything that has a parameter's whole shape."""
        if name not in self._slots:
            return whole.new_empty(0) if name in self.placed else whole
        return self._slots[name].own(self._slots[name].shard_of(whole)).clone()

    def gather(self, name: str, piece: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Collective. The inverse of `piece_of`, on the CPU."""
        whole = torch.zeros(self.shapes[name], dtype=dtype, device=self._world.device)
        slot = self._slots.get(name)
        if piece is not None and name not in self.placed and self._world.rank == 0:
            whole.copy_(piece)
        elif piece is not None and slot is not None and not slot.is_repeat:
            shard = slot.placement.shard
            local = whole if shard is None else whole.new_zeros(slot.placement.local_shape)
            slot.own(local).copy_(piece)
            if shard is not None:
                whole.index_copy_(shard.dim, slot.indices(whole.device), local)
        return self._world.sum(whole).cpu()


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
