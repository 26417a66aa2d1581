"""Writes a record's new lines, and keeps track of which rows each of its values now has."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from optimus_fx.capture.context import GATHER_RANKS
from optimus_fx.capture.loss.draft import Draft
from optimus_fx.capture.packing.rows import (
    FILLER,
    Array,
    as_index,
    is_divided,
    positions,
    split,
    through,
)
from optimus_fx.capture.record import Context, Line, Ref
from optimus_fx.ir.graphs import aten

# A gather belongs to no module, so it runs on the stage that has its operand, before any send.
_GATHERING = Context("", 0, True, None)


class Packed(NamedTuple):
    """The rows `ids` of a value that has `length`, in equal `chunks` that each have this `shape`,
    with -1 for their rows. A head's chunks are numbered from `first_chunk`, below zero."""

    chunks: tuple[Ref, ...]
    shape: Sequence[int]
    ids: Array
    length: int
    first_chunk: int = 0


class Values:
    """A value is as it was, or `packed`, or has `holes`: it is whole, but its dead rows are copies
    of live ones."""

    def __init__(self, draft: Draft, ranks: int) -> None:
        self._ranks = ranks
        self.lines: list[Line] = []
        self.packed: dict[Ref, Packed] = {}
        self.holes: set[Ref] = set()
        self._draft, self._last_key = draft, len(draft.recorder.values)
        self._spread: set[Ref] = set()
        self._made: dict[object, Any] = {}

    def is_partial(self, ref: Ref) -> bool:
        return ref in self.packed or ref in self.holes

    def new(self) -> Ref:
        self._last_key += 1
        return Ref("value", self._last_key)

    def call(self, op: Any, *args: Any, result: Ref | None = None) -> Ref:
        result = result or self.new()
        self.lines.append(Line(op, args, {}, (result.key,), _GATHERING))
        return result

    def of_all_ranks(self, own: Ref, shape: Sequence[int]) -> Ref:
        return self.call(
            aten.reshape.default, self.call(GATHER_RANKS, own, self._ranks), list(shape)
        )

    def input(self, array: Array, like: Ref | None = None) -> Ref:
        """Adds an input that has a number for each of some ids, and is divided if they are."""
        return self._input(torch.from_numpy(array), like, is_divided(array))

    def _input(self, tensor: torch.Tensor, like: Ref | None, divided: bool) -> Ref:
        inputs, origin = self._draft.recorder.inputs, self._draft.provenance(like)
        inputs.append((tensor, origin._replace(is_packed=True, is_divided=divided)))
        return Ref("input", len(inputs) - 1)

    def define(self, ref: Ref, packed: Packed) -> None:
        self.packed[ref] = packed
        if self._draft.tensor(ref).memory.is_written:
            self.make_whole(ref)
            del self.packed[ref]
            self.holes.add(ref)

    def make_whole(self, ref: Ref) -> None:
        """Defines a packed value under its own name, for a line that reads all its rows."""
        if ref in self.packed and ref not in self._spread:
            self._spread.add(ref)
            sizes, count = self._draft.meta(ref).shape, self.packed[ref].length
            rows = self.take(ref, np.arange(count), count, [-1, sizes.numel() // count])
            if self._draft.tensor(ref).memory.is_written:
                rows = self.call(aten.clone.default, rows)
            self.call(aten.reshape.default, rows, list(sizes), result=ref)

    def take(self, ref: Ref, ids: Array, count: int, shape: Sequence[int]) -> Ref:
        """Returns the rows `ids` of a value that is seen as `count` rows, in this `shape`."""
        packed, key = self.packed.get(ref), (ref, id(ids), *shape)
        if packed and packed.length == count and _are_alike(packed.ids, ids):
            return self._reshaped(self._joined(packed), packed.shape, shape)
        is_written = ref.kind == "value" and self._draft.tensor(ref).memory.is_written
        if key not in self._made or is_written:
            self._made[key] = self._gather(ref, ids, count, shape), ids  # keeps the id in use
        return self._made[key][0]

    def take_chunks(
        self, ref: Ref, ids: Array, count: int, features: Sequence[int], chunks: int
    ) -> list[Ref]:
        """Like `take`, but cuts the rows into equal `chunks`."""
        shape, packed = [-1, *features], self.packed.get(ref)
        if chunks == 1:
            return [self.take(ref, ids, count, shape)]
        is_cut_alike = packed and (len(packed.chunks), packed.length) == (chunks, count)
        if packed and is_cut_alike and _are_alike(packed.ids, ids):
            return [self._reshaped(chunk, packed.shape, shape) for chunk in packed.chunks]
        if self._is_ids(ref):
            return [self._gather(ref, own, count, shape) for own in np.split(ids, chunks, -1)]
        stacked = self._gather(ref, ids, count, [chunks, *shape], chunks)
        results = [self.new() for _ in range(chunks)]
        keys = tuple(result.key for result in results)
        self.lines.append(Line(aten.unbind.int, (stacked,), {}, keys, _GATHERING))
        return results

    def _is_ids(self, ref: Ref) -> bool:
        return ref.kind == "input" and not self._draft.meta(ref).is_floating_point()

    def _gather(
        self, ref: Ref, ids: Array, count: int, shape: Sequence[int], chunks: int = 1
    ) -> Ref:
        meta, ranks = self._draft.meta(ref), ids.shape[:-1]
        if self._is_ids(ref):
            picked = meta.reshape(count, -1)[torch.from_numpy(as_index(ids))]
            return self._input(picked.reshape(*ranks, *shape), ref, bool(ranks))
        gathers = False
        if packed := self.packed.get(ref):
            common = math.lcm(count, packed.length)
            held = split(packed.ids, common // packed.length)
            ids = through(split(ids, common // count), positions(held, common))
            ref, count, gathers = self._joined(packed), common, is_divided(held)
            if gathers and ranks:
                owners, places = np.divmod(ids, held.shape[1])
                gathers = ((ids != FILLER) & (owners != np.arange(len(ids))[:, None])).any()
                ids = ids if gathers else np.where(ids == FILLER, FILLER, places)
        # With a dimension for the chunks, the trace knows that they divide the rows.
        numbers = as_index(ids).reshape(*ranks, *[chunks] * (chunks > 1), -1)
        index = self._input(torch.from_numpy(numbers), None, bool(ranks))
        index = self.call(aten.reshape.default, index, [-1]) if chunks > 1 else index
        flat = [-1, meta.numel() // count]
        rows = (
            self.of_all_ranks(ref, flat) if gathers else self.call(aten.reshape.default, ref, flat)
        )
        return self._reshaped(self.call(aten.index_select.default, rows, 0, index), flat, shape)

    def _joined(self, packed: Packed) -> Ref:
        if len(packed.chunks) > 1 and packed.chunks not in self._made:
            self._made[packed.chunks] = self.call(aten.cat.default, list(packed.chunks))
        return self._made.get(packed.chunks, packed.chunks[0])

    def _reshaped(self, ref: Ref, now: Sequence[int], shape: Sequence[int]) -> Ref:
        return (
            ref if list(now) == list(shape) else self.call(aten.reshape.default, ref, list(shape))
        )


def _are_alike(given: Array, wanted: Array) -> bool:
    """Any row will do where a filler is wanted."""
    if given is wanted or given.shape != wanted.shape:
        return given is wanted
    return bool(((given == wanted) | (wanted == FILLER)).all())
