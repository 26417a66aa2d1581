"""Keeps this rank's share of the weights, behind the model's own `Parameter` objects.

Until a trace uses it, a parameter is whole on every rank, or *unread*: still in a file. Once
placed, its `.data` is only the piece that this rank optimizes (empty if none), so an optimizer
built earlier follows along. With `Plan.dtype`, that is a master copy of what graphs read.
"""

import math
from collections.abc import Collection, Mapping

import torch
from torch import nn

from optimus_fx.capture.precision import weight_of
from optimus_fx.errors import CaptureError, PlanError
from optimus_fx.partitioner.layout import Bucket, Layout
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.weights.slots import Slot
from optimus_fx.storage.chunks import Chunk, InMemory, Stored
from optimus_fx.storage.meta import replace_data
from optimus_fx.torch_private import version_of

Tensor = torch.Tensor
IS_PIECE = "is_optimus_piece"  # an attribute of sharded and unread parameters
_LEFTOVER_SHARE = 0.1
_ALIGNMENT = 64  # elements; GPU matrix kernels want aligned weights


class ParameterStore:
    def __init__(self, model: nn.Module, world: World, dtype: torch.dtype | None) -> None:
        self.parameters = dict(model.named_parameters())
        self.shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        self.unread: dict[str, Stored] = {}
        self.assignments = 0  # counts changes that a frozen parameter's version does not show
        self._world, self._dtype = world, dtype
        self._unread_versions: dict[str, tuple[int, int]] = {}
        self._pieces: dict[str, Tensor] = {}  # of all that are placed
        self._slots: dict[str, Slot] = {}
        self._masters: dict[int, tuple[Tensor, Tensor]] = {}  # a bucket's piece, and its copy
        self.flats: dict[int, Tensor] = {}
        self.weights: dict[str, Tensor] = {}
        self.synced: frozenset[int] = frozenset()  # the buckets that each step gathers

    def is_placed(self, name: str) -> bool:
        return name in self._pieces

    def holds(self, name: str) -> bool:
        return name in self._slots or not self.is_placed(name)

    def read_later(self, name: str, stored: Stored) -> None:
        """The parameter keeps its shape, but has no memory."""
        parameter = self.parameters[name]
        nothing = math.nan if parameter.is_floating_point() else 0
        blank = torch.full((), nothing, dtype=parameter.dtype, device="cpu")
        parameter.grad = None
        replace_data(parameter, blank.expand(self.shapes[name]))
        vars(parameter)[IS_PIECE] = True
        self.unread[name] = stored
        self._unread_versions[name] = version_of(parameter), parameter.data_ptr()

    def unplace(self, values: Mapping[str, Stored]) -> None:
        """Give up the layout, so that another can be adopted. `values` has every parameter's."""
        for name in self._pieces:
            self.read_later(name, values[name])
        for placed in (self._pieces, self._slots, self._masters, self.flats, self.weights):
            placed.clear()
        self.synced = frozenset()

    def update_synced(self, layout: Layout) -> None:
        """A bucket is synced from the time that any of it trains."""
        trainable = {name for name, item in self.parameters.items() if item.requires_grad}
        self.synced |= layout.buckets_with(trainable)

    def adopt(self, layout: Layout) -> None:
        """Shard the parameters that `layout` places for the first time."""
        self.update_synced(layout)
        for index, bucket in enumerate(layout.buckets):
            if not self.is_placed(bucket.names[0]) and self._world.rank in layout.holders(bucket):
                self._allocate(index, bucket, layout)
                for name in bucket.names:
                    self._read(name, self._source(name))
                    self._place(name)
        for name in layout.parameters:
            if not self.is_placed(name):
                self._place(name)
        self._read_leftovers()

    def _read_leftovers(self) -> None:
        """Dead code's, so that the run does not depend on their files. But not a whole encoder that
        no batch has used yet: every rank would hold all of it."""
        unread, total = (
            sum(self.shapes[n].numel() for n in of) for of in (self.unread, self.shapes)
        )
        for name, stored in list(self.unread.items()):
            if unread <= _LEFTOVER_SHARE * total or not stored.is_lasting:
                self.parameters[name].data = stored.whole(self.parameters[name].dtype)
                del self.unread[name]

    def _allocate(self, index: int, bucket: Bucket, layout: Layout) -> None:
        holders, first = layout.holders(bucket), self.parameters[bucket.names[0]]
        sizes = [math.prod(layout.parameters[name].local_shape) for name in bucket.names]
        total = sum(_round_up(size, _ALIGNMENT) for size in sizes)
        piece = _round_up(total, len(holders) * _ALIGNMENT) // len(holders)
        start = piece * holders.index(self._world.rank)
        dtype = weight_of(first, first.shape, self._dtype).dtype
        flat = torch.zeros(piece * len(holders), dtype=dtype, device=self._world.device)
        self.flats[index] = flat
        self._masters[index] = (own := flat[start : start + piece]).to(first.dtype), own
        offset = 0
        for name, size in zip(bucket.names, sizes, strict=True):
            edges = (min(max(edge - offset, 0), size) for edge in (start, start + piece))
            owned = range(*edges) if len(holders) > 1 else None
            placement, at = layout.parameters[name], max(offset - start, 0)
            self._slots[name] = Slot(index, offset, placement, bucket.tp_rank, owned, at)
            self.weights[name] = self._slots[name].shard_in(flat)
            offset += _round_up(size, _ALIGNMENT)

    def _source(self, name: str) -> Stored:
        return self.unread.get(name) or InMemory(self.parameters[name])

    def _read(self, name: str, stored: Stored) -> None:
        """The next step gathers the rest of a synced bucket."""
        slot = self._slots[name]
        stored.fill(slot.chunks_of_piece(slot.piece_in(self._masters[slot.bucket][0])))
        if slot.bucket not in self.synced and slot.owned is not None:
            stored.fill(slot.chunks_of_shard(self.weights[name]))

    def _place(self, name: str) -> None:
        parameter, slot = self.parameters[name], self._slots.get(name)
        nothing = parameter.new_empty(0, device=self._world.device)
        parameter.grad = None
        self._pieces[name] = slot.piece_in(self._masters[slot.bucket][0]) if slot else nothing
        parameter.data = self._pieces[name]
        vars(parameter)[IS_PIECE] = self._world.size > 1
        self.unread.pop(name, None)

    def relink(self) -> None:
        """Take in what the user has done to the parameters, other than update them in place."""
        for name, parameter in self.parameters.items():
            if name in self.unread:
                self._check_untouched(name)
            if self._dtype is not None:
                self._widen(name)
            own = self._pieces.get(name, parameter)
            if (parameter.data_ptr(), parameter.dtype) == (own.data_ptr(), own.dtype):
                continue
            if (parameter.shape, parameter.dtype) != (own.shape, own.dtype):
                raise CaptureError(
                    f"{name} became a {parameter.dtype} tensor of shape {tuple(parameter.shape)} "
                    "after it was sharded. Cast or resize the model before compile."
                )
            parameter.data = own.copy_(parameter.detach())
            self.assignments += not parameter.requires_grad

    def _check_untouched(self, name: str) -> None:
        parameter = self.parameters[name]
        is_same = self._unread_versions[name] == (version_of(parameter), parameter.data_ptr())
        is_blank = not parameter.is_floating_point() or parameter[(0,) * parameter.dim()].isnan()
        if not (is_same and is_blank):
            raise CaptureError(
                f"{name} was changed before it was read from its file, which happens at the first "
                "trace. Pass compile an `example`, and change it afterwards."
            )

    def _widen(self, name: str) -> None:
        parameter = self.parameters[name]
        master = weight_of(parameter, self.shapes[name], self._dtype).master
        if master == parameter.dtype:
            return
        if self.is_placed(name):
            raise PlanError(
                f"{name} was frozen when it was sharded, so it has no {master} master to train. "
                f"Cast it to {master} before compile."
            )
        if name in self.unread:
            parameter.data = torch.empty(0, dtype=master, device="cpu")
            self.read_later(name, self.unread[name])
        else:
            parameter.grad, parameter.data = None, parameter.detach().to(master)

    def publish_masters(self) -> None:
        """Rounds them into the weights that graphs read."""
        for master, copy in self._masters.values():
            if master is not copy:
                copy.copy_(master)

    def zero_total(self, bucket: int) -> Tensor:
        return torch.zeros_like(self.flats[bucket], dtype=self._masters[bucket][0].dtype)

    def zero_gradients(self) -> tuple[dict[int, Tensor], dict[str, Tensor]]:
        """A step's totals, by bucket and by name. `.grad` changes only once the step is over."""
        flats = {index: self.zero_total(index) for index in self.flats if index in self.synced}
        slots = {name: slot for name, slot in self._slots.items() if slot.bucket in flats}
        return flats, {name: slot.shard_in(flats[slot.bucket]) for name, slot in slots.items()}

    def add_gradients(self, pieces: Mapping[int, Tensor], names: Collection[str]) -> None:
        """`pieces` are this rank's pieces of the summed buckets."""
        for name, slot in self._slots.items():
            if name not in names:
                continue
            parameter, gradient = self.parameters[name], slot.piece_in(pieces[slot.bucket])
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

    def assign(self, name: str, stored: Stored) -> None:
        """Set a parameter from its whole value."""
        self.assignments += 1
        if name in self._slots:
            self._read(name, stored)
        elif name in self.unread:
            self.read_later(name, stored)
        elif not self.is_placed(name):
            stored.fill([Chunk.all_of(self.parameters[name].detach())])

    def piece_of(self, name: str, stored: Stored) -> Tensor:
        """This rank's piece of anything that has a parameter's whole shape."""
        device = self.parameters[name].device
        if not self.is_placed(name):
            return stored.whole().to(device)
        piece = torch.empty(self._pieces[name].shape, dtype=stored.dtype, device=device)
        if name in self._slots:
            stored.fill(self._slots[name].chunks_of_piece(piece))
        return piece

    def own_chunks(self, name: str, piece: Tensor | Stored | None = None) -> list[Chunk]:
        """Of a parameter, or of a `piece` like it. Each element is in one rank's chunks."""
        if piece is None:
            piece = self.unread.get(name, self.parameters[name])
        if self.is_placed(name):
            slot = self._slots.get(name)
            assert isinstance(piece, Tensor)
            return slot.chunks_of_piece(piece.detach()) if slot and not slot.is_repeat else []
        if sum(name.encode()) % self._world.size != self._world.rank:
            return []
        if isinstance(piece, Stored):
            piece = piece.whole(self.parameters[name].dtype)
        return [Chunk.all_of(piece.detach())]

    def gather(self, name: str) -> Tensor:
        """Collective. The whole parameter, on the CPU."""

        def own_part() -> None:
            dtype, device = self.parameters[name].dtype, self._world.device
            whole.append(torch.zeros(self.shapes[name], dtype=dtype, device=device))
            for chunk in self.own_chunks(name):
                whole[0][chunk.slices] = chunk.values

        whole: list[Tensor] = []
        self._world.agree(own_part)
        return self._world.sum(whole[0]).cpu()


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
