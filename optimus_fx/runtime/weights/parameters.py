"""Keeps this rank's share of the weights, behind the model's own `Parameter` objects.

Until a trace uses it, a parameter is whole on every rank, or `Unread`: still in a file. Once placed
on several ranks, it is `Sharded`, and holds only the piece that this rank optimizes. With
`Plan.dtype`, that is a master copy of what graphs read. Under FSDP, a bucket's flat tensor here is
only this rank's shard of it, and graphs gather the rest.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from optimus_fx.capture.precision import weight_of
from optimus_fx.errors import CaptureError, PlanError
from optimus_fx.partitioner.layout import Bucket, Layout
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.weights.aliases import Aliases
from optimus_fx.runtime.weights.places import Place
from optimus_fx.runtime.weights.sharded import Sharded, sharded_as, version_of_sharded
from optimus_fx.runtime.weights.slots import Slot
from optimus_fx.runtime.weights.standins import IS_COMPILED, StandIn, Unread, whole
from optimus_fx.storage.chunks import Chunk, InMemory, Stored
from optimus_fx.torch_private import become, gradient_hooks

Tensor = torch.Tensor
_LEFTOVER_SHARE = 0.1


class ParameterStore:
    def __init__(self, model: nn.Module, world: World, dtype: torch.dtype | None) -> None:
        self.parameters: dict[str, Any] = dict(model.named_parameters())
        self._world, self._dtype = world, dtype
        self._places: dict[str, Place] = {}
        self._pieces: dict[str, Tensor] = {}  # of every placed parameter
        self._versions: dict[str, int] = {}  # of the sharded ones, when `weights` last had them
        self._slots: dict[str, Slot] = {}
        self._shards: dict[str, Tensor] = {}  # views of `flats`, which `weights` normally holds
        self._masters: dict[int, tuple[Tensor, Tensor]] = {}  # a bucket's piece, and its copy
        self._copies: dict[int, tuple[int, ...]] = {}
        self._buckets: dict[int, Bucket] = {}
        self._stale: set[int] = set()  # the buckets of which only each copy's piece is current
        self.flats: dict[int, Tensor] = {}
        self.weights: dict[str, Tensor] = {}
        self.synced: frozenset[int] = frozenset()  # the buckets that each step gathers
        for parameter in self.parameters.values():
            vars(parameter)[IS_COMPILED] = True

    @property
    def unread(self) -> dict[str, Stored]:
        return {name: p.stored for name, p in self.parameters.items() if type(p) is Unread}

    def read_later(self, name: str, stored: Stored, dtype: torch.dtype | None = None) -> None:
        become(self.parameters[name], Unread.of(name, stored, dtype or self.parameters[name].dtype))

    def unplace(self, values: Mapping[str, Stored]) -> None:
        """Drops the layout, so that another can be adopted. Parameters will reread `values`."""
        for name in self._pieces:
            self.read_later(name, values[name])
        placed = self._places, self._pieces, self._versions, self._slots, self._shards
        for table in (*placed, self._masters, self._stale, self.flats, self.weights):
            table.clear()
        self.synced = frozenset()

    def update_synced(self, layout: Layout) -> None:
        """Marks as synced, for good, each bucket in which any parameter now trains."""
        trainable = {name for name, p in self.parameters.items() if p.requires_grad}
        self.synced |= layout.buckets_with(trainable)

    def adopt(self, layout: Layout) -> None:
        """Shards the parameters that `layout` places for the first time."""
        self.update_synced(layout)
        aliases, rank = Aliases(), self._world.rank
        for index, bucket in enumerate(layout.buckets):
            if bucket.names[0] not in self._places and layout.position(rank) in bucket.ranks:
                self._allocate(index, bucket, layout)
                for name in bucket.names:
                    self._place(name, aliases)
        for name in layout.parameters:
            if name not in self._places:
                self._place(name, aliases)
        self._read_leftovers()

    def _read_leftovers(self) -> None:
        """Reads the parameters that no trace uses, so that the run does not depend on their files.
        Skips them if they are large, as an unused encoder is: every rank would hold all of it."""
        unread = self.unread
        size = sum(self.parameters[name].numel() for name in unread)
        total = sum(parameter.numel() for parameter in self.parameters.values())
        for name, stored in unread.items():
            if size <= _LEFTOVER_SHARE * total or not stored.is_lasting:
                become(self.parameters[name], stored.whole(self.parameters[name].dtype))

    def _allocate(self, index: int, bucket: Bucket, layout: Layout) -> None:
        rank, first = self._world.rank, self.parameters[bucket.names[0]]
        sharers, copies = layout.sharers(bucket, rank), layout.copies(bucket, rank)
        *offsets, total = layout.offsets(bucket)
        dtype = weight_of(first, self._dtype).dtype
        flat = torch.zeros(total // bucket.shards, dtype=dtype, device=self._world.device)
        self.flats[index], self._copies[index], self._buckets[index] = flat, copies, bucket
        copy = flat.chunk(len(copies))[copies.index(rank)]
        self._masters[index] = copy.to(first.dtype), copy
        start = len(flat) * sharers.index(rank) + len(copy) * copies.index(rank)
        ranks = bucket.tp_rank, layout.ep_rank(rank) % bucket.ep
        for name, offset in zip(bucket.names, offsets, strict=True):
            placement, at = layout.parameters[name], max(offset - start, 0)
            size = math.prod(placement.shape_on(bucket.tp_rank))
            edges = (min(max(edge - offset, 0), size) for edge in (start, start + len(copy)))
            owned = range(*edges) if len(copy) < total else None
            self._slots[name] = Slot(index, offset, placement, *ranks, owned, at)
            if bucket.shards == 1:
                self.weights[name] = self._shards[name] = self._slots[name].shard_in(flat)

    def _place(self, name: str, aliases: Aliases) -> None:
        """Moves a parameter to its slot. If another model has sharded it, `refresh` does so."""
        parameter, slot = self.parameters[name], self._slots.get(name)
        self._places[name] = Place(name, parameter.shape, slot, self._world)
        nothing = torch.empty(0, dtype=parameter.dtype, device=self._world.device)
        self._pieces[name] = slot.piece_in(self._masters[slot.bucket][0]) if slot else nothing
        if type(parameter) is not Sharded:
            self._read(name, parameter.stored if type(parameter) is Unread else InMemory(parameter))
            self._link(name, None if type(parameter) is Unread else aliases)

    def _read(self, name: str, stored: Stored) -> None:
        """Fills this rank's piece, and the rest of the shard unless the next step gathers it."""
        if (slot := self._slots.get(name)) is not None:
            stored.fill(slot.chunks_of_piece(self._pieces[name]))
            if name not in self.weights:
                self._stale.add(slot.bucket)
            elif slot.bucket not in self.synced and slot.owned is not None:
                stored.fill(slot.chunks_of_shard(self.weights[name]))

    def _link(self, name: str, aliases: Aliases | None = None) -> None:
        """Gives the parameter this store's memory."""
        parameter, piece = self.parameters[name], self._pieces[name]
        new: Any = Sharded.of(self._places[name], piece) if self._world.size > 1 else piece.detach()
        if aliases is not None:
            aliases.move(parameter, new)
        gradient = parameter.grad
        become(parameter, new)
        parameter.grad = None if gradient is None else gradient.to(piece.device)
        if self._world.size > 1:
            self._versions[name] = parameter.cell.version

    def take_changes(self) -> dict[str, int]:
        """Resets the sharded parameters' counts of changes, and returns those that were not 0."""
        cells = {name: p.cell for name, p in self.parameters.items() if type(p) is Sharded}
        changes = {name: cell.changes for name, cell in cells.items() if cell.changes}
        for name in changes:
            cells[name].changes = 0
        return changes

    def refresh(self) -> None:
        """Collective. Brings `weights` up to date with the changes that no step gathers."""
        for name, parameter in self.parameters.items():
            if type(parameter) is not Sharded or name not in self._places:
                continue
            has_changed = parameter.cell.version != self._versions.get(name)
            if parameter.cell.piece is self._pieces[name]:
                if has_changed and (slot := self._slots.get(name)) and slot.owned is not None:
                    self._stale.add(slot.bucket)
            elif has_changed or parameter.requires_grad:
                self._read(name, InMemory(whole(parameter)))
                if parameter.requires_grad:  # the model that trains it takes it over
                    self._link(name)
            self._versions[name] = parameter.cell.version
        stale, self._stale = self._stale - self.synced, set()
        for bucket in (bucket for bucket in sorted(stale) if len(self._copies[bucket]) > 1):
            self._masters[bucket][1].copy_(self._masters[bucket][0])
            with self._world.watchdog.waiting(self._copies[bucket]):
                self._world.all_gather(self.flats[bucket], self._copies[bucket])()

    def frozen(self) -> tuple[list[Tensor], object]:
        """Returns the frozen parameters that are whole here, and the sharded ones' versions."""
        frozen = {name: p for name, p in self.parameters.items() if not p.requires_grad}
        plain = [p for p in frozen.values() if not isinstance(p, StandIn)]
        return plain, list(map(version_of_sharded, frozen.values()))

    def relink(self) -> None:
        """Takes in what the user has done to the parameters, other than updates in place."""
        for name, parameter in self.parameters.items():
            if self._dtype is not None:
                self._widen(name)
            if name not in self._slots or isinstance(parameter, StandIn):
                continue
            piece, weight = self._pieces[name], self._shards[name]
            if (parameter.shape, parameter.dtype) != (self._places[name].shape, piece.dtype):
                raise CaptureError(
                    f"{name} became a {parameter.dtype} tensor of shape {tuple(parameter.shape)} "
                    "after its first step. Cast or resize the model before compile."
                )
            if parameter.data_ptr() != piece.data_ptr() or not parameter.is_contiguous():
                # After `p.data = x`, the old values may be kept to be put back, and must stay.
                parameter.data = parameter.data.to(piece.device)
                weight = parameter.detach().to(weight.dtype).contiguous()
            self.weights[name] = weight

    def _widen(self, name: str) -> None:
        """Casts a trainable parameter to the type of its master copy, if it has another."""
        parameter = self.parameters[name]
        master = weight_of(parameter, self._dtype).master
        if master == parameter.dtype:
            return
        if name in self._places or type(parameter) is Sharded:
            raise PlanError(
                f"{name} was frozen when it was sharded, so it has no {master} master to train. "
                f"Cast it to {master} before compile."
            )
        if type(parameter) is Unread:
            self.read_later(name, parameter.stored, master)
        else:
            gradient, parameter.grad = parameter.grad, None
            become(parameter, parameter.detach().to(master))
            parameter.grad = None if gradient is None else gradient.to(master)

    def publish_masters(self) -> None:
        """Rounds the master copies into the weights that graphs read."""
        for master, copy in self._masters.values():
            if master is not copy:
                copy.copy_(master)

    def zero_total(self, bucket: int, is_whole: bool = True) -> Tensor:
        length = len(self.flats[bucket]) * (self._buckets[bucket].shards if is_whole else 1)
        return self._masters[bucket][0].new_zeros(length)

    def zero_gradients(
        self, streamed: Collection[int]
    ) -> tuple[dict[int, Tensor], dict[str, Tensor]]:
        """Returns zeroed totals, by bucket and by name. Those that are `streamed` are shards, to
        which each pass adds its reduction. `.grad` changes only after the step."""
        flats = {
            at: self.zero_total(at, at not in streamed) for at in self.flats if at in self.synced
        }
        whole = flats.keys() - streamed
        slots = {name: slot for name, slot in self._slots.items() if slot.bucket in whole}
        return flats, {name: slot.shard_in(flats[slot.bucket]) for name, slot in slots.items()}

    def add_gradients(self, pieces: Mapping[int, Tensor], names: Collection[str]) -> None:
        """Adds this rank's `pieces` of the summed buckets to `.grad`. Each parameter's hooks are
        called once, as in one backward pass over the whole step."""
        for index, piece in pieces.items():
            if (repeats := self._buckets[index].repeats) > 1:
                piece /= repeats
        for name, parameter in self.parameters.items():
            if name not in names:
                continue
            place, slot = self._places[name], self._slots.get(name)
            gradient = slot.piece_in(pieces[slot.bucket]) if slot else self._pieces[name].clone()
            gradient = Sharded.of(place, gradient) if self._world.size > 1 else gradient
            before, after = gradient_hooks(parameter)
            for hook in before:
                changed = hook(gradient)
                gradient = gradient if changed is None else changed
            if parameter.grad is None:
                parameter.grad = gradient.detach().clone() if before else gradient
            elif self._world.size > 1:
                parameter.grad = sharded_as(place, parameter.grad, parameter.device).add_(gradient)
            else:
                parameter.grad += gradient
            for hook in after:
                hook(parameter)

    def assign(self, name: str, stored: Stored) -> None:
        """Sets a parameter from its whole value."""
        parameter = self.parameters[name]
        if type(parameter) is Unread:
            self.read_later(name, stored)
        elif type(parameter) is Sharded:
            stored.fill(parameter.cell.place.chunks(parameter.cell.piece))
            parameter.cell.note_change()
        else:
            stored.fill([Chunk.all_of(parameter.detach())])

    def own_chunks(self, name: str, data: Tensor | Stored) -> list[Chunk]:
        """Returns this rank's chunks of a parameter or its state. One rank has each element."""
        if type(data) is Sharded:
            return data.cell.place.chunks(data.cell.piece)
        if sum(name.encode()) % self._world.size != self._world.rank:
            return []
        is_stored = isinstance(data, Stored)
        return [Chunk.all_of(data.whole(self.parameters[name].dtype) if is_stored else whole(data))]  # type: ignore[arg-type,union-attr]
