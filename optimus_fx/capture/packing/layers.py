"""Decides on which rows a layer runs, given the rows of its results that are read."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from optimus_fx.capture.decisions import Library, NeedsTracing
from optimus_fx.capture.loss.draft import Draft
from optimus_fx.capture.packing.attending import Attending, attending
from optimus_fx.capture.packing.division import by_owner, owners_of
from optimus_fx.capture.packing.rows import Array, Packing, filled, regridded, through
from optimus_fx.capture.packing.templates import Variant, packed_template
from optimus_fx.capture.packing.tokenwise import KeepsTokens, Proof, prove
from optimus_fx.capture.packing.visibility import (
    Visibility,
    compute_mask,
    visibility_of,
    visibility_of_windows,
)
from optimus_fx.capture.record import Line, Provenance, Ref, Varying
from optimus_fx.capture.template import Template
from optimus_fx.capture.varlen import VARLEN_ATTENTION
from optimus_fx.ir.graphs import calls, named, result, shape
from optimus_fx.ir.sizes import index_of

# Below this share of dead rows, or of rows that are only keys, gathers cost more than they save.
WORTH_PACKING = 1 / 8


@dataclass(eq=False)
class PackedCall:
    """A layer's call on the rows `ids`, which are those `needed`, and gives those of `results`."""

    template: Template
    proof: Proof
    needed: Array
    ids: Array
    results: Array
    sizes: list[int]
    extras: list[Ref]  # the inputs after the layer's own
    shapes: list[list[int]]  # of its results, with -1 for their rows
    _inputs: dict[object, Any] = field(default_factory=dict)

    def input_rows(self, place: int, sizes: Any) -> tuple[Array, int, list[int]]:
        """For an input of these `sizes`, returns the ids that the call takes, the number of rows
        that they are of, and the shape that they are to have."""
        if (place, sizes) not in self._inputs:
            self._inputs[place, sizes] = self._input_rows(place, sizes)
        return self._inputs[place, sizes]

    def _input_rows(self, place: int, sizes: Any) -> tuple[Array, int, list[int]]:
        samples, tokens = self.proof.inputs[place]
        leading = list(sizes[: tokens + 1])
        count, packed = math.prod(leading), [*leading[:-1], -1, *sizes[tokens + 1 :]]
        if samples is not None:
            packed[samples] = 1
        own = leading[-1] * (1 if samples is None else leading[samples])
        if count == own == len(self.needed):
            return self.ids, count, packed
        numbers = np.arange(count).reshape(leading)
        numbers = numbers if samples is None else np.moveaxis(numbers, samples, -2)
        # A table that all samples share has the same rows for each.
        by_row = np.tile(numbers.reshape(-1, own), len(self.needed) // own)
        return np.concatenate([through(self.ids, rows) for rows in by_row], -1), count, packed


class Layers:
    """Plans the layer calls of one host pass. Most repeat an earlier one's plan."""

    def __init__(self, draft: Draft, library: Library, how: Packing, may_trace: bool) -> None:
        self._draft, self._library = draft, library
        self._multiple, self.ranks, self._may_trace = how.multiple, how.ranks, may_trace
        self._visibilities: dict[object, Visibility] = {}
        self._plans: dict[object, PackedCall | None] = {}
        self._orders: dict[bytes, Array] = {}
        self._owners: dict[bytes, Array] = {}  # so that all layers of a stack divide rows alike

    def plan(self, line: Line, live: Array) -> PackedCall | None:
        """Returns None if packing would not pay, and raises `KeepsTokens` if it is not proven."""
        template, (refs, fixed, sizes) = self._library.templates[line.op], line.args
        proof = prove(template)
        if proof.draws_once and self.ranks > 1:  # each rank's draws in a divided layer are its own
            raise KeepsTokens("it draws once for all tokens")
        inputs = *refs, *fixed
        if any(place >= len(refs) for place in proof.inputs):
            raise KeepsTokens("it reads tokens that are not among its arguments")
        key = line.op, *sizes, *(inputs[place] for place in proof.mask_inputs), live.tobytes()
        if key not in self._plans:
            self._plans[key] = self._plan(template, proof, line, live)
        return self._plans[key]

    def _plan(self, template: Template, proof: Proof, line: Line, live: Array) -> PackedCall | None:
        sizes = list(line.args[2])
        samples = 1 if proof.samples is None else sizes[index_of(proof.samples)]
        tokens = sizes[index_of(proof.tokens)]
        live = needed = regridded(live, samples * tokens)
        is_worthwhile, seen = self.ranks > 1, None
        if not is_worthwhile and live.all() and calls(proof.attention, VARLEN_ATTENTION):
            return None
        if proof.attention is not None:
            seen = self._visibility(template, proof, line, samples, tokens)
            needed = seen.needed_for(live)
            is_worthwhile |= seen.is_dense or not (seen.is_key | needed).all()
        is_worthwhile |= needed.mean() <= 1 - WORTH_PACKING
        needed = needed if is_worthwhile else np.ones_like(live)
        selects = seen is not None and live.sum() <= (1 - WORTH_PACKING) * needed.sum()
        if selects:
            try:
                return self._call(template, proof, sizes, needed, live, seen)
            except KeepsTokens:
                pass  # it can still skip the rows that nothing sees
        return self._call(template, proof, sizes, needed, None, seen) if is_worthwhile else None

    def _visibility(
        self, template: Template, proof: Proof, line: Line, samples: int, tokens: int
    ) -> Visibility:
        assert proof.attention is not None
        draft, (refs, fixed, sizes) = self._draft, line.args

        def given(place: int) -> torch.Tensor:
            if not draft.is_known_on_host(ref := (*refs, *fixed)[place]):
                raise KeepsTokens("only the device knows its attention's mask")
            return draft.on_host(ref)

        key = line.op, *sizes, *((*refs, *fixed)[place] for place in proof.mask_inputs)
        if key not in self._visibilities:
            mask: Any = proof.mask and compute_mask(
                proof.mask, tuple(sizes), given, template.constants
            )
            is_causal = named(proof.attention)["is_causal"]
            self._visibilities[key] = (
                visibility_of_windows(mask, is_causal, tokens)
                if calls(proof.attention, VARLEN_ATTENTION)
                else visibility_of(mask, is_causal, samples, tokens)
            )
        return self._visibilities[key]

    def _call(
        self,
        template: Template,
        proof: Proof,
        sizes: list[int],
        needed: Array,
        selected: Array | None,
        seen: Visibility | None,
    ) -> PackedCall:
        is_key = needed if seen is None else needed & seen.is_key
        # The keys come first, so that a range of them has no other row in it.
        order = np.concatenate([np.flatnonzero(is_key), np.flatnonzero(needed & ~is_key)])
        rows, queries = [order], None if selected is None else [np.flatnonzero(selected)]
        if self.ranks > 1:
            if (key := needed.tobytes()) not in self._owners:
                self._owners[key] = owners_of(needed, seen, self.ranks)
            owners = self._owners[key]
            rows = by_owner(order, owners, self.ranks)
            queries = queries and by_owner(queries[0], owners, self.ranks)
        ids = self._shared(filled(rows, self._multiple))
        results = ids if queries is None else filled(queries, self._multiple)
        variant, extras, more = Attending(Variant(is_divided=self.ranks > 1), [], [])
        if seen is not None:
            selection = None if queries is None else results
            variant, extras, more = attending(ids, selection, is_key, seen)
        packed = packed_template(template, variant, len(sizes))
        if packed.digest not in self._library.templates:
            if not self._may_trace:
                raise NeedsTracing
            self._library.add(packed)
        own = [size if index in packed.sizes_read else 0 for index, size in enumerate(sizes)]
        own[index_of(proof.tokens)], more = Varying(ids.shape[-1]), list(map(Varying, more))
        origin = Provenance(is_packed=True, is_divided=self.ranks > 1)
        refs = [self._draft.recorder.input(torch.from_numpy(x), origin).ref for x in extras]
        dim = [shape(x).index(proof.tokens) for x in result(template.graph)[0]]
        shapes = [[*x(own + more)] for x in packed.shapes]
        shapes = [[*x[:at], -1, *x[at + 1 :]] for x, at in zip(shapes, dim, strict=True)]
        return PackedCall(packed, proof, needed, ids, results, own + more, refs, shapes)

    def _shared(self, ids: Array) -> Array:
        """Equal ids become one object, by which the gathers of a stack's layers are shared."""
        return self._orders.setdefault(ids.tobytes(), ids)
